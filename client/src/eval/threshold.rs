//! The confidence above which answers may be acted on, and how sure that estimate is.

use serde::Serialize;

use super::graded::Graded;

/// Thresholds are multiples of one over this, so the printed one is the one that was tried.
const STEPS: u32 = 1000;
/// An error rate that equals the target must not miss it by a rounding error.
const ROUNDING_TOLERANCE: f64 = 1e-12;
/// Fewer answers than this say nothing about a rate.
const LEAST_ACCEPTED: usize = 10;
/// The normal quantile of a 95% interval.
const Z: f64 = 1.96;

#[derive(Serialize)]
pub struct Threshold {
    pub confidence: f64,
    /// What it does on all the answers, which also chose it.
    pub estimate: Estimate,
    /// These four check the method: each half of the rows is tried with the threshold that the other half chose.
    pub held_out: usize,
    pub accepted: usize,
    pub error_rate: Option<f64>,
    pub meets_target: bool,
}

#[derive(Serialize)]
pub struct Estimate {
    pub answers: usize,
    pub accepted: usize,
    pub error_rate: f64,
    /// Wilson's 95% interval for that rate.
    pub error_rate_low: f64,
    pub error_rate_high: f64,
}

impl Threshold {
    /// Finds the lowest threshold that meets the target, if there is one.
    pub fn of(answers: &[&Graded], target_error: f64) -> Option<Self> {
        let confidence = lowest_meeting(answers, target_error)?;
        let (first, second): (Vec<&Graded>, Vec<_>) = answers.iter().partition(|graded| graded.is_held_out());
        let tried = |tried: &[_], chooser: &[_]| {
            lowest_meeting(chooser, target_error)
                .map_or((0, 0), |confidence| accepted_and_wrong(tried, confidence))
        };
        let (one_way, other_way) = (tried(&first, &second), tried(&second, &first));
        let accepted = one_way.0 + other_way.0;
        let error_rate = (accepted > 0).then(|| (one_way.1 + other_way.1) as f64 / accepted as f64);
        Some(Self {
            confidence,
            estimate: Estimate::of(answers, confidence),
            held_out: answers.len(),
            accepted,
            error_rate,
            meets_target: error_rate.is_some_and(|rate| rate <= target_error + ROUNDING_TOLERANCE),
        })
    }
}

impl Estimate {
    fn of(answers: &[&Graded], confidence: f64) -> Self {
        let (accepted, wrong) = accepted_and_wrong(answers, confidence);
        let (count, error_rate) = (accepted as f64, wrong as f64 / accepted as f64);
        let centre = (wrong as f64 + Z * Z / 2.0) / (count + Z * Z);
        let radius = Z * (count * error_rate * (1.0 - error_rate) + Z * Z / 4.0).sqrt() / (count + Z * Z);
        let (error_rate_low, error_rate_high) = ((centre - radius).max(0.0), (centre + radius).min(1.0));
        Self { answers: answers.len(), accepted, error_rate, error_rate_low, error_rate_high }
    }
}

fn lowest_meeting(answers: &[&Graded], target_error: f64) -> Option<f64> {
    (0..=STEPS).map(|step| f64::from(step) / f64::from(STEPS)).find(|&confidence| {
        let (accepted, wrong) = accepted_and_wrong(answers, confidence);
        accepted >= LEAST_ACCEPTED && wrong as f64 <= (target_error + ROUNDING_TOLERANCE) * accepted as f64
    })
}

/// Counts the answers at or above a confidence, and the wrong ones among them.
pub fn accepted_and_wrong(answers: &[&Graded], confidence: f64) -> (usize, usize) {
    let accepted = answers.iter().filter(|graded| graded.answer.confidence >= confidence);
    accepted.fold((0, 0), |(count, wrong), graded| (count + 1, wrong + usize::from(!graded.is_right())))
}
