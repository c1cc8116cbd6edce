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

#[derive(Serialize)]
pub struct Run {
    format: &'static str,
    version: u32,
    pub model: String,
    pub rows: usize,
    pub answered_rows: usize,
    pub target_error: f64,
    pub overall: Metrics,
    pub by_type: IndexMap<&'static str, TypeResults>,
    /// For `gavel serve`; empty if no type has a best temperature.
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

/// The part of a saved run that is read back.
#[derive(Deserialize)]
pub struct Earlier {
    pub model: String,
    pub answers: Vec<Graded>,
}

impl Run {
    /// Takes at least one answer.
    pub fn new(
        model: String,
        rows: usize,
        answers: Vec<Graded>,
        failed: Vec<Failed>,
        health: Option<Value>,
        target_error: f64,
        against: Option<Changes>,
    ) -> Self {
        let results = |kind: QuestionType| {
            let answers: Vec<_> = answers.iter().filter(|graded| graded.question.kind == kind).collect();
            let served = health.as_ref().and_then(|health| temperature::served(health, kind));
            (!answers.is_empty()).then(|| TypeResults {
                metrics: Metrics::of(&answers),
                temperature: Fit::of(&answers, served),
                threshold: Threshold::of(&answers, target_error),
            })
        };
        let by_type: IndexMap<_, _> =
            QuestionType::ALL.into_iter().filter_map(|kind| Some((kind.name(), results(kind)?))).collect();
        let flags = by_type.iter().filter_map(|(kind, results)| {
            results.temperature.best.map(|best| format!("--temperature {kind}={:.3}", best.max(0.001)))
        });
        Self {
            format: FORMAT,
            version: VERSION,
            model,
            rows,
            answered_rows: answers.chunk_by(|a, b| a.line == b.line).count(),
            target_error,
            overall: Metrics::of(&Vec::from_iter(&answers)),
            flags: flags.collect::<Vec<_>>().join(" "),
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
        graded.question.options.len() == graded.answer.probabilities.len().max(2)
            && !graded.answer.probabilities.is_empty()
    };
    ensure!(earlier.answers.iter().all(is_whole), "{name} is damaged: an answer does not fit its options");
    Ok(earlier)
}
