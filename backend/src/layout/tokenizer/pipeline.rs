//! Plain text to tokens, by the steps of the tokenizers crate: normalise, split into words, merge each word.

use std::collections::HashMap;

use anyhow::{Result, anyhow};
use gavel_protocol::Error;
use regex::Regex;
use tokenizers::models::bpe::BPE;
use tokenizers::normalizer::Range;
use tokenizers::normalizers::NFC;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::pre_tokenizers::{byte_level::ByteLevel, sequence::Sequence};
use tokenizers::{Model, NormalizedString, Normalizer, NormalizerWrapper, OffsetReferential, OffsetType};
use tokenizers::{PreTokenizedString, PreTokenizer, PreTokenizerWrapper, SplitDelimiterBehavior};

use super::markup::any_of;
use super::words::WordCache;

/// The pattern that transformers' `Qwen2Tokenizer` puts in place of the one in `tokenizer.json`.
const QWEN2_PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// The characters that grow most: a space as `▁`, and the worst cases of Unicode's normal forms.
const GROWING_CHARACTERS: [&str; 4] = [" ", "\u{390}", "\u{1d160}", "\u{fdfa}"];

pub struct Pipeline {
    normalizer: Option<NormalizerWrapper>,
    pre_tokenizer: Option<PreTokenizerWrapper>,
    model: BPE,
    /// Added tokens that are ordinary text, such as runs of white space. They are cut out of the text before any other step.
    whole_tokens: HashMap<String, u32>,
    whole_pattern: Regex,
    /// The most bytes of words that one byte of text becomes.
    growth: usize,
}

#[derive(Clone, Copy)]
pub struct Token {
    pub id: u32,
    /// The byte offset in the text at which it ends.
    pub end: usize,
}

/// How much each step made of some text.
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
        model: BPE,
        whole_tokens: HashMap<String, u32>,
    ) -> Result<Self> {
        let whole_pattern = any_of(whole_tokens.keys().map(String::as_str).collect())?;
        let mut pipeline = Self { normalizer, pre_tokenizer, model, whole_tokens, whole_pattern, growth: 1 };
        pipeline.measure_growth()?;
        Ok(pipeline)
    }

    pub fn add_whole_tokens(&mut self, tokens: impl Iterator<Item = (String, u32)>) -> Result<()> {
        self.whole_tokens.extend(tokens);
        self.whole_pattern = any_of(self.whole_tokens.keys().map(String::as_str).collect())?;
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

    /// A token as the vocabulary spells it.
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
            let whole = self.whole_pattern.find_at(text, start);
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
            emit(Token { id: self.whole_tokens[whole.as_str()], end: whole.end() });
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
        // The library knows the opening of a prompt by its offset of zero, so other text is shifted by one.
        let shift = usize::from(!opens_prompt);
        let shifted = NormalizedString::from(" ".repeat(shift) + text);
        let unshifted = shifted.slice(Range::Normalized(shift..)).ok_or("the text cannot be sliced")?;
        drop(shifted);
        let mut words = self.split_into_words(unshifted, counts)?;
        // `split` is the only way to take the words out one by one, which frees each as soon as it is merged.
        words.split(|_, word| {
            counts.words += 1;
            counts.word_bytes += word.len();
            let (word_start, _) = word.offsets_original();
            cache.tokenize(&self.model, word.get(), |id, bytes| {
                // This follows the library's `PreTokenizedString::into_encoding`.
                let end = match word.convert_offsets(Range::Normalized(bytes.clone())) {
                    Some(in_word) => (word_start + in_word.end).saturating_sub(shift),
                    None => bytes.end,
                };
                counts.tokens += 1;
                emit(Token { id, end });
            })?;
            Ok(None::<NormalizedString>)
        })
    }

    fn split_into_words(
        &self,
        mut text: NormalizedString,
        counts: &mut Counts,
    ) -> tokenizers::Result<PreTokenizedString> {
        if let Some(normalizer) = &self.normalizer {
            normalizer.normalize(&mut text)?;
        }
        counts.normalized_bytes += text.len();
        let mut words = PreTokenizedString::from(text);
        if let Some(pre_tokenizer) = &self.pre_tokenizer {
            pre_tokenizer.pre_tokenize(&mut words)?;
        }
        Ok(words)
    }

    fn measure_growth(&mut self) -> Result<()> {
        for text in GROWING_CHARACTERS {
            let words = self.split_into_words(text.into(), &mut Counts::default()).map_err(failure)?;
            let words = words.get_splits(OffsetReferential::Normalized, OffsetType::None);
            let word_bytes: usize = words.iter().map(|(word, ..)| word.len()).sum();
            self.growth = self.growth.max(word_bytes.div_ceil(text.len()));
        }
        Ok(())
    }
}

fn failure(error: tokenizers::Error) -> Error {
    Error::invalid(format!("this model's tokenizer cannot read the request's text: {error}"))
}
