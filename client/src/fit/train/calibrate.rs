//! The temperature that suits held-out answers best. It is sought as its inverse, the *sharpness*.
//!
//! Log loss finds it roughly, and ranks the strengths. But a few wild mistakes rule that loss, and make every other
//! answer too timid. The Brier score is bounded, so it has the last word.

use std::sync::Arc;

use gavel_protocol::first_maximum;

use super::Guess;

/// The sharpness is sought between the exponentials of these.
const LOG_RANGE: (f64, f64) = (-12.0, 6.0);
const BISECTIONS: usize = 16;
/// The Brier score tries this many factors, from a half to two.
const FACTORS: u32 = 33;

/// What a head that had not seen an example made of it. A logit is sharpness × evidence + log prior.
#[derive(Clone, Default)]
pub struct Scores {
    pub label: usize,
    pub evidence: Vec<f64>,
    pub log_priors: Arc<[f64]>,
}

pub struct Calibration {
    pub sharpness: f64,
    pub loss: f64,
}

impl Calibration {
    pub fn of(held_out: &[Scores]) -> Self {
        let (usable, doubt) = usable_and_doubt(held_out);
        let sum_at = |sharpness: f64| {
            let each = usable.iter().map(|scores| scores.loss_and_slope(sharpness, doubt));
            each.fold((0.0, 0.0), |sums, (loss, slope)| (sums.0 + loss, sums.1 + slope))
        };
        // The loss is convex in the sharpness, so its slope changes sign once.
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
        let (loss, _) = sum_at(low.exp());
        Self { sharpness: low.exp(), loss }
    }
}

/// The sharpness near `rough` that has the least Brier score.
pub fn refine(held_out: &[Scores], rough: f64) -> f64 {
    let (usable, doubt) = usable_and_doubt(held_out);
    let tried = (0..FACTORS).map(|step| {
        let sharpness = rough * f64::exp2(2.0 * f64::from(step) / f64::from(FACTORS - 1) - 1.0);
        (sharpness, usable.iter().map(|scores| scores.brier(sharpness, doubt)).sum::<f64>())
    });
    tried.min_by(|(_, a), (_, b)| a.total_cmp(b)).map_or(rough, |(sharpness, _)| sharpness)
}

fn usable_and_doubt(held_out: &[Scores]) -> (Vec<&Scores>, f64) {
    // An example whose option the head had never seen is lost at any temperature.
    let usable: Vec<_> =
        held_out.iter().filter(|scores| scores.log_priors[scores.label].is_finite()).collect();
    // One answer in all is counted as wrong, so that a few labels, all answered rightly, cannot claim certainty.
    let doubt = 1.0 / (usable.len() as f64 + 2.0);
    (usable, doubt)
}

impl Scores {
    pub fn guess(&self, sharpness: f64) -> Guess {
        let logs = self.log_probabilities(sharpness);
        let option = first_maximum(&logs);
        Guess { option, probability: logs[option].exp() }
    }

    fn loss_and_slope(&self, sharpness: f64, doubt: f64) -> (f64, f64) {
        let logs = self.log_probabilities(sharpness);
        let expected: f64 = logs.iter().zip(&self.evidence).map(|(log, evidence)| log.exp() * evidence).sum();
        (-self.at_target(&logs, doubt), expected - self.at_target(&self.evidence, doubt))
    }

    /// Without the term that no sharpness changes.
    fn brier(&self, sharpness: f64, doubt: f64) -> f64 {
        let probabilities: Vec<_> = self.log_probabilities(sharpness).into_iter().map(f64::exp).collect();
        probabilities.iter().map(|p| p * p).sum::<f64>() - 2.0 * self.at_target(&probabilities, doubt)
    }

    /// The label's value, with the share `doubt` taken from its strongest rival's.
    fn at_target(&self, values: &[f64], doubt: f64) -> f64 {
        let others =
            (0..values.len()).filter(|&option| option != self.label && self.log_priors[option].is_finite());
        let rival =
            others.max_by(|&a, &b| self.evidence[a].total_cmp(&self.evidence[b])).unwrap_or(self.label);
        (1.0 - doubt) * values[self.label] + doubt * values[rival]
    }

    fn log_probabilities(&self, sharpness: f64) -> Vec<f64> {
        let both = self.evidence.iter().zip(&*self.log_priors);
        let logits: Vec<_> = both.map(|(evidence, log_prior)| sharpness * evidence + log_prior).collect();
        let top = logits[first_maximum(&logits)];
        let log_total = top + logits.iter().map(|logit| (logit - top).exp()).sum::<f64>().ln();
        logits.iter().map(|logit| logit - log_total).collect()
    }
}
