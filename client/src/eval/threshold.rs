//! The confidence above which answers may be acted on, chosen on half of the records and tried on the rest.

use serde::Serialize;

use super::graded::Graded;
use super::metrics::accuracy;

/// Thresholds are multiples of one over this, so the printed one is the one that was tried.
const STEPS: u32 = 1000;
/// An error rate that equals the target must not miss it by a rounding error.
const ROUNDING_TOLERANCE: f64 = 1e-12;

#[derive(Serialize)]
pub struct Threshold {
    pub confidence: f64,
    /// How many answers were held out of the choice, to try the threshold on.
    pub held_out: usize,
    /// Held-out answers at or above the threshold.
    pub accepted: usize,
    pub error_rate: Option<f64>,
    pub meets_target: bool,
}

impl Threshold {
    /// The lowest threshold that meets the target, if there is one.
    pub fn of(answers: &[&Graded], target_error: f64) -> Option<Self> {
        let (held_out, rest): (Vec<&Graded>, Vec<_>) =
            answers.iter().partition(|graded| graded.is_held_out());
        let confidence = (0..=STEPS).map(|step| f64::from(step) / f64::from(STEPS)).find(|&confidence| {
            let accepted = at_least(&rest, confidence);
            let errors = accepted.iter().filter(|graded| !graded.is_right()).count();
            // One more answer is counted, as a wrong one, so that a few lucky answers cannot meet the target.
            (errors + 1) as f64 <= target_error * (accepted.len() + 1) as f64
        })?;
        let accepted = at_least(&held_out, confidence);
        let error_rate = if accepted.is_empty() { None } else { Some(1.0 - accuracy(&accepted)) };
        let meets_target = error_rate.is_some_and(|rate| rate <= target_error + ROUNDING_TOLERANCE);
        Some(Self {
            confidence,
            held_out: held_out.len(),
            accepted: accepted.len(),
            error_rate,
            meets_target,
        })
    }
}

pub fn at_least<'a>(answers: &[&'a Graded], confidence: f64) -> Vec<&'a Graded> {
    answers.iter().copied().filter(|graded| graded.answer.confidence >= confidence).collect()
}
