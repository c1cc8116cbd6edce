//! Accuracy, Brier score, calibration and latency over a set of graded answers.

use serde::Serialize;

use super::case::Graded;

const BINS: usize = 10;

#[derive(Serialize)]
pub struct Metrics {
    pub answers: usize,
    pub accuracy: f64,
    /// The squared distance from the probabilities to the label, summed over options: 0 to 2.
    pub brier: f64,
    /// The gap between top probability and accuracy in each bin, weighted by the bin's size.
    pub calibration_error: f64,
    /// Latencies count each request once, however many of these answers it gave.
    pub latency_p50_ms: f64,
    pub latency_p95_ms: f64,
    pub reliability: Vec<Bin>,
}

/// The answers whose top probability lies in one tenth of the range. Empty bins are left out.
#[derive(Serialize)]
pub struct Bin {
    pub from: f64,
    pub to: f64,
    pub answers: usize,
    pub mean_probability: f64,
    pub accuracy: f64,
}

impl Metrics {
    /// Takes at least one answer, with each record's answers side by side.
    pub fn of(answers: &[&Graded]) -> Self {
        debug_assert!(!answers.is_empty());
        let reliability = reliability(answers);
        let gaps =
            reliability.iter().map(|bin| bin.answers as f64 * (bin.accuracy - bin.mean_probability).abs());
        let mut latencies: Vec<_> =
            answers.chunk_by(|a, b| a.line == b.line).map(|record| record[0].latency_ms).collect();
        latencies.sort_by(f64::total_cmp);
        let percentile = |percent: usize| latencies[(latencies.len() * percent).div_ceil(100) - 1];
        Self {
            answers: answers.len(),
            accuracy: accuracy(answers),
            brier: mean(answers, brier),
            calibration_error: gaps.sum::<f64>() / answers.len() as f64,
            latency_p50_ms: percentile(50),
            latency_p95_ms: percentile(95),
            reliability,
        }
    }
}

fn reliability(answers: &[&Graded]) -> Vec<Bin> {
    let mut bins = vec![Vec::new(); BINS];
    for &graded in answers {
        let index = (graded.answer.top_probability() * BINS as f64) as usize;
        bins[index.min(BINS - 1)].push(graded);
    }
    let filled = bins.iter().enumerate().filter(|(_, members)| !members.is_empty());
    let bins = filled.map(|(index, members)| Bin {
        from: index as f64 / BINS as f64,
        to: (index + 1) as f64 / BINS as f64,
        answers: members.len(),
        mean_probability: mean(members, |graded| graded.answer.top_probability()),
        accuracy: accuracy(members),
    });
    bins.collect()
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
