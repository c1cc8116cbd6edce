//! A run's results, and the file that keeps them. docs/eval.md describes the format.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use gavel_protocol::QuestionType;
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::case::Graded;
use super::changes::Changes;
use super::metrics::Metrics;
use super::temperature::{self, Fit};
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
    #[serde(rename = "rows")]
    pub records: usize,
    #[serde(rename = "answered_rows")]
    pub answered_records: usize,
    pub target_error: f64,
    pub overall: Metrics,
    pub by_type: IndexMap<&'static str, TypeResults>,
    /// The `--temperature` flags to give `gavel serve`. It is empty if no type has a best temperature.
    pub flags: String,
    pub against: Option<Changes>,
    pub failed: Vec<Failed>,
    answers: Vec<Graded>,
}

#[derive(Serialize)]
pub struct TypeResults {
    #[serde(flatten)]
    pub metrics: Metrics,
    pub temperature: Fit,
    pub threshold: Option<Threshold>,
}

#[derive(Serialize)]
pub struct Failed {
    pub line: usize,
    pub error: String,
}

/// The fields of a saved run that are read back.
#[derive(Deserialize)]
pub struct Earlier {
    pub model: String,
    pub answers: Vec<Graded>,
}

impl Run {
    /// Takes at least one answer.
    pub fn new(
        model: String,
        records: usize,
        answers: Vec<Graded>,
        failed: Vec<Failed>,
        health: Option<Value>,
        target_error: f64,
        against: Option<Changes>,
    ) -> Self {
        debug_assert!(!answers.is_empty());
        let mut by_type = IndexMap::new();
        let mut flags = Vec::new();
        for kind in QuestionType::ALL {
            let of_kind: Vec<_> = answers.iter().filter(|graded| graded.question.kind == kind).collect();
            if of_kind.is_empty() {
                continue;
            }
            let served = health.as_ref().and_then(|health| temperature::served(health, kind));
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
            records,
            answered_records: answers.chunk_by(|a, b| a.line == b.line).count(),
            target_error,
            overall: Metrics::of(&Vec::from_iter(&answers)),
            flags: flags.join(" "),
            by_type,
            against,
            failed,
            answers,
        }
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("a run has string keys") + "\n"
    }

    /// Replaces the file in one step, so a full disk cannot cost the earlier run.
    pub fn save(&self, path: &Path) -> Result<()> {
        let draft = path.with_added_extension("new");
        let saved = fs::write(&draft, self.to_json()).and_then(|()| fs::rename(&draft, path));
        saved.with_context(|| format!("cannot write {}", path.display()))
    }
}

pub fn ensure_writable(path: &Path) -> Result<()> {
    let name = path.display();
    ensure!(
        !path.exists() || path.is_file(),
        "--save needs a file, and {name} is not one; --json prints the run"
    );
    let draft = path.with_added_extension("new");
    fs::write(&draft, "")
        .and_then(|()| fs::remove_file(&draft))
        .with_context(|| format!("cannot write {name}"))
}

pub fn load(path: &Path) -> Result<Earlier> {
    let name = input::name(path);
    let saved: Value = serde_json::from_str(&input::read_text(path, None)?).unwrap_or_default();
    ensure!(saved["format"] == FORMAT, "{name} is not a whole run saved by `gavel eval --save`");
    let version = &saved["version"];
    ensure!(
        version == VERSION,
        "{name} has format version {version}, and this gavel reads version {VERSION}"
    );
    let earlier = Earlier::deserialize(&saved).with_context(|| format!("{name} is damaged"))?;
    let is_whole = |graded: &Graded| {
        let options = graded.question.options.len();
        options == graded.answer.probabilities.len().max(2) && !graded.answer.probabilities.is_empty()
    };
    ensure!(earlier.answers.iter().all(is_whole), "{name} is damaged: an answer does not fit its options");
    Ok(earlier)
}
