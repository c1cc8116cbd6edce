//! Reads `decision_config.json`. Where an enum has one variant, any other value of that setting is refused.

use anyhow::{Result, ensure};
use serde::Deserialize;

use crate::folder::Folder;
use crate::layout::settings;
use crate::layout::temperature::{Rule, Temperature};

pub const CONFIG: &str = "decision_config.json";
const FORMAT_VERSION: u64 = 1;

#[derive(Deserialize)]
pub struct Config {
    #[serde(rename = "format_id")]
    _format_id: FormatId,
    format_version: u64,
    #[serde(rename = "prompt")]
    _prompt: Prompt,
    #[serde(rename = "pooling")]
    _pooling: Option<Pooling>,
    pub attention_mode: Option<Attention>,
    pub prompt_layout: Option<PromptLayout>,
    pub readout_dtype: Option<ReadoutType>,
    pub codes: Vec<String>,
    pub token_ids: Vec<u32>,
    #[serde(default)]
    temperature: Temperature,
    pub temperature_by_questions: Option<TemperatureTable>,
    pub max_length: Option<usize>,
    pub validated_length: Option<usize>,
}

#[derive(Deserialize)]
enum FormatId {
    #[serde(rename = "d3-code-readout-v1")]
    CodeReadoutV1,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Prompt {
    D3,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Pooling {
    Last,
}

/// What a token sees in the layers of full attention.
#[derive(Clone, Copy, PartialEq, Deserialize)]
pub enum Attention {
    #[serde(rename = "causal")]
    Causal,
    #[serde(rename = "noncausal_full_attention")]
    WholePrompt,
    /// The state sees all of itself, and the question sees the whole prompt.
    #[serde(rename = "prefix_bidir")]
    StateThenQuestion,
}

#[derive(Deserialize)]
pub enum PromptLayout {
    #[serde(rename = "header-v1")]
    HeaderV1,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ReadoutType {
    Float32,
    Bfloat16,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TemperatureTable {
    max_questions: Vec<usize>,
    temperature: Vec<Temperature>,
}

impl Config {
    pub fn read(folder: &Folder) -> Result<Self> {
        let config: Self = settings::read(folder, CONFIG)?;
        let version = config.format_version;
        ensure!(
            version == FORMAT_VERSION,
            "{CONFIG}: `format_version` is {version}; only {FORMAT_VERSION} is supported"
        );
        Ok(config)
    }

    pub fn temperature_rule(&self) -> Result<Rule> {
        let Some(table) = &self.temperature_by_questions else {
            return Ok(Rule::fixed(self.temperature.get()));
        };
        let bounds = table.max_questions.clone();
        let values: Vec<f64> = table.temperature.iter().map(|temperature| temperature.get()).collect();
        ensure!(
            bounds.is_sorted_by(|a, b| a < b) && values.len() == bounds.len() + 1,
            "{CONFIG}: `temperature_by_questions` needs increasing `max_questions`, and one more `temperature` \
             than those"
        );
        Ok(Rule::ByQuestions { bounds, values })
    }
}
