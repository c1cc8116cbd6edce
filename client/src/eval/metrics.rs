//! Accuracy, Brier score, calibration and latency over a set of graded answers.

use serde::Serialize;

use super::graded::Graded;
use crate::calibration::{self, Bin};

#[derive(Serialize)]
pub struct Metrics {
    pub answers: usize,
    pub accuracy: f64,
    /// The squared distance from the probabilities to the label, summed over options: 0 to 2.
    pub brier: f64,
    pub calibration_error: f64,
    /// Latencies count each request once, however many of these answers it gave.
    pub latency_p50_ms: f64,
    pub latency_p95_ms: f64,
    pub reliability: Vec<Bin>,
}

impl Metrics {
    /// Takes at least one answer, with each record's answers side by side.
    pub fn of(answers: &[&Graded]) -> Self {
        debug_assert!(!answers.is_empty());
        let claims = answers.iter().map(|graded| (graded.answer.top_probability(), graded.is_right()));
        let reliability = calibration::bins(claims);
        let mut latencies: Vec<_> =
            answers.chunk_by(|a, b| a.line == b.line).map(|record| record[0].latency_ms).collect();
        latencies.sort_by(f64::total_cmp);
        let percentile = |percent: usize| latencies[(latencies.len() * percent).div_ceil(100) - 1];
        Self {
            answers: answers.len(),
            accuracy: accuracy(answers),
            brier: mean(answers, brier),
            calibration_error: calibration::error(&reliability),
            latency_p50_ms: percentile(50),
            latency_p95_ms: percentile(95),
            reliability,
        }
    }
}

fn brier(graded: &Graded) -> f64 {
    let probabilities = graded.answer.probabilities.iter().enumerate();
    probabilities.map(|(option, p)| (p - f64::from(option == graded.expected)).powi(2)).sum()
}

pub fn accuracy(answers: &[&Graded]) -> f64 {
    mean(answers, |graded| graded.is_right().into())
}

pub fn mean(answers: &[&Graded], value: impl Fn(&Graded) -> f64) -> f64 {
    debug_assert!(!answers.is_empty());
    answers.iter().map(|graded| value(graded)).sum::<f64>() / answers.len() as f64
}
