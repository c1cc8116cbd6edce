//! Plain text to tokens, by the steps of the tokenizers crate: normalise, split into words, cut each word into tokens.

use std::collections::HashMap;

use anyhow::{Result, anyhow};
use gavel_protocol::Error;
use regex::Regex;
use tokenizers::normalizer::Range;
use tokenizers::normalizers::NFC;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::pre_tokenizers::{byte_level::ByteLevel, sequence::Sequence};
use tokenizers::utils::SysRegex;
use tokenizers::{
    Model, ModelWrapper, NormalizedString, Normalizer, NormalizerWrapper, OffsetReferential, OffsetType,
};
use tokenizers::{PreTokenizedString, PreTokenizer, PreTokenizerWrapper, SplitDelimiterBehavior};

use super::file::AddedToken;
use super::markup::any_of;
use super::words::WordCache;
use super::{ascii_bert, ascii_byte_level};

/// The pattern that transformers' `Qwen2Tokenizer` puts in place of the one in `tokenizer.json`.
const QWEN2_PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// The characters that grow most: a space as `▁`, and the worst cases of Unicode's normal forms.
const GROWING_CHARACTERS: [&str; 4] = [" ", "\u{390}", "\u{1d160}", "\u{fdfa}"];

const CANNOT_SLICE: &str = "the text cannot be sliced";

pub struct Pipeline {
    normalizer: Option<NormalizerWrapper>,
    pre_tokenizer: Option<PreTokenizerWrapper>,
    model: ModelWrapper,
    /// These tokens are split off before any other step.
    whole: WholeTokens,
    /// These tokens are split off after normalising.
    normalized_whole: WholeTokens,
    /// The most bytes of words that one byte of text becomes.
    growth: usize,
}

/// Added tokens that are ordinary text, such as runs of white space.
struct WholeTokens {
    ids: HashMap<String, u32>,
    pattern: Regex,
}

#[derive(Clone, Copy)]
pub struct Token {
    pub id: u32,
    /// The byte offset in the text at which it ends.
    pub end: usize,
}

/// The size of some text after each step.
#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub normalized_bytes: usize,
    pub words: usize,
    /// The length of the words as the model reads them. Byte-level tokenizers spell many bytes with two.
    pub word_bytes: usize,
    pub tokens: usize,
}

impl Pipeline {
    pub fn new(
        normalizer: Option<NormalizerWrapper>,
        pre_tokenizer: Option<PreTokenizerWrapper>,
        model: ModelWrapper,
        whole_tokens: HashMap<String, u32>,
    ) -> Result<Self> {
        let whole = WholeTokens::new(whole_tokens)?;
        let normalized_whole = WholeTokens::new(HashMap::new())?;
        let mut pipeline = Self { normalizer, pre_tokenizer, model, whole, normalized_whole, growth: 1 };
        pipeline.measure_growth()?;
        Ok(pipeline)
    }

    /// Replaces the added tokens that text may spell.
    pub fn set_whole_tokens<'a>(
        &mut self,
        tokens: impl Iterator<Item = (&'a String, &'a AddedToken)>,
    ) -> Result<()> {
        let (mut whole, mut normalized_whole) = (HashMap::new(), HashMap::new());
        for (spelling, token) in tokens {
            match self.normalizer.as_ref().filter(|_| token.normalized) {
                Some(normalizer) => {
                    let mut spelling = NormalizedString::from(spelling.as_str());
                    normalizer.normalize(&mut spelling).map_err(failure)?;
                    normalized_whole.insert(spelling.get().to_owned(), token.id)
                }
                None => whole.insert(spelling.clone(), token.id),
            };
        }
        normalized_whole.remove("");
        self.whole = WholeTokens::new(whole)?;
        self.normalized_whole = WholeTokens::new(normalized_whole)?;
        Ok(())
    }

    pub fn normalize_by_default(&mut self) -> Result<()> {
        self.normalizer.get_or_insert(NFC.into());
        self.measure_growth()
    }

    pub fn split_as_qwen2(&mut self) -> Result<()> {
        let pattern = SplitPattern::Regex(QWEN2_PATTERN.into());
        let split = Split::new(pattern, SplitDelimiterBehavior::Isolated, false).map_err(|e| anyhow!(e))?;
        let byte_level = ByteLevel::default().add_prefix_space(false).use_regex(false);
        self.pre_tokenizer = Some(Sequence::new(vec![split.into(), byte_level.into()]).into());
        self.measure_growth()
    }

    pub fn growth(&self) -> usize {
        self.growth
    }

    /// Gives a token as the vocabulary spells it.
    pub fn spelling(&self, id: u32) -> Option<String> {
        self.model.id_to_token(id)
    }

    /// Calls `emit` with each token. Some tokenizers put a space before text that opens a prompt.
    pub fn run(
        &self,
        text: &str,
        opens_prompt: bool,
        cache: &mut WordCache,
        emit: &mut dyn FnMut(Token),
    ) -> Result<Counts, Error> {
        let mut counts = Counts::default();
        let mut start = 0;
        loop {
            let whole = self.whole.pattern.find_at(text, start);
            let end = whole.map_or(text.len(), |whole| whole.start());
            if start < end {
                let mut emit_in_place = |token: Token| emit(Token { end: start + token.end, ..token });
                let opens_prompt = opens_prompt && start == 0;
                self.run_between_whole_tokens(
                    &text[start..end],
                    opens_prompt,
                    cache,
                    &mut counts,
                    &mut emit_in_place,
                )
                .map_err(failure)?;
            }
            let Some(whole) = whole else { return Ok(counts) };
            emit(Token { id: self.whole.ids[whole.as_str()], end: whole.end() });
            counts.tokens += 1;
            start = whole.end();
        }
    }

    fn run_between_whole_tokens(
        &self,
        text: &str,
        opens_prompt: bool,
        cache: &mut WordCache,
        counts: &mut Counts,
        emit: &mut dyn FnMut(Token),
    ) -> tokenizers::Result<()> {
        if self.normalized_whole.ids.is_empty() {
            let (normalizer, pre_tokenizer) = (self.normalizer.as_ref(), self.pre_tokenizer.as_ref());
            if let Some(text) = ascii_bert::normalized(normalizer, pre_tokenizer, text) {
                return self.tokenize_ascii_as_bert(&text, cache, counts, emit);
            }
            if let Some(patterns) = ascii_byte_level::patterns(normalizer, pre_tokenizer, text) {
                return self.tokenize_ascii_as_bytes(&patterns, text, cache, counts, emit);
            }
        }
        // The library knows the opening of a prompt by its offset of zero, so other text is shifted by one.
        let shift = usize::from(!opens_prompt);
        let mut text = NormalizedString::from(" ".repeat(shift) + text);
        if !opens_prompt {
            text = text.slice(Range::Normalized(shift..)).ok_or(CANNOT_SLICE)?;
        }
        self.normalize(&mut text)?;
        counts.normalized_bytes += text.len();

        let mut emit = |token: Token| emit(Token { end: token.end.saturating_sub(shift), ..token });
        let mut start = 0;
        for whole in self.normalized_whole.pattern.find_iter(text.get()) {
            let before = text.slice(Range::Normalized(start..whole.start()));
            if let Some(before) = before.filter(|before| !before.is_empty()) {
                self.tokenize_words(before, cache, counts, &mut emit)?;
            }
            let (_, end) =
                text.slice(Range::Normalized(whole.range())).ok_or(CANNOT_SLICE)?.offsets_original();
            emit(Token { id: self.normalized_whole.ids[whole.as_str()], end });
            counts.tokens += 1;
            start = whole.end();
        }
        match start {
            0 => self.tokenize_words(text, cache, counts, &mut emit),
            _ if start == text.len() => Ok(()),
            _ => {
                let rest = text.slice(Range::Normalized(start..)).ok_or(CANNOT_SLICE)?;
                self.tokenize_words(rest, cache, counts, &mut emit)
            }
        }
    }

    fn tokenize_ascii_as_bert(
        &self,
        normalized: &str,
        cache: &mut WordCache,
        counts: &mut Counts,
        emit: &mut dyn FnMut(Token),
    ) -> tokenizers::Result<()> {
        counts.normalized_bytes += normalized.len();
        ascii_bert::words(normalized).try_for_each(|(start, word)| {
            counts.words += 1;
            counts.word_bytes += word.len();
            cache.tokenize(&self.model, word, |id, bytes| {
                counts.tokens += 1;
                emit(Token { id, end: start + bytes.end });
            })
        })
    }

    fn tokenize_ascii_as_bytes(
        &self,
        patterns: &[&SysRegex],
        text: &str,
        cache: &mut WordCache,
        counts: &mut Counts,
        emit: &mut dyn FnMut(Token),
    ) -> tokenizers::Result<()> {
        counts.normalized_bytes += text.len();
        let mut spelled = String::new();
        let mut word_end = 0;
        ascii_byte_level::for_each_word(patterns, text, &mut |word| {
            spelled.clear();
            spelled.extend(word.bytes().map(ascii_byte_level::spell));
            counts.words += 1;
            counts.word_bytes += spelled.len();
            let mut end = word_end;
            word_end += word.len();
            // Each character of the spelling stands for one byte of the text.
            let mut characters = spelled.char_indices().peekable();
            cache.tokenize(&self.model, &spelled, |id, bytes| {
                while characters.next_if(|&(offset, _)| offset < bytes.end).is_some() {
                    end += 1;
                }
                counts.tokens += 1;
                emit(Token { id, end });
            })
        })
    }

    fn tokenize_words(
        &self,
        text: NormalizedString,
        cache: &mut WordCache,
        counts: &mut Counts,
        emit: &mut dyn FnMut(Token),
    ) -> tokenizers::Result<()> {
        // `split` is the only way to take the words out one by one, which frees each as soon as it is merged.
        self.split_into_words(text)?.split(|_, word| {
            counts.words += 1;
            counts.word_bytes += word.len();
            let (word_start, _) = word.offsets_original();
            cache.tokenize(&self.model, word.get(), |id, bytes| {
                // This follows the library's `PreTokenizedString::into_encoding`.
                let in_word = word.convert_offsets(Range::Normalized(bytes.clone()));
                counts.tokens += 1;
                emit(Token { id, end: in_word.map_or(bytes.end, |in_word| word_start + in_word.end) });
            })?;
            Ok(None::<NormalizedString>)
        })
    }

    fn normalize(&self, text: &mut NormalizedString) -> tokenizers::Result<()> {
        self.normalizer.as_ref().map_or(Ok(()), |normalizer| normalizer.normalize(text))
    }

    fn split_into_words(&self, text: NormalizedString) -> tokenizers::Result<PreTokenizedString> {
        let mut words = PreTokenizedString::from(text);
        if let Some(pre_tokenizer) = &self.pre_tokenizer {
            pre_tokenizer.pre_tokenize(&mut words)?;
        }
        Ok(words)
    }

    fn measure_growth(&mut self) -> Result<()> {
        for text in GROWING_CHARACTERS {
            let mut normalized = NormalizedString::from(text);
            self.normalize(&mut normalized).map_err(failure)?;
            let words = self.split_into_words(normalized).map_err(failure)?;
            let words = words.get_splits(OffsetReferential::Normalized, OffsetType::None);
            let word_bytes: usize = words.iter().map(|(word, ..)| word.len()).sum();
            self.growth = self.growth.max(word_bytes.div_ceil(text.len()));
        }
        Ok(())
    }
}

impl WholeTokens {
    fn new(ids: HashMap<String, u32>) -> Result<Self> {
        Ok(Self { pattern: any_of(ids.keys().map(String::as_str).collect())?, ids })
    }
}

fn failure(error: tokenizers::Error) -> Error {
    Error::invalid(format!("this model's tokenizer cannot read the request's text: {error}"))
}
