//! The temperature that would have given one type's labels the least log loss.
//!
//! Dividing logits by a further factor is the same as dividing log-probabilities by it, so the fit
//! needs no second run.

use gavel_protocol::QuestionType;
use serde::Serialize;
use serde_json::Value;

use super::case::Graded;
use super::metrics::mean;

/// The factor is sought between this and its inverse.
const MAX_FACTOR: f64 = 20.0;
/// Keeps the logarithm of a probability that was rounded to 0 finite.
const FLOOR: f64 = 1e-16;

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
    /// Each half of the rows under the factor fitted on the other half.
    pub held_out_log_loss: Option<f64>,
}

impl Fit {
    pub fn of(answers: &[&Graded], current: Option<f64>) -> Self {
        let factor = best_factor(answers);
        let at_limit = factor.ln().abs() > MAX_FACTOR.ln() - 1e-3;
        let (held_out, rest): (Vec<&Graded>, Vec<_>) =
            answers.iter().partition(|graded| graded.is_held_out());
        let held_out_log_loss = (!held_out.is_empty() && !rest.is_empty()).then(|| {
            let factors = [best_factor(&held_out), best_factor(&rest)];
            mean(answers, |graded| log_loss(graded, factors[usize::from(graded.is_held_out())]))
        });
        Self {
            factor,
            at_limit,
            current,
            best: current.filter(|_| !at_limit).map(|current| current * factor),
            log_loss: mean(answers, |graded| log_loss(graded, 1.0)),
            held_out_log_loss,
        }
    }
}

/// The temperature in Gavel's `/health`, unless it varies by question or between an ensemble's parts.
pub fn served(health: &Value, kind: QuestionType) -> Option<f64> {
    health["temperatures"][kind.name()].as_f64()
}

/// Searches the factor's logarithm on ever finer grids. Among equal losses the centre wins.
fn best_factor(answers: &[&Graded]) -> f64 {
    let limit = MAX_FACTOR.ln();
    let (mut best, mut step) = (0.0, limit / 8.0);
    for _ in 0..6 {
        let grid = [0].into_iter().chain(-8..=8).map(|at| (best + f64::from(at) * step).clamp(-limit, limit));
        let losses = grid.map(|log| (log, mean(answers, |graded| log_loss(graded, log.exp()))));
        best = losses.min_by(|a, b| a.1.total_cmp(&b.1)).map_or(best, |(log, _)| log);
        step /= 8.0;
    }
    best.exp()
}

fn log_loss(graded: &Graded, factor: f64) -> f64 {
    let ln = |p: f64| p.max(FLOOR).ln();
    let logs: Vec<f64> = match &graded.answer.level_fit {
        // There the temperature acts on each level's own yes or no, before the levels are compared.
        Some(fits) => {
            fits.iter().map(|&fit| -((ln(1.0 - fit) - ln(fit)) / factor).min(700.0).exp().ln_1p()).collect()
        }
        None => graded.answer.probabilities.iter().map(|&p| ln(p) / factor).collect(),
    };
    let top = logs.iter().copied().fold(f64::MIN, f64::max);
    logs.iter().map(|log| (log - top).exp()).sum::<f64>().ln() + (top - logs[graded.expected])
}
