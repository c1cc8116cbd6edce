//! The answers that differ between two runs.

use std::collections::{HashMap, VecDeque};

use anyhow::{Result, ensure};
use serde::Serialize;

use super::graded::Graded;
use super::run::Findings;
use crate::terminal::counted;

#[derive(Serialize)]
pub struct Changes {
    /// The earlier run's model.
    pub model: String,
    /// Whether the two servers' fingerprints are equal. `None` unless both runs have one.
    pub same_fingerprint: Option<bool>,
    pub compared: usize,
    pub only_earlier: usize,
    pub only_now: usize,
    /// The largest move of any option's probability.
    pub largest_shift: f64,
    pub changed: Vec<Change>,
}

#[derive(Serialize)]
pub struct Change {
    pub line: usize,
    pub id: Option<String>,
    pub question: String,
    pub expected: String,
    pub before: Pick,
    pub after: Pick,
}

#[derive(Serialize)]
pub struct Pick {
    pub option: String,
    pub probability: f64,
    /// Whether the option is the one that the present run's label names.
    pub right: bool,
}

impl Changes {
    /// Pairs answers by state, record id and question id; records alike in all three pair in order.
    pub fn between(earlier: &Findings, present: &Findings) -> Self {
        let now = &present.answers;
        let key = |graded: &Graded| (graded.state.clone(), graded.id.clone(), graded.question.id.clone());
        let mut unpaired: HashMap<_, VecDeque<&Graded>> = HashMap::new();
        for graded in &earlier.answers {
            unpaired.entry(key(graded)).or_default().push_back(graded);
        }
        let mut pairs = Vec::new();
        for after in now {
            if let Some(before) = unpaired.get_mut(&key(after)).and_then(VecDeque::pop_front) {
                pairs.push((before, after));
            }
        }
        Self {
            model: earlier.model.clone(),
            same_fingerprint: earlier
                .fingerprint
                .as_ref()
                .zip(present.fingerprint.as_ref())
                .map(|(was, is)| was == is),
            compared: pairs.len(),
            only_earlier: earlier.answers.len() - pairs.len(),
            only_now: now.len() - pairs.len(),
            largest_shift: pairs.iter().map(|(before, after)| shift(before, after)).fold(0.0, f64::max),
            changed: pairs.iter().filter_map(|(before, after)| Change::between(before, after)).collect(),
        }
    }

    /// A comparison of nothing fails too, so that a wrong file cannot pass the check.
    pub fn ensure_at_most(&self, allowed: Option<usize>) -> Result<()> {
        ensure!(self.compared > 0, "the earlier run has none of these rows, so nothing was compared");
        let changed = self.changed.len();
        let allowed = allowed.unwrap_or(usize::MAX);
        ensure!(changed <= allowed, "{} changed, and --max-changed is {allowed}", counted(changed, "answer"));
        Ok(())
    }
}

impl Change {
    fn between(before: &Graded, after: &Graded) -> Option<Self> {
        // Two levels of a score may have the same text, so picks are compared by index where they can be.
        let same_options = before.question.options == after.question.options;
        let moved = if same_options {
            before.answer.pick() != after.answer.pick()
        } else {
            before.picked().trim() != after.picked().trim()
        };
        if !moved {
            return None;
        }
        let expected = &after.question.options[after.expected];
        let pick = |graded: &Graded| Pick {
            option: graded.picked().into(),
            probability: graded.answer.top_probability(),
            right: if same_options {
                graded.answer.pick() == after.expected
            } else {
                graded.picked().trim() == expected.trim()
            },
        };
        Some(Self {
            line: after.line,
            id: after.id.clone(),
            question: after.question.id.clone(),
            expected: expected.clone(),
            before: pick(before),
            after: pick(after),
        })
    }
}

/// The largest move of an option's probability. An option that is new is taken to have had 0.
fn shift(before: &Graded, after: &Graded) -> f64 {
    let earlier = |index: usize, option: &String| {
        let options = &before.question.options;
        let at = if options.get(index) == Some(option) {
            Some(index)
        } else {
            options.iter().position(|other| other.trim() == option.trim())
        };
        at.map_or(0.0, |at| before.answer.probabilities[at])
    };
    let options = after.question.options.iter().zip(&after.answer.probabilities).enumerate();
    options.map(|(index, (option, p))| (p - earlier(index, option)).abs()).fold(0.0, f64::max)
}
