//! `config.json`, with errors that name the setting.

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::ops::Activation;

#[derive(Clone, Debug, Default)]
pub struct Config(Map<String, Value>);

impl Config {
    /// Lifts the settings of a multimodal checkpoint's text model to the top.
    pub fn new(settings: Map<String, Value>) -> Result<Self> {
        let outer = Self(settings);
        let Some(text) = outer.section("text_config")? else { return Ok(outer) };
        let mut merged = outer.overlaid(&text);
        if outer.or("tie_word_embeddings", false)? {
            merged.0.insert("tie_word_embeddings".into(), true.into());
        }
        Ok(merged)
    }

    pub fn overlaid(&self, overrides: &Self) -> Self {
        Self(self.0.iter().chain(&overrides.0).map(|(key, value)| (key.clone(), value.clone())).collect())
    }

    /// Null counts as absent.
    pub fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.0.get(key).filter(|value| !value.is_null());
        value.map(|value| T::deserialize(value).with_context(|| format!("`{key}` is not valid"))).transpose()
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.optional(key)?.with_context(|| format!("`{key}` is missing"))
    }

    pub fn or<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T> {
        Ok(self.optional(key)?.unwrap_or(default))
    }

    pub fn section(&self, key: &str) -> Result<Option<Self>> {
        Ok(self.optional(key)?.map(Self))
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn size(&self, key: &str) -> Result<usize> {
        positive(key, self.get(key)?)
    }

    pub fn size_or(&self, key: &str, default: usize) -> Result<usize> {
        positive(key, self.or(key, default)?)
    }

    pub fn activation(&self, key: &str, default: Activation) -> Result<Activation> {
        match self.optional::<String>(key)?.as_deref() {
            None => Ok(default),
            Some("silu" | "swish") => Ok(Activation::Silu),
            Some("gelu_pytorch_tanh") => Ok(Activation::Gelu),
            Some(other) => bail!("`{key}` is `{other}`, which is not supported"),
        }
    }

    /// For each layer, whether its type is `full_attention` and not `other`. Without `layer_types`,
    /// every `interval`-th is.
    pub fn full_attention_layers(&self, other: &str, interval: usize) -> Result<Vec<bool>> {
        let count = self.size("num_hidden_layers")?;
        let Some(types) = self.optional::<Vec<String>>("layer_types")? else {
            return Ok((1..=count).map(|number| number % interval == 0).collect());
        };
        ensure!(types.len() == count, "`layer_types` has {} entries for {count} layers", types.len());
        let is_full = |kind: &String| match kind.as_str() {
            "full_attention" => Ok(true),
            kind if kind == other => Ok(false),
            kind => bail!("the layer type `{kind}` is not supported"),
        };
        types.iter().map(is_full).collect()
    }

    /// Fails if any of these settings is on: ignoring one would give wrong answers.
    pub fn refuse(&self, keys: &[&str], advice: &str) -> Result<()> {
        let is_on = |value: &Value| !(value.is_null() || *value == false || *value == 0);
        match keys.iter().find(|key| self.0.get(**key).is_some_and(is_on)) {
            Some(key) => bail!("`{key}` is not supported; {advice}"),
            None => Ok(()),
        }
    }
}

fn positive(key: &str, size: usize) -> Result<usize> {
    ensure!((1..=i32::MAX as usize).contains(&size), "`{key}` is {size}, which is not a usable size");
    Ok(size)
}
