//! What is served and within which limits, as both `/health` and `gavel check` show it.

use std::collections::BTreeMap;

use gavel_protocol::batch::MAX_STATES;
use gavel_protocol::link::{Part, Served};
use gavel_protocol::{MAX_DECISIONS, MAX_LEVELS, MAX_OPTIONS, MAX_ORDERINGS};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use crate::config::Config;

/// One model. Its fields mean what those of the same names do for the main one.
#[derive(Serialize, JsonSchema)]
pub struct ModelDetails {
    /// What requests call it. The main model has none.
    pub name: Option<String>,
    pub model: String,
    pub layout: String,
    pub precision: &'static str,
    #[schemars(with = "Option<BTreeMap<String, Value>>")]
    pub temperatures: Option<Value>,
    pub reads_instructions: bool,
    pub parts: Vec<Part>,
    pub fingerprint: Option<String>,
    pub fitted: Vec<String>,
}

/// Where the parts of an ensemble differ, the least limit is shown.
#[derive(Serialize, JsonSchema)]
pub struct Limits {
    pub max_body: usize,
    pub max_input_proxy_tokens: usize,
    pub max_tokens: Option<usize>,
    pub max_rows: usize,
    pub max_queue: usize,
    pub max_questions: Option<usize>,
    pub max_options: Option<usize>,
    pub max_levels: usize,
    pub max_orderings: usize,
    pub max_decisions: usize,
    pub max_states: usize,
    pub request_timeout_seconds: f64,
}

impl ModelDetails {
    pub(crate) fn of(served: &Served) -> Self {
        Self {
            name: served.name.clone(),
            model: served.model.clone(),
            layout: served.layout(),
            precision: served.precision.name(),
            temperatures: if let [only] = &served.parts[..] { Some(only.temperatures.clone()) } else { None },
            reads_instructions: served.parts.iter().all(|part| part.reads_instructions),
            parts: served.parts.clone(),
            fingerprint: Some(served.fingerprint.clone()),
            fitted: served.fitting.files.clone(),
        }
    }
}

impl Limits {
    pub(crate) fn of(config: &Config, max_rows: usize, parts: &[Part]) -> Self {
        Self {
            max_body: config.max_body,
            max_input_proxy_tokens: config.rules.max_proxy_tokens,
            max_tokens: parts.iter().map(|part| part.max_tokens).min(),
            max_rows,
            max_queue: config.max_queue,
            max_questions: parts.iter().map(|part| part.max_questions).min(),
            max_options: parts.iter().map(|part| part.max_options.min(MAX_OPTIONS)).min(),
            max_levels: MAX_LEVELS,
            max_orderings: MAX_ORDERINGS,
            max_decisions: MAX_DECISIONS,
            max_states: MAX_STATES,
            request_timeout_seconds: config.request_timeout.as_secs_f64(),
        }
    }
}
