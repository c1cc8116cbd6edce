//! Turns the signs that a text is strange into one figure, on the scale of the held-out texts.

use gavel_protocol::fitted::{Floats, Formula, Signs};

use super::validate::Scores;

/// The distance alone is best where options are broad, and the cosine helps on a language model's features.
const COSINE_SHARE: f64 = 0.5;
/// Texts of the usual kind lean towards the outsiders by chance, so the lean counts only beyond this.
const LEAN_ALLOWANCE: f64 = 1.5;
/// A handful of held-out texts can be alike by chance. These are about half of the usual standard deviations:
/// the first as a share of the mean distance.
const LEAST_DISTANCE_SPREAD: f64 = 0.06;
const LEAST_COSINE_SPREAD: f64 = 0.06;
const LEAST_LEAN_SPREAD: f64 = 0.5;
/// This gives `x_familiarity` in steps of half a percent.
const KEPT_RANKS: usize = 200;

pub fn formula(held_out: &[Scores]) -> Formula {
    let moments = |sign: &dyn Fn(Signs) -> f64| {
        let values = Vec::from_iter(held_out.iter().map(|scores| sign(scores.reading.signs)));
        let mean = values.iter().sum::<f64>() / values.len() as f64;
        (mean, (values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / values.len() as f64).sqrt())
    };
    let (mean_distance, distance_spread) = moments(&|signs| signs.distance);
    let per_distance = distance_spread.max(LEAST_DISTANCE_SPREAD * mean_distance).max(f64::EPSILON).recip();
    let per_cosine = -COSINE_SHARE / moments(&|signs| signs.cosine).1.max(LEAST_COSINE_SPREAD);
    let (mean_sum, sum_spread) = moments(&|signs| per_distance * signs.distance + per_cosine * signs.cosine);
    let per_sum = sum_spread.max(1.0).recip();
    let (mean_lean, lean_spread) = moments(&|signs| signs.lean);
    let lean_weight = lean_spread.max(LEAST_LEAN_SPREAD).recip();
    Formula {
        distance_weight: per_distance * per_sum,
        cosine_weight: per_cosine * per_sum,
        offset: -mean_sum * per_sum,
        lean_weight,
        lean_offset: -mean_lean * lean_weight - LEAN_ALLOWANCE,
    }
}

/// Gives the held-out texts' strangeness at evenly spaced ranks.
pub fn ranks(formula: &Formula, held_out: &[Scores]) -> Floats {
    let mut all =
        Vec::from_iter(held_out.iter().map(|scores| formula.strangeness(scores.reading.signs) as f32));
    all.sort_by(f32::total_cmp);
    let kept = all.len().min(KEPT_RANKS);
    (0..kept).map(|rank| all[(2 * rank + 1) * all.len() / (2 * kept)]).collect()
}
