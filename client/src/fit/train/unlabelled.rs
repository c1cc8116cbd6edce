//! Learns from texts without labels, by taking the head's own surest answers about them as weak labels.

use gavel_protocol::first_maximum;
use rayon::prelude::*;

use super::Material;
use super::calibrate::Calibration;
use super::model::{Geometry, Model, Sample};

/// A third round gained nothing on BANKING77.
const ROUNDS: usize = 2;
/// Each option keeps this share of the texts that it is answered for, so that a hard option is not crowded out.
const KEPT_SHARE: f64 = 0.75;
const GUESS_WEIGHT: f32 = 0.15;
/// However many texts there are, their guesses weigh at most this many times as much as the samples.
const MOST_RELATIVE_WEIGHT: f32 = 3.0;
/// A stranger text probably belongs to no option, and learning it would make its like seem familiar.
const MAX_STRANGENESS: f64 = 2.0;

/// `model` has learned the samples alone, and `calibration` is that of such a model.
pub fn learn(
    material: &Material,
    samples: &[Sample],
    mut model: Model,
    strength: f64,
    calibration: &Calibration,
) -> Model {
    for _ in 0..ROUNDS {
        let guess = |&features: &&'_ [f32]| {
            let reading = model.read(features);
            let probabilities = calibration.probabilities(&reading);
            let option = first_maximum(&probabilities);
            (calibration.formula.strangeness(reading.signs) < MAX_STRANGENESS)
                .then_some((option, probabilities[option]))
        };
        let guesses: Vec<_> = material.unlabelled.par_iter().map(guess).collect();
        let mut by_option = vec![Vec::new(); material.options];
        for (&features, guess) in material.unlabelled.iter().zip(guesses) {
            if let Some((option, probability)) = guess {
                by_option[option].push((probability, features));
            }
        }
        for texts in &mut by_option {
            texts.sort_by(|a, b| b.0.total_cmp(&a.0));
            texts.truncate((texts.len() as f64 * KEPT_SHARE) as usize);
        }
        let kept: usize = by_option.iter().map(Vec::len).sum();
        let weight = GUESS_WEIGHT.min(MOST_RELATIVE_WEIGHT * samples.len() as f32 / kept as f32);
        let mut all = samples.to_vec();
        for (option, texts) in by_option.iter().enumerate() {
            all.extend(texts.iter().map(|&(_, features)| Sample::guessed(features, option, weight)));
        }
        model = Geometry::of(material, &all).solve(strength);
    }
    model
}
