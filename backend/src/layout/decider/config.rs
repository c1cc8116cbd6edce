//! `decider_config.json`.

use anyhow::{Context, Result, bail, ensure};
use regex::Regex;
use serde::Deserialize;
use serde_json::Value;

use crate::layout::settings::Lenient;
use crate::layout::temperature::{ByType, ByTypeSetting, Rule, Temperature};

pub const CONFIG: &str = "decider_config.json";
/// The default of `min` in `by_options`, in Decider's temperature.py.
const LOWEST_BY_OPTIONS: f64 = 0.05;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Config {
    // These two are lenient because `--layout` overrules them, whatever they hold.
    layout: Option<Lenient<Form>>,
    chat_template: Lenient<bool>,

    pub schema_first: bool,
    pub isolated_levels: bool,
    second_reading: Value,
    release_date: Option<Lenient<String>>,
    temperature: NumberOrText,
    temperature_by_type: Option<ByTypeSetting>,
    temperature_by_options: Option<ByOptions>,

    // These modes must be booleans. They have no effect on this route, here or in Decider's own server.
    #[serde(rename = "neutralize_none")]
    _neutralize_none: bool,
    #[serde(rename = "schema_first_trained")]
    _schema_first_trained: bool,
    #[serde(rename = "images")]
    _images: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Form {
    Plain,
    Chat,
}

/// Early checkpoints wrote their temperature as a string, which `positive` in temperature.py still reads.
#[derive(Deserialize)]
#[serde(untagged, expecting = "it must be a number")]
enum NumberOrText {
    Number(f64),
    Text(String),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ByOptions {
    a: f64,
    b: f64,
    min: Option<Temperature>,
}

impl Config {
    /// This follows `resolve_layout` in Decider's prompt.py.
    pub fn is_chat(&self) -> Result<bool> {
        let Some(&chat_template) = self.chat_template.valid() else {
            bail!("{CONFIG}: `chat_template` must be true or false");
        };
        match &self.layout {
            None => Ok(chat_template),
            Some(Lenient::Valid(Form::Chat)) => Ok(true),
            Some(Lenient::Valid(Form::Plain)) if chat_template => {
                bail!("{CONFIG}: `layout` is \"plain\" but `chat_template` is true; remove one of them")
            }
            Some(Lenient::Valid(Form::Plain)) => Ok(false),
            Some(Lenient::Other(_)) => bail!("{CONFIG}: `layout` must be \"plain\" or \"chat\""),
        }
    }

    /// This follows `second_reading` in Decider's serve_vllm.py, for which a threshold of 0 or none is off.
    pub fn asks_for_second_reading(&self) -> bool {
        match &self.second_reading {
            Value::Null | Value::Bool(false) => false,
            Value::Object(settings) => {
                settings.get("below").is_some_and(|below| below.as_f64().is_none_or(|below| below > 0.0))
            }
            _ => true,
        }
    }

    /// Gives the date, if it is written YYYY-MM-DD.
    pub fn release_date(&self) -> Option<String> {
        let pattern = Regex::new(r"^[0-9]{4}-[0-9]{2}-[0-9]{2}$").expect("a valid pattern");
        self.release_date.as_ref()?.valid().filter(|date| pattern.is_match(date)).cloned()
    }

    /// This follows `from_config` in Decider's temperature.py.
    pub fn temperature_rule(&self) -> Result<Rule> {
        let otherwise = match &self.temperature {
            NumberOrText::Number(number) => *number,
            NumberOrText::Text(text) => text.trim().parse().unwrap_or(f64::NAN),
        };
        let otherwise = Temperature::try_from(otherwise)
            .with_context(|| format!("{CONFIG}: `temperature` is not valid"))?;
        let by_type = match &self.temperature_by_type {
            Some(ByTypeSetting(by_type)) => by_type.clone(),
            None => ByType::new(),
        };
        let Some(ByOptions { a, b, min }) = self.temperature_by_options else {
            return Ok(Rule::PerType { by_type, otherwise: otherwise.get() });
        };
        ensure!(
            by_type.is_empty(),
            "{CONFIG}: `temperature_by_options` and `temperature_by_type` are both set; remove one of them"
        );
        Ok(Rule::ByOptions { a, b, min: min.map_or(LOWEST_BY_OPTIONS, Temperature::get) })
    }
}

impl Default for NumberOrText {
    fn default() -> Self {
        Self::Number(Temperature::default().get())
    }
}
