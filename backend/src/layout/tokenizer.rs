//! A checkpoint's tokenizer, which tells a layout's markers from users' text.
//!
//! [`Tokenizer::text`] never gives a control token. [`Tokenizer::markup`] gives one for each marker, such
//! as `<|im_end|>`, so users' text must pass through [`Tokenizer::quote`] before it joins markup.
//! Nothing is added, padded or cut, whatever `tokenizer.json` asks for.

use std::borrow::Cow;
use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, ensure};
use gavel_protocol::{Error, MAX_OPTIONS};
use regex::Regex;
use serde::Deserialize;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::normalizer::Range;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::pre_tokenizers::{byte_level::ByteLevel, sequence::Sequence};
use tokenizers::{Model, NormalizedString, Normalizer, NormalizerWrapper, OffsetReferential, OffsetType};
use tokenizers::{PreTokenizedString, PreTokenizer, PreTokenizerWrapper, SplitDelimiterBehavior};

use crate::folder::Folder;

/// Keeps what surrounds it from being read as a marker, and is then dropped.
pub const GUARD: char = '\u{fdd0}';
/// Stands for text that is filled in later.
pub const SLOT: char = '\u{fdd1}';
/// Followed by a digit, one of these three noncharacters as a user wrote it.
const ESCAPE: char = '\u{fdd2}';
pub const RESERVED: [char; 3] = [GUARD, SLOT, ESCAPE];

/// Tokenizing takes some 150 bytes of memory for each byte, and indentation can make a small request
/// megabytes long. So text past both of these bounds is refused uncounted.
const LONG_TEXT: usize = 1 << 20;
const BYTES_PER_TOKEN: usize = 28;

const QWEN2_PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

pub struct Tokenizer {
    normalizer: Option<NormalizerWrapper>,
    pre_tokenizer: Option<PreTokenizerWrapper>,
    model: BPE,
    class: String,
    added: HashMap<String, Added>,
    markers: Regex,
    marker_starts: Vec<char>,
    /// Added tokens that are only white space. They are ordinary text.
    blanks: Regex,
    max_bytes: usize,
}

/// A stretch of markup.
pub enum Piece<'a> {
    Marker(u32),
    /// Still quoted.
    Text(&'a str),
}

/// An option's label, which is one token.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Label {
    pub name: String,
    pub id: u32,
}

impl Tokenizer {
    pub fn load(folder: &Folder, max_tokens: Option<usize>) -> Result<Self> {
        let file: File = folder.json("tokenizer.json")?;
        let config: Config = folder.optional_json("tokenizer_config.json")?.unwrap_or_default();
        let listed: HashMap<String, u32> = folder.optional_json("added_tokens.json")?.unwrap_or_default();
        let listed = listed.into_iter().map(|(content, id)| Added { content, id, ..Added::default() });
        let configured = config.added_tokens_decoder.into_iter().map(|(id, token)| Added { id, ..token });
        let added =
            listed.chain(configured).chain(file.added_tokens).filter(|token| !token.content.is_empty());
        let added: HashMap<_, _> = added.map(|token| (token.content.clone(), token)).collect();

        let is_blank = |text: &&str| text.trim().is_empty();
        // An added word or symbol is vocabulary, not framing.
        let is_marker = |text: &&str| {
            text.chars().count() > 1 && text.starts_with(|c: char| !c.is_alphanumeric() && !c.is_whitespace())
        };
        let markers = || added.keys().map(String::as_str).filter(is_marker);
        let mut marker_starts: Vec<char> = markers().filter_map(|text| text.chars().next()).collect();
        marker_starts.sort_unstable();
        marker_starts.dedup();
        let is_control = |text: &str| added.get(text).is_some_and(|token| token.special);
        Ok(Self {
            normalizer: file.normalizer,
            pre_tokenizer: file.pre_tokenizer,
            model: file.model.build(|left, right| {
                left.starts_with(&marker_starts[..]) && is_control(&format!("{left}{right}"))
            })?,
            class: config.tokenizer_class.unwrap_or_default(),
            markers: any_of(markers())?,
            blanks: any_of(added.keys().map(String::as_str).filter(is_blank))?,
            marker_starts,
            added,
            max_bytes: max_tokens.unwrap_or(0).saturating_mul(BYTES_PER_TOKEN).max(LONG_TEXT),
        })
    }

    /// Splits text as transformers does for a checkpoint that names `Qwen2Tokenizer`: with that class's own
    /// pattern, which breaks words at combining marks, and not the one in `tokenizer.json`.
    pub fn split_as_its_class_does(&mut self) -> Result<()> {
        if self.class.starts_with("Qwen2Tokenizer") {
            let pattern = SplitPattern::Regex(QWEN2_PATTERN.into());
            let split =
                Split::new(pattern, SplitDelimiterBehavior::Isolated, false).map_err(|e| anyhow!(e))?;
            let steps = vec![split.into(), ByteLevel::new(false, true, false).into()];
            self.pre_tokenizer = Some(Sequence::new(steps).into());
        }
        Ok(())
    }

    pub fn marker(&self, marker: &str) -> Option<u32> {
        self.added.get(marker).map(|token| token.id)
    }

    pub fn require_markers(&self, markers: &[&str]) -> Result<()> {
        let missing = markers.iter().find(|marker| self.marker(marker).is_none());
        missing.map_or(Ok(()), |marker| Err(anyhow!("its tokenizer has no `{marker}` token")))
    }

    /// The tokens of `text` on its own.
    pub fn text(&self, text: &str) -> Result<Vec<u32>, Error> {
        self.stretch(text, true)
    }

    /// The tokens of `text`, each with the byte offset at which it ends.
    pub fn text_with_ends(&self, text: &str) -> Result<Vec<(u32, usize)>, Error> {
        let encoding =
            self.tokenize(text, true)?.into_encoding(None, 0, OffsetType::Byte).map_err(failure)?;
        Ok(encoding.get_ids().iter().zip(encoding.get_offsets()).map(|(&id, &(_, end))| (id, end)).collect())
    }

    /// The tokens of text that opens a prompt or does not: some tokenizers put a space before the former.
    pub fn stretch(&self, text: &str, opens_prompt: bool) -> Result<Vec<u32>, Error> {
        let split = self.tokenize(text, opens_prompt)?;
        let words = split.get_splits(OffsetReferential::Normalized, OffsetType::None);
        Ok(words
            .into_iter()
            .flat_map(|(_, _, tokens)| tokens.iter().flatten())
            .map(|token| token.id)
            .collect())
    }

    pub fn markup(&self, markup: &str) -> Result<Vec<u32>, Error> {
        let mut tokens = Vec::new();
        for piece in self.pieces(markup) {
            match piece {
                Piece::Marker(id) => tokens.push(id),
                Piece::Text(text) => tokens.extend(self.stretch(&unquote(text), tokens.is_empty())?),
            }
        }
        Ok(tokens)
    }

    /// Markup cut at its markers. It begins and ends with text, which may be empty.
    pub fn pieces<'a>(&self, mut markup: &'a str) -> Vec<Piece<'a>> {
        let mut pieces = Vec::new();
        while let Some(found) = self.markers.find(markup) {
            let token = &self.added[found.as_str()];
            let (before, after) = (&markup[..found.start()], &markup[found.end()..]);
            pieces.push(Piece::Text(if token.lstrip { before.trim_end() } else { before }));
            pieces.push(Piece::Marker(token.id));
            markup = if token.rstrip { after.trim_start() } else { after };
        }
        pieces.push(Piece::Text(markup));
        pieces
    }

    /// Markup that reads as `text`. No marker can begin inside it, whatever is joined to it.
    pub fn quote(&self, text: &str) -> String {
        let mut quoted = String::with_capacity(text.len());
        for c in text.chars() {
            match RESERVED.iter().position(|&reserved| reserved == c) {
                Some(index) => quoted.extend([ESCAPE, char::from(b'0' + index as u8)]),
                None if self.marker_starts.contains(&c) => quoted.extend([c, GUARD]),
                None => quoted.push(c),
            }
        }
        quoted
    }

    /// The first 255 of `A`..`Z`, `AA`..`ZZ` that add one token of their own to `context`, after `gap`.
    pub fn labels(&self, context: &str, gap: &str) -> Result<Vec<Label>, Error> {
        let letters = || ('A'..='Z').map(String::from);
        let pairs = letters().flat_map(|first| letters().map(move |second| first.clone() + &second));
        // Only the text after the last marker can merge with a label.
        let context = &context[self.markers.find_iter(context).last().map_or(0, |found| found.start())..];
        let before = self.markup(context)?;
        let mut labels = Vec::new();
        for name in letters().chain(pairs) {
            if let Some(&[id]) = self.markup(&format!("{context}{gap}{name}"))?.strip_prefix(&before[..])
                && self
                    .model
                    .id_to_token(id)
                    .is_some_and(|token| token.trim_start_matches(['Ġ', '▁', ' ']) == name)
            {
                labels.push(Label { name, id });
            }
            if labels.len() == MAX_OPTIONS {
                break;
            }
        }
        Ok(labels)
    }

    fn tokenize(&self, text: &str, opens_prompt: bool) -> Result<PreTokenizedString, Error> {
        if text.len() > self.max_bytes {
            return Err(Error::too_long(format!(
                "a prompt of this request has {} bytes or more as the model reads it, far past the maximum \
                 context length; shorten the state or nest it less deeply, or raise --max-tokens",
                text.len()
            )));
        }
        self.split(text, opens_prompt).map_err(failure)
    }

    fn split(&self, text: &str, opens_prompt: bool) -> tokenizers::Result<PreTokenizedString> {
        // The library knows the opening of a prompt by its offset of zero.
        let whole = NormalizedString::from(if opens_prompt { text.to_owned() } else { format!(" {text}") });
        let slice = |whole: &NormalizedString, from, to| whole.slice(Range::Normalized(from..to));
        let mut split = PreTokenizedString::from(whole);
        split.split(|_, whole| {
            let mut from = usize::from(!opens_prompt);
            let mut parts = Vec::new();
            while let Some(blank) = self.blanks.find_at(whole.get(), from) {
                let token =
                    tokenizers::Token::new(self.added[blank.as_str()].id, String::new(), (0, blank.len()));
                parts.extend(slice(&whole, from, blank.start()).map(|part| (part, None)));
                parts.extend(slice(&whole, blank.start(), blank.end()).map(|part| (part, Some(vec![token]))));
                from = blank.end();
            }
            parts.extend(slice(&whole, from, whole.len()).map(|part| (part, None)));
            Ok(parts)
        })?;
        if let Some(normalizer) = &self.normalizer {
            split.normalize(|part| normalizer.normalize(part))?;
        }
        if let Some(pre_tokenizer) = &self.pre_tokenizer {
            pre_tokenizer.pre_tokenize(&mut split)?;
        }
        split.tokenize(|word| self.model.tokenize(word.get()))?;
        Ok(split)
    }
}

/// Undoes [`Tokenizer::quote`].
pub fn unquote(quoted: &str) -> Cow<'_, str> {
    if !quoted.contains([GUARD, ESCAPE]) {
        return quoted.into();
    }
    let mut chars = quoted.chars().filter(|&c| c != GUARD);
    let mut text = String::with_capacity(quoted.len());
    while let Some(c) = chars.next() {
        match c {
            ESCAPE => text.extend(chars.next().and_then(|digit| RESERVED.get(digit.to_digit(10)? as usize))),
            c => text.push(c),
        }
    }
    text.into()
}

/// The tokens of the first `count` labels.
pub fn label_ids(labels: &[Label], count: usize) -> Vec<u32> {
    labels[..count].iter().map(|label| label.id).collect()
}

fn failure(error: tokenizers::Error) -> Error {
    Error::invalid(format!("this model's tokenizer cannot read the request's text: {error}"))
}

/// Finds the longest of `texts` at the first place that has one.
fn any_of<'a>(texts: impl Iterator<Item = &'a str>) -> Result<Regex> {
    let mut texts: Vec<_> = texts.collect();
    texts.sort_unstable_by_key(|text| std::cmp::Reverse(text.len()));
    let pattern = texts.into_iter().map(regex::escape).collect::<Vec<_>>().join("|");
    let never = r"[^\s\S]";
    Regex::new(if pattern.is_empty() { never } else { &pattern })
        .context("tokenizer.json has too many added tokens")
}

/// The library's own loader builds two JSON trees of the vocabulary first, which takes several times the
/// time and memory.
#[derive(Deserialize)]
struct File {
    #[serde(default)]
    added_tokens: Vec<Added>,
    normalizer: Option<NormalizerWrapper>,
    pre_tokenizer: Option<PreTokenizerWrapper>,
    model: ModelFile,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Config {
    tokenizer_class: Option<String>,
    added_tokens_decoder: HashMap<u32, Added>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Added {
    id: u32,
    content: String,
    special: bool,
    lstrip: bool,
    rstrip: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ModelFile {
    r#type: Option<String>,
    vocab: Vocab,
    merges: Vec<Merge>,
    unk_token: Option<String>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    fuse_unk: Option<bool>,
    byte_fallback: Option<bool>,
    ignore_merges: Option<bool>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Pair(String, String),
    Spaced(String),
}

impl ModelFile {
    /// Leaves out the merges that would spell a control token from plain text.
    fn build(self, makes_control: impl Fn(&str, &str) -> bool) -> Result<BPE> {
        let kind = self.r#type.as_deref().unwrap_or("BPE");
        ensure!(kind == "BPE", "tokenizer.json is a {kind} tokenizer; only BPE is supported");
        let affixes = [self.continuing_subword_prefix, self.end_of_word_suffix];
        ensure!(
            affixes.iter().flatten().all(String::is_empty),
            "tokenizer.json sets `continuing_subword_prefix` or `end_of_word_suffix`, which are not supported"
        );
        let merges = self.merges.into_iter().filter_map(|merge| match merge {
            Merge::Pair(left, right) => Some((left, right)),
            Merge::Spaced(pair) => pair.split_once(' ').map(|(left, right)| (left.into(), right.into())),
        });
        let mut builder = BPE::builder()
            .vocab_and_merges(
                self.vocab,
                merges.filter(|(left, right)| !makes_control(left, right)).collect(),
            )
            .fuse_unk(self.fuse_unk == Some(true))
            .byte_fallback(self.byte_fallback == Some(true))
            .ignore_merges(self.ignore_merges == Some(true));
        if let Some(unknown) = self.unk_token {
            builder = builder.unk_token(unknown);
        }
        builder.build().map_err(|error| anyhow!("tokenizer.json is not valid; fetch it again: {error}"))
    }
}
