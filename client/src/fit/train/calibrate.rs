//! The temperature that suits held-out answers best. It is sought as its inverse, the *sharpness*.
//!
//! Log loss finds it roughly, and ranks the settings. But a few wild mistakes rule that loss, and make every other
//! answer too timid. The Brier score is bounded, so it has the last word.

use gavel_protocol::fitted::{Formula, flattened_softmax};
use rayon::prelude::*;

use super::model::Reading;
use super::strangeness;
use super::validate::Scores;

/// The sharpness is sought between the exponentials of these.
const LOG_RANGE: (f64, f64) = (-10.0, 3.0);
const BISECTIONS: usize = 12;
/// The Brier score tries this many factors, from a half to two.
const FACTORS: u32 = 21;

#[derive(Clone, Copy)]
pub struct Calibration {
    pub sharpness: f64,
    pub formula: Formula,
    /// The least log loss of the held-out answers.
    pub loss: f64,
}

impl Calibration {
    pub fn of(held_out: &[Scores]) -> Self {
        // An example whose option the head had never seen is lost at any temperature.
        let usable = Vec::from_iter(
            held_out.iter().filter(|scores| scores.reading.log_priors[scores.label].is_finite()),
        );
        // One answer in all is counted as wrong, so that a few labels, all answered rightly, cannot claim certainty.
        let doubt = 1.0 / (usable.len() as f64 + 2.0);
        let (rough, loss) = least_log_loss(&usable, doubt);
        let formula = strangeness::formula(held_out);
        let try_step = |step: u32| {
            let sharpness = rough * f64::exp2(2.0 * f64::from(step) / f64::from(FACTORS - 1) - 1.0);
            let trial = Self { sharpness, formula, loss };
            (usable.iter().map(|scores| trial.brier(scores, doubt)).sum::<f64>(), trial)
        };
        let trials: Vec<_> = (0..FACTORS).into_par_iter().map(try_step).collect();
        trials.into_iter().min_by(|a, b| a.0.total_cmp(&b.0)).expect("there are factors").1
    }

    /// Gives what a served head would answer.
    pub fn probabilities(&self, reading: &Reading) -> Vec<f64> {
        flattened_softmax(&logits(reading, self.sharpness), self.formula.strangeness(reading.signs))
    }

    /// It leaves out the term that no sharpness changes.
    fn brier(&self, scores: &Scores, doubt: f64) -> f64 {
        let probabilities = self.probabilities(&scores.reading);
        probabilities.iter().map(|p| p * p).sum::<f64>() - 2.0 * at_target(scores, &probabilities, doubt)
    }
}

/// Gives the best sharpness and its loss. The loss is convex in the sharpness, so its slope changes sign once.
fn least_log_loss(held_out: &[&Scores], doubt: f64) -> (f64, f64) {
    let sum_at = |sharpness: f64| {
        let each = held_out.iter().map(|scores| loss_and_slope(scores, sharpness, doubt));
        each.fold((0.0, 0.0), |sums, (loss, slope)| (sums.0 + loss, sums.1 + slope))
    };
    let (mut low, mut high) = LOG_RANGE;
    for _ in 0..BISECTIONS {
        let middle = f64::midpoint(low, high);
        let (_, slope) = sum_at(middle.exp());
        if slope < 0.0 {
            low = middle;
        } else {
            high = middle;
        }
    }
    (low.exp(), sum_at(low.exp()).0)
}

fn loss_and_slope(scores: &Scores, sharpness: f64, doubt: f64) -> (f64, f64) {
    let evidence = &scores.reading.evidence;
    let logits = logits(&scores.reading, sharpness);
    let top = logits.iter().copied().fold(f64::MIN, f64::max);
    let weights = Vec::from_iter(logits.iter().map(|logit| (logit - top).exp()));
    let total: f64 = weights.iter().sum();
    let expected =
        weights.iter().zip(evidence).map(|(weight, evidence)| weight * evidence).sum::<f64>() / total;
    (top + total.ln() - at_target(scores, &logits, doubt), expected - at_target(scores, evidence, doubt))
}

/// Gives the label's value, with the share `doubt` taken from its strongest rival's.
fn at_target(Scores { label, reading, .. }: &Scores, values: &[f64], doubt: f64) -> f64 {
    let others =
        (0..values.len()).filter(|&option| option != *label && reading.log_priors[option].is_finite());
    let rival = others.max_by(|&a, &b| reading.evidence[a].total_cmp(&reading.evidence[b])).unwrap_or(*label);
    (1.0 - doubt) * values[*label] + doubt * values[rival]
}

fn logits(reading: &Reading, sharpness: f64) -> Vec<f64> {
    reading
        .evidence
        .iter()
        .zip(&reading.log_priors)
        .map(|(evidence, log_prior)| sharpness * evidence + log_prior)
        .collect()
}
