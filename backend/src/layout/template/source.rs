//! Where a checkpoint keeps its chat template, and the special tokens that the template may name.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Deserialize;

use crate::folder::Folder;
use crate::layout::settings::{self, Lenient};
use crate::layout::tokenizer;

pub const JINJA_FILE: &str = "chat_template.jinja";
pub const JSON_FILE: &str = "chat_template.json";
pub const SPECIAL_TOKENS: &str = "special_tokens_map.json";

/// The setting `chat_template`.
#[derive(Deserialize)]
#[serde(untagged)]
pub enum Templates {
    One(String),
    Several(Vec<Lenient<NamedTemplate>>),
}

#[derive(Deserialize)]
pub struct NamedTemplate {
    name: String,
    template: String,
}

/// A setting such as `bos_token`.
#[derive(Deserialize)]
#[serde(untagged)]
pub enum SpecialToken {
    Text(String),
    Described { content: String },
}

/// `chat_template.json`.
#[derive(Default, Deserialize)]
struct TemplateFile {
    chat_template: Option<Lenient<Templates>>,
}

/// Reads the template's Jinja text from the first of three files that has one.
pub fn read_source(folder: &Folder, config: &tokenizer::Config) -> Result<Option<String>> {
    if let Some(source) = folder.optional_text(JINJA_FILE)? {
        return Ok(Some(source));
    }
    if let Some(source) = default_template(config.chat_template.as_ref()) {
        return Ok(Some(source));
    }
    let file: TemplateFile = settings::read_optional(folder, JSON_FILE)?.unwrap_or_default();
    Ok(default_template(file.chat_template.as_ref()))
}

/// Reads the text of each `…_token` setting, by name. Where the two files disagree, `tokenizer_config.json`
/// wins.
pub fn special_tokens(folder: &Folder, config: &tokenizer::Config) -> Result<BTreeMap<String, String>> {
    let listed: BTreeMap<String, Lenient<SpecialToken>> =
        settings::read_optional(folder, SPECIAL_TOKENS)?.unwrap_or_default();
    let mut tokens = BTreeMap::new();
    for (name, setting) in listed.iter().chain(&config.others) {
        if name.ends_with("_token")
            && let Some(SpecialToken::Text(text) | SpecialToken::Described { content: text }) =
                setting.valid()
        {
            tokens.insert(name.clone(), text.clone());
        }
    }
    Ok(tokens)
}

/// Of several templates, the one named `default` is used, as in transformers' `get_chat_template`.
fn default_template(setting: Option<&Lenient<Templates>>) -> Option<String> {
    match setting?.valid()? {
        Templates::One(source) => Some(source.clone()),
        Templates::Several(templates) => {
            let default =
                templates.iter().filter_map(Lenient::valid).find(|named| named.name == "default")?;
            Some(default.template.clone())
        }
    }
}
