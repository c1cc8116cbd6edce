//! `config.json`: its sections laid over each other, then read into typed structs with errors that name the
//! setting.

use anyhow::{Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::ops::Activation;

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Config(Map<String, Value>);

/// What decides whether, and as what, a checkpoint can be read at all.
#[derive(Deserialize)]
pub struct Identity {
    pub model_type: String,
    #[serde(default)]
    pub attention_bias: Switch,
    #[serde(default)]
    pub mlp_bias: Switch,
}

/// A setting of any type, which is on unless it is absent, false or 0.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(from = "Value")]
pub struct Switch(bool);

/// A positive count that kernels can index by.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "usize")]
pub struct Size(pub usize);

/// An activation by the name that transformers' `ACT2FN` gives it.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub struct NamedActivation(pub Activation);

impl Config {
    /// Lifts the settings of a multimodal checkpoint's text model to the top.
    pub fn new(outer: Self) -> Result<Self> {
        #[derive(Deserialize)]
        struct Multimodal {
            text_config: Option<Config>,
            tie_word_embeddings: Option<bool>,
        }
        let Multimodal { text_config, tie_word_embeddings } = outer.parse()?;
        let Some(text_config) = text_config else { return Ok(outer) };
        let mut merged = outer.overlaid(&text_config);
        if tie_word_embeddings == Some(true) {
            merged.0.insert("tie_word_embeddings".into(), true.into());
        }
        Ok(merged)
    }

    pub fn overlaid(&self, overrides: &Self) -> Self {
        Self(self.0.iter().chain(&overrides.0).map(|(key, value)| (key.clone(), value.clone())).collect())
    }

    /// For the few settings whose null means something else than their absence.
    pub fn is_null(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(Value::is_null)
    }

    /// Null counts as absent.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        let mut settings = self.0.clone();
        settings.retain(|_, value| !value.is_null());
        serde_path_to_error::deserialize(Value::Object(settings)).map_err(|error| {
            if error.path().iter().next().is_none() {
                anyhow!("{}", error.inner())
            } else {
                anyhow!("`{}` is not valid: {}", error.path(), error.inner())
            }
        })
    }
}

/// For each layer, whether its type is `full_attention` and not `other`. Without `layer_types`, every
/// `interval`-th is.
pub fn full_attention_layers(
    layer_types: Option<&[String]>,
    count: usize,
    other: &str,
    interval: usize,
) -> Result<Vec<bool>> {
    let Some(types) = layer_types else {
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

impl Switch {
    /// Fails if the setting is on, since ignoring it would give wrong answers.
    pub fn refuse(self, name: &str, advice: &str) -> Result<()> {
        ensure!(!self.0, "`{name}` is not supported; {advice}");
        Ok(())
    }
}

impl From<Value> for Switch {
    fn from(value: Value) -> Self {
        Self(value != false && value != 0)
    }
}

impl Size {
    pub fn or(size: Option<Self>, default: usize) -> usize {
        size.map_or(default, |size| size.0)
    }
}

impl TryFrom<usize> for Size {
    type Error = anyhow::Error;

    fn try_from(size: usize) -> Result<Self> {
        ensure!((1..=i32::MAX as usize).contains(&size), "{size} is not a usable size");
        Ok(Self(size))
    }
}

impl TryFrom<String> for NamedActivation {
    type Error = anyhow::Error;

    fn try_from(name: String) -> Result<Self> {
        match name.as_str() {
            "silu" | "swish" => Ok(Self(Activation::Silu)),
            "gelu" => Ok(Self(Activation::ExactGelu)),
            "gelu_pytorch_tanh" | "gelu_new" => Ok(Self(Activation::Gelu)),
            "relu" => Ok(Self(Activation::Relu)),
            _ => bail!("`{name}` is not supported"),
        }
    }
}
