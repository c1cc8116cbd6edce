//! The temperature that would have given one type's labels the least log loss.
//!
//! Dividing logits by a further factor is the same as dividing log-probabilities by it, so the fit
//! needs no second run.

use serde::Serialize;

use super::graded::Graded;
use super::metrics::mean;

/// The factor is sought between this and its inverse.
const MAX_FACTOR: f64 = 20.0;
/// Keeps the logarithm of a probability that was rounded to 0 finite.
const FLOOR: f64 = 1e-16;
/// A factor whose logarithm is this close to the end of the range counts as being at the end.
const LIMIT_TOLERANCE: f64 = 1e-3;
/// Each grid of the search has this many points on either side of its centre.
const GRID_RADIUS: i32 = 8;
const GRIDS: usize = 6;
/// `exp` overflows an f64 a little above this.
const MAX_EXPONENT: f64 = 700.0;

#[derive(Serialize)]
pub struct Fit {
    /// What to multiply the server's temperature by.
    pub factor: f64,
    /// Whether a factor beyond the range would fit better still, which makes this one meaningless.
    pub at_limit: bool,
    /// The server's temperature, where it reports a single one.
    pub current: Option<f64>,
    pub best: Option<f64>,
    pub log_loss: f64,
    /// The log loss when each half of the records gets the factor that was fitted on the other half.
    pub held_out_log_loss: Option<f64>,
}

impl Fit {
    pub fn of(answers: &[&Graded], current: Option<f64>) -> Self {
        debug_assert!(!answers.is_empty());
        let factor = best_factor(answers);
        let at_limit = factor.ln().abs() > MAX_FACTOR.ln() - LIMIT_TOLERANCE;
        Self {
            factor,
            at_limit,
            current,
            best: if at_limit { None } else { current.map(|current| current * factor) },
            log_loss: mean(answers, |graded| log_loss(graded, 1.0)),
            held_out_log_loss: held_out_log_loss(answers),
        }
    }
}

/// Gives `None` if either half of the records is empty.
fn held_out_log_loss(answers: &[&Graded]) -> Option<f64> {
    let (held_out, rest): (Vec<&Graded>, Vec<_>) = answers.iter().partition(|graded| graded.is_held_out());
    if held_out.is_empty() || rest.is_empty() {
        return None;
    }
    let from_held_out = best_factor(&held_out);
    let from_rest = best_factor(&rest);
    Some(mean(answers, |graded| {
        log_loss(graded, if graded.is_held_out() { from_rest } else { from_held_out })
    }))
}

/// Searches the factor's logarithm on ever finer grids. Among equal losses the centre wins.
fn best_factor(answers: &[&Graded]) -> f64 {
    let limit = MAX_FACTOR.ln();
    let loss_at = |log_factor: f64| mean(answers, |graded| log_loss(graded, log_factor.exp()));
    let mut best = 0.0;
    let mut least_loss = loss_at(best);
    let mut step = limit;
    for _ in 0..GRIDS {
        step /= f64::from(GRID_RADIUS);
        let centre = best;
        for at in -GRID_RADIUS..=GRID_RADIUS {
            let candidate = (centre + f64::from(at) * step).clamp(-limit, limit);
            let loss = loss_at(candidate);
            if loss < least_loss {
                best = candidate;
                least_loss = loss;
            }
        }
    }
    best.exp()
}

/// Minus the logarithm of the label's probability, had the temperature been `factor` times as high.
fn log_loss(graded: &Graded, factor: f64) -> f64 {
    debug_assert!(factor > 0.0);
    let ln = |p: f64| p.max(FLOOR).ln();
    let logs: Vec<f64> = match &graded.answer.level_fit {
        // When a score is read level by level, the temperature acts on each level's own yes or no, and
        // only then are the levels compared.
        Some(fits) => {
            let log_of_yes = |&fit: &f64| {
                let log_odds_against = (ln(1.0 - fit) - ln(fit)) / factor;
                -log_odds_against.min(MAX_EXPONENT).exp().ln_1p()
            };
            fits.iter().map(log_of_yes).collect()
        }
        None => graded.answer.probabilities.iter().map(|&p| ln(p) / factor).collect(),
    };
    let top = logs.iter().copied().fold(f64::MIN, f64::max);
    logs.iter().map(|log| (log - top).exp()).sum::<f64>().ln() + (top - logs[graded.expected])
}
