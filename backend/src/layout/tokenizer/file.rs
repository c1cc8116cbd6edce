//! The files that describe a tokenizer.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use serde::Deserialize;
use serde_json::Value;
use tokenizers::{NormalizerWrapper, PreTokenizerWrapper};

use super::model::Model;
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
    /// Only an embedding model uses it, so it is not read any further here.
    #[serde(default)]
    pub post_processor: Value,
}

/// `tokenizer_config.json`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Config {
    pub tokenizer_class: Option<String>,
    /// It is often a huge number that stands for no limit.
    pub model_max_length: Option<Lenient<f64>>,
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
    /// Whether it is matched after the text is normalised.
    pub normalized: bool,
}

/// Reads the added tokens of all three files, by spelling. Where they disagree, `tokenizer.json` wins.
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
