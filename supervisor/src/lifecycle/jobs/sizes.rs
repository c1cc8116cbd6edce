//! How many tokens a job will take, learned from the backend's counts for jobs that looked like it.
//!
//! Bytes alone mislead: a layout adds its template, questions share their state, and a state that its owner
//! has sent before may come from the prefix cache. So jobs are sorted into *shapes*, and each shape has its
//! own ratio of tokens to bytes. Without a cache, repeated states simply learn the same ratio as new ones.

use std::collections::{HashMap, HashSet};

use super::job::Text;

/// Tokens a byte, until the backend has counted a job.
const FIRST_RATIO: f64 = 0.3;
/// How far one count moves a ratio.
const LEARNING_RATE: f64 = 0.25;
/// Stands for the template around a request.
const TEMPLATE_BYTES: usize = 128;
const MAX_SHAPES: usize = 4096;
const MAX_OPENINGS: usize = 1 << 15;

#[derive(Default)]
pub(super) struct Sizes {
    ratios: HashMap<Shape, f64>,
    /// Over all jobs whose state was new.
    overall_ratio: Option<f64>,
    /// The openings of admitted states. When the newer set is full it replaces the older.
    newer_openings: HashSet<u64>,
    older_openings: HashSet<u64>,
}

/// What a job looked like when it arrived.
#[derive(Clone, Copy)]
pub(super) struct Look {
    shape: Shape,
    bytes: usize,
    repeated_bytes: usize,
}

/// Each field is an order of magnitude.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Shape {
    repeated_state: u32,
    new_state: u32,
    question_bytes: u32,
    questions: u32,
}

#[derive(Clone, Copy)]
pub(super) struct Estimate {
    pub likely: f64,
    /// What a refusal may rest on.
    pub least: f64,
    /// Whether the backend has counted this job, or one of its shape.
    pub is_measured: bool,
}

impl Sizes {
    pub fn look_at(&self, text: &Text) -> Look {
        let is_known = |hash| self.newer_openings.contains(&hash) || self.older_openings.contains(&hash);
        let repeated = text.openings.iter().rev().find(|opening| is_known(opening.hash));
        let repeated_bytes = repeated.map_or(0, |opening| opening.bytes);
        let magnitude = |bytes: usize| bytes.max(TEMPLATE_BYTES).ilog2();
        let shape = Shape {
            repeated_state: repeated_bytes.checked_ilog2().unwrap_or(0),
            new_state: magnitude(text.state_bytes - repeated_bytes),
            question_bytes: magnitude(text.question_bytes),
            questions: text.questions.max(1).ilog2(),
        };
        Look { shape, bytes: TEMPLATE_BYTES + text.state_bytes + text.question_bytes, repeated_bytes }
    }

    /// Notes a state that the backend is going to compute.
    pub fn remember(&mut self, text: &Text) {
        if self.newer_openings.len() >= MAX_OPENINGS {
            self.older_openings = std::mem::take(&mut self.newer_openings);
        }
        self.newer_openings.extend(text.openings.iter().map(|opening| opening.hash));
    }

    pub fn estimate(&self, look: Look) -> Estimate {
        if let Some(ratio) = self.ratios.get(&look.shape) {
            return Estimate::exactly(ratio * look.bytes as f64);
        }
        let ratio = self.overall_ratio.unwrap_or(FIRST_RATIO);
        // Other shapes may have taught a huge ratio, which must not get this one refused.
        let least = ratio.min(FIRST_RATIO) * (look.bytes - look.repeated_bytes) as f64 / 2.0;
        Estimate { likely: ratio * look.bytes as f64, least, is_measured: false }
    }

    pub fn learn(&mut self, look: Look, tokens: usize) {
        let ratio = tokens as f64 / look.bytes as f64;
        let moved = |old: Option<f64>| old.map_or(ratio, |old| old + LEARNING_RATE * (ratio - old));
        if self.ratios.len() >= MAX_SHAPES {
            self.ratios.clear();
        }
        self.ratios.insert(look.shape, moved(self.ratios.get(&look.shape).copied()));
        if !look.is_repeat() {
            self.overall_ratio = Some(moved(self.overall_ratio));
        }
    }
}

impl Look {
    /// The cost of such a job is known only at its end, since the cache may fill while it waits.
    pub fn is_repeat(self) -> bool {
        self.repeated_bytes > 0
    }
}

impl Estimate {
    pub fn exactly(tokens: f64) -> Self {
        Self { likely: tokens, least: tokens, is_measured: true }
    }
}
