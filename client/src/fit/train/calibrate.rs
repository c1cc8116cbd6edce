//! The temperature that gives held-out answers the least log loss. It is sought as its inverse, the *sharpness*.

use std::sync::Arc;

use gavel_protocol::first_maximum;

use super::Guess;

/// The sharpness is sought between the exponentials of these.
const LOG_RANGE: (f64, f64) = (-12.0, 6.0);
const BISECTIONS: usize = 16;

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
        // An example whose option the head had never seen is lost at any temperature.
        let usable: Vec<_> =
            held_out.iter().filter(|scores| scores.log_priors[scores.label].is_finite()).collect();
        // One answer in all is counted as wrong, so that a few labels, all answered rightly, cannot claim certainty.
        let doubt = 1.0 / (usable.len() as f64 + 2.0);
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

impl Scores {
    pub fn guess(&self, sharpness: f64) -> Guess {
        let logs = self.log_probabilities(sharpness);
        let option = first_maximum(&logs);
        Guess { option, probability: logs[option].exp() }
    }

    /// The share `doubt` of the label is given to its strongest rival.
    fn loss_and_slope(&self, sharpness: f64, doubt: f64) -> (f64, f64) {
        let logs = self.log_probabilities(sharpness);
        let others = (0..logs.len()).filter(|&option| option != self.label && logs[option].is_finite());
        let rival =
            others.max_by(|&a, &b| self.evidence[a].total_cmp(&self.evidence[b])).unwrap_or(self.label);
        let at_target = |values: &[f64]| (1.0 - doubt) * values[self.label] + doubt * values[rival];
        let expected: f64 = logs.iter().zip(&self.evidence).map(|(log, evidence)| log.exp() * evidence).sum();
        (-at_target(&logs), expected - at_target(&self.evidence))
    }

    fn log_probabilities(&self, sharpness: f64) -> Vec<f64> {
        let both = self.evidence.iter().zip(&*self.log_priors);
        let logits: Vec<_> = both.map(|(evidence, log_prior)| sharpness * evidence + log_prior).collect();
        let top = logits[first_maximum(&logits)];
        let log_total = top + logits.iter().map(|logit| (logit - top).exp()).sum::<f64>().ln();
        logits.iter().map(|logit| logit - log_total).collect()
    }
}
