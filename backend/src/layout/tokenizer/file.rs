//! The files that describe a tokenizer.

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use anyhow::{Result, anyhow, ensure};
use serde::de::value::SeqAccessDeserializer;
use serde::de::{SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::{NormalizerWrapper, PreTokenizerWrapper};

use crate::folder::Folder;
use crate::layout::settings::Lenient;
use crate::layout::template::{SpecialToken, Templates};

pub const FILE: &str = "tokenizer.json";
pub const CONFIG: &str = "tokenizer_config.json";
pub const ADDED_TOKENS: &str = "added_tokens.json";

/// `tokenizer.json`. The library's own loader builds two JSON trees of the vocabulary first, which takes
/// several times the time and memory.
#[derive(Deserialize)]
pub struct File {
    #[serde(default)]
    pub added_tokens: Vec<AddedToken>,
    pub normalizer: Option<NormalizerWrapper>,
    pub pre_tokenizer: Option<PreTokenizerWrapper>,
    pub model: Model,
}

/// `tokenizer_config.json`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Config {
    pub tokenizer_class: Option<String>,
    added_tokens_decoder: HashMap<u32, AddedToken>,
    pub chat_template: Option<Lenient<Templates>>,
    /// Every other setting. Those named like `bos_token` are variables of the chat template.
    #[serde(flatten)]
    pub others: BTreeMap<String, Lenient<SpecialToken>>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct AddedToken {
    pub id: u32,
    content: String,
    pub special: bool,
    pub lstrip: bool,
    pub rstrip: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Model {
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

/// The two halves of a merge, or `None` for a string that has no space.
struct Merge(Option<(String, String)>);

// An untagged enum would first copy each of some 250,000 merges, and every respawn waits for this.
impl<'de> Deserialize<'de> for Merge {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(MergeVisitor)
    }
}

struct MergeVisitor;

impl<'de> Visitor<'de> for MergeVisitor {
    type Value = Merge;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a pair of tokens")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, halves: A) -> Result<Merge, A::Error> {
        let pair = Deserialize::deserialize(SeqAccessDeserializer::new(halves))?;
        Ok(Merge(Some(pair)))
    }

    /// Older files write both halves in one string, with a space between them.
    fn visit_str<E>(self, pair: &str) -> Result<Merge, E> {
        Ok(Merge(pair.split_once(' ').map(|(left, right)| (left.into(), right.into()))))
    }
}

/// The added tokens of all three files, by spelling. Where they disagree, `tokenizer.json` wins.
pub fn added_tokens(
    folder: &Folder,
    config: &Config,
    in_file: Vec<AddedToken>,
) -> Result<HashMap<String, AddedToken>> {
    let listed: HashMap<String, u32> = folder.optional_json(ADDED_TOKENS)?.unwrap_or_default();
    let listed = listed.into_iter().map(|(content, id)| AddedToken { content, id, ..AddedToken::default() });
    let configured =
        config.added_tokens_decoder.iter().map(|(&id, token)| AddedToken { id, ..token.clone() });
    let mut added = HashMap::new();
    for token in listed.chain(configured).chain(in_file) {
        if !token.content.is_empty() {
            added.insert(token.content.clone(), token);
        }
    }
    Ok(added)
}

impl Model {
    /// Leaves out the merges that would spell a control token from plain text.
    pub fn build(self, makes_control_token: impl Fn(&str, &str) -> bool) -> Result<BPE> {
        let kind = self.r#type.as_deref().unwrap_or("BPE");
        ensure!(kind == "BPE", "{FILE} is a {kind} tokenizer; only BPE is supported");
        let affixes = [self.continuing_subword_prefix, self.end_of_word_suffix];
        ensure!(
            affixes.iter().flatten().all(String::is_empty),
            "{FILE} sets `continuing_subword_prefix` or `end_of_word_suffix`, which are not supported"
        );
        let merges = self.merges.into_iter().filter_map(|Merge(pair)| pair);
        let merges = merges.filter(|(left, right)| !makes_control_token(left, right)).collect();
        let mut builder = BPE::builder()
            .vocab_and_merges(self.vocab, merges)
            // The library's cache keeps 10,000 words of up to 8 KiB each on every thread, and never frees
            // them. `WordCache` takes its place.
            .cache_capacity(0)
            .fuse_unk(self.fuse_unk == Some(true))
            .byte_fallback(self.byte_fallback == Some(true))
            .ignore_merges(self.ignore_merges == Some(true));
        if let Some(unknown) = self.unk_token {
            builder = builder.unk_token(unknown);
        }
        builder.build().map_err(|error| anyhow!("{FILE} is not valid; fetch it again: {error}"))
    }
}
