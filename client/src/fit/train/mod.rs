//! Trains one head by linear discriminant analysis, which has a closed form and needs few labels.
//!
//! Each option is a Gaussian about the mean of its features, and all share one covariance. The *strength* is
//! added to that covariance's diagonal. Cross-validation chooses the strength and the temperature.

mod calibrate;
mod space;
mod statistics;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use faer::Mat;
use gavel_protocol::fitted::Floats;

use calibrate::{Calibration, Scores};
use space::Space;
use statistics::Statistics;

/// In units of a feature's variance.
const STRENGTHS: [f64; 9] = [30.0, 10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.003];
/// More folds train on more of the labels, which matters only while there are few.
const MANY_FOLDS: usize = 10;
const FEW_FOLDS: usize = 5;
const MANY_FOLDS_UP_TO: usize = 2000;
/// More held-out answers than this would not change a choice or a figure.
const MAX_HELD_OUT: usize = 10_000;

pub struct Example<'a> {
    pub features: &'a [f32],
    pub label: usize,
    /// A hash of its state. Examples with the same one are never on both sides of a fold.
    pub state: &'a str,
}

pub struct Trained {
    pub biases: Floats,
    pub weights: Floats,
    pub strength: f64,
    pub temperature: f64,
    /// By example: what a head that had not seen it answered. Beyond [`MAX_HELD_OUT`], the rest have `None`.
    pub held_out: Vec<Option<Guess>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Guess {
    pub option: usize,
    pub probability: f64,
}

/// At least two options must each be the label of two different states.
///
/// The result does not depend on the order of the examples.
pub fn train(examples: &[Example], options: usize) -> Trained {
    let mut order: Vec<usize> = (0..examples.len()).collect();
    order.sort_by_key(|&index| (examples[index].state, examples[index].label));
    let sorted: Vec<_> = order.iter().map(|&index| &examples[index]).collect();
    let space = Space::of(&sorted);
    let whole = Statistics::of(&space, &sorted, options);

    let candidates = cross_validate(&space, &whole, &sorted);
    let calibrated = candidates.iter().map(|scores| Calibration::of(scores)).enumerate();
    let (best, calibration) =
        calibrated.min_by(|(_, a), (_, b)| a.loss.total_cmp(&b.loss)).expect("there are strengths");
    let sharpness = calibrate::refine(&candidates[best], calibration.sharpness);
    let mut held_out = vec![None; examples.len()];
    for (&index, scores) in order.iter().zip(&candidates[best]) {
        held_out[index] = Some(scores.guess(sharpness));
    }
    let (biases, weights) = head(&space, &whole, STRENGTHS[best], sharpness);
    Trained { biases, weights, strength: STRENGTHS[best], temperature: sharpness.recip(), held_out }
}

/// By strength, the held-out scores of the first examples. They are sorted by a hash, so those are a fair sample.
fn cross_validate(space: &Space, whole: &Statistics, examples: &[&Example]) -> Vec<Vec<Scores>> {
    let scored = examples.len().min(MAX_HELD_OUT);
    let mut candidates = vec![vec![Scores::default(); scored]; STRENGTHS.len()];
    for fold in folds(examples) {
        let members: Vec<_> = fold.iter().map(|&index| examples[index]).collect();
        let rest = whole.without(&Statistics::of(space, &members, whole.options()));
        let log_priors = rest.log_priors();
        let covariance = rest.covariance();
        let count = fold.partition_point(|&index| index < scored);
        let points = space.points(&members[..count]);
        for (candidate, &strength) in candidates.iter_mut().zip(&STRENGTHS) {
            let (biases, weights) = rest.discriminants(&covariance, strength);
            let products = &points * &weights;
            for (row, &index) in fold[..count].iter().enumerate() {
                let evidence = biases.iter().enumerate().map(|(option, bias)| bias + products[(row, option)]);
                candidate[index] = Scores {
                    label: examples[index].label,
                    evidence: evidence.collect(),
                    log_priors: log_priors.clone(),
                };
            }
        }
    }
    candidates
}

/// The examples of each fold that has any, in rising order. Each option's are dealt out evenly.
fn folds(examples: &[&Example]) -> Vec<Vec<usize>> {
    let count = if examples.len() <= MANY_FOLDS_UP_TO { MANY_FOLDS } else { FEW_FOLDS };
    let mut by_label: Vec<_> = examples.iter().collect();
    by_label.sort_by_key(|example| example.label);
    let mut fold_of_state = HashMap::new();
    for example in by_label {
        let next = fold_of_state.len() % count;
        fold_of_state.entry(example.state).or_insert(next);
    }
    let mut folds = vec![Vec::new(); count];
    for (index, example) in examples.iter().enumerate() {
        folds[fold_of_state[example.state]].push(index);
    }
    folds.retain(|fold| !fold.is_empty());
    folds
}

/// Biases and weights for features as the model gives them, with the temperature folded in.
fn head(space: &Space, whole: &Statistics, strength: f64, sharpness: f64) -> (Floats, Floats) {
    let (evidence_biases, weights) = whole.discriminants(&whole.covariance(), strength);
    let (shifts, weights) = space.on_features(&weights);
    let log_priors = whole.log_priors();
    let labelled: Vec<_> = (0..whole.options()).filter(|&option| log_priors[option].is_finite()).collect();
    let bias = |option: usize| sharpness * (evidence_biases[option] + shifts[option]) + log_priors[option];
    let weight = |option: usize, feature: usize| sharpness * weights[(feature, option)];
    let mean = |value: &dyn Fn(usize) -> f64| {
        labelled.iter().map(|&option| value(option)).sum::<f64>() / labelled.len() as f64
    };

    // The labelled options' logits are made to average zero. One with no labels then never wins with this bias.
    let mut biases = vec![-(whole.examples() as f64 + 1.0).ln(); whole.options()];
    let mut centred = Mat::<f64>::zeros(weights.nrows(), whole.options());
    let mean_bias = mean(&bias);
    for &option in &labelled {
        biases[option] = bias(option) - mean_bias;
    }
    for feature in 0..weights.nrows() {
        let mean_weight = mean(&|option| weight(option, feature));
        for &option in &labelled {
            centred[(feature, option)] = weight(option, feature) - mean_weight;
        }
    }
    let rows = centred.col_iter().flat_map(|column| column.iter().map(|&weight| weight as f32));
    (biases.into_iter().map(|bias| bias as f32).collect(), rows.collect())
}
