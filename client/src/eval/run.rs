//! A run's results, and the file that keeps them. docs/eval.md describes the format.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use gavel_protocol::QuestionType;
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::changes::Changes;
use super::graded::Graded;
use super::metrics::Metrics;
use super::questions::{QuestionResults, by_question};
use super::temperature::Fit;
use super::threshold::Threshold;
use crate::input;

const FORMAT: &str = "gavel-eval";
const VERSION: u32 = 1;
/// A suggested temperature has three decimals, so a smaller one would be printed as 0.
const LEAST_TEMPERATURE: f64 = 0.001;

#[derive(Serialize)]
pub struct Run {
    format: &'static str,
    version: u32,
    pub model: String,
    pub fingerprint: Option<String>,
    #[serde(rename = "rows")]
    pub records: usize,
    #[serde(rename = "answered_rows")]
    pub answered_records: usize,
    pub target_error: f64,
    pub overall: Metrics,
    pub by_type: IndexMap<&'static str, TypeResults>,
    pub by_question: Vec<QuestionResults>,
    /// The `--temperature` flags to give `gavel serve`. It is empty if no type has a best temperature.
    pub flags: String,
    pub against: Option<Changes>,
    pub failed: Vec<Failed>,
    pub answers: Vec<Graded>,
}

#[derive(Serialize)]
pub struct TypeResults {
    #[serde(flatten)]
    pub metrics: Metrics,
    pub temperature: Fit,
    pub threshold: Option<Threshold>,
}

#[derive(Serialize, Deserialize)]
pub struct Failed {
    pub line: usize,
    pub error: String,
}

/// All that a report is computed from. It is also what is read back from a saved run.
#[derive(Default, Deserialize)]
pub struct Findings {
    pub model: String,
    /// The server's hash of all that decides the answers, if it gives one.
    pub fingerprint: Option<String>,
    #[serde(default, rename = "rows")]
    pub records: usize,
    pub answers: Vec<Graded>,
    #[serde(default)]
    pub failed: Vec<Failed>,
    /// For each type that the server has a single temperature for.
    #[serde(skip)]
    pub temperatures: HashMap<QuestionType, f64>,
}

impl Findings {
    /// Takes the temperatures of the model that answered, if `/health` still shows it.
    pub fn read_health(&mut self, health: &Value) {
        let mut models = std::iter::once(health).chain(health["models"].as_array().into_iter().flatten());
        if let Some(model) = models.find(|model| model["fingerprint"].as_str() == self.fingerprint.as_deref())
        {
            self.read_temperatures(|kind| &model["temperatures"][kind]);
        }
    }

    fn read_temperatures<'a>(&mut self, of_kind: impl Fn(&str) -> &'a Value) {
        for kind in QuestionType::ALL {
            self.temperatures.extend(of_kind(kind.name()).as_f64().map(|temperature| (kind, temperature)));
        }
    }
}

impl Run {
    /// Takes at least one answer.
    pub fn new(findings: Findings, target_error: f64, against: Option<Changes>) -> Self {
        let Findings { model, fingerprint, records, answers, failed, temperatures } = findings;
        debug_assert!(!answers.is_empty());
        let mut by_type = IndexMap::new();
        let mut flags = Vec::new();
        for kind in QuestionType::ALL {
            let of_kind: Vec<_> = answers.iter().filter(|graded| graded.question.kind == kind).collect();
            if of_kind.is_empty() {
                continue;
            }
            // A fitted head has a temperature of its own, which no flag changes.
            let is_fitted = of_kind.iter().any(|graded| graded.answer.fitted.is_some());
            let served = if is_fitted { None } else { temperatures.get(&kind).copied() };
            let results = TypeResults {
                metrics: Metrics::of(&of_kind),
                temperature: Fit::of(&of_kind, served),
                threshold: Threshold::of(&of_kind, target_error),
            };
            if let Some(best) = results.temperature.best {
                flags.push(format!("--temperature {}={:.3}", kind.name(), best.max(LEAST_TEMPERATURE)));
            }
            by_type.insert(kind.name(), results);
        }
        Self {
            format: FORMAT,
            version: VERSION,
            model,
            fingerprint,
            records,
            answered_records: answers.chunk_by(|a, b| a.line == b.line).count(),
            target_error,
            overall: Metrics::of(&Vec::from_iter(&answers)),
            flags: flags.join(" "),
            by_type,
            by_question: by_question(&answers, target_error),
            against,
            failed,
            answers,
        }
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("a run has string keys") + "\n"
    }
}

pub fn load(path: &Path) -> Result<Findings> {
    let name = input::name(path);
    let saved = parse(&name, &input::read_text(path)?)?;
    saved.with_context(|| format!("{name} is not a whole run saved by `gavel eval --save`"))
}

/// `None` if the text is not a saved run.
pub fn parse(name: &str, text: &str) -> Result<Option<Findings>> {
    let Ok(Label { format, version, by_type }) = serde_json::from_str(text) else { return Ok(None) };
    if format != FORMAT {
        return Ok(None);
    }
    ensure!(
        version == VERSION,
        "{name} has format version {version}, and this gavel reads version {VERSION}"
    );
    let mut findings: Findings = serde_json::from_str(text).with_context(|| format!("{name} is damaged"))?;
    let is_whole = |graded: &Graded| {
        let options = graded.question.options.len();
        let fits = graded.answer.level_fit.as_ref().map_or(options, Vec::len);
        options >= 2
            && options == graded.answer.probabilities.len()
            && options == fits
            && graded.expected < options
    };
    ensure!(findings.answers.iter().all(is_whole), "{name} is damaged: an answer does not fit its options");
    findings.read_temperatures(|kind| &by_type[kind]["temperature"]["current"]);
    Ok(Some(findings))
}

/// What tells a saved run from any other JSON, and the part of it that holds the temperatures.
#[derive(Deserialize)]
struct Label {
    format: Value,
    #[serde(default)]
    version: Value,
    #[serde(default)]
    by_type: Value,
}
