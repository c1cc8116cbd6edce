//! Trains one head: logistic regression on a text's direction in a space that suits the labels.
//!
//! Cross-validation chooses how strongly the weights are held back, and whether the options' names and the
//! unlabelled texts are worth learning from. Its held-out answers also set the temperature, and show how strange
//! a text of the usual kind can be.

mod calibrate;
mod logistic;
mod model;
mod space;
mod strangeness;
#[cfg(test)]
mod tests;
mod unlabelled;
mod validate;

use gavel_protocol::fitted::{Familiarity, Floats, Space};
use indicatif::ProgressBar;

use model::{Geometry, Model, Sample};
use unlabelled::Teacher;
use validate::{Folds, Validated};

/// How hard the weights are pulled towards their starting point. The first is nearly always best.
const STRENGTHS: [f64; 3] = [0.03, 0.3, 3.0];
/// Held-out figures are noisy, so a later setting must lower the log loss to this share to be chosen.
const CLEARLY_LOWER: f64 = 0.97;
/// With more labels than this, the options' names change too little to be worth a trial without them.
const MOST_LABELS_TO_DOUBT_NAMES: usize = 2000;

/// All that a head learns from.
pub struct Material<'a> {
    pub options: usize,
    pub examples: Vec<Example<'a>>,
    /// The features of options' names and descriptions, each with its option.
    pub names: Vec<(&'a [f32], usize)>,
    pub unlabelled: Vec<&'a [f32]>,
    /// The features of junk and of texts in other languages.
    pub outsiders: Vec<&'a [f32]>,
}

#[derive(Clone, Copy)]
pub struct Example<'a> {
    pub features: &'a [f32],
    pub label: usize,
    /// A hash of its state. Examples with the same one are never on both sides of a fold.
    pub state: &'a str,
}

pub struct Trained {
    pub biases: Floats,
    pub weights: Floats,
    pub space: Space,
    pub familiarity: Familiarity,
    pub strength: f64,
    pub temperature: f64,
    pub used_names: bool,
    pub used_unlabelled: bool,
    /// By example: the probabilities from a head that had not seen it. With many examples, only some have them.
    pub held_out: Vec<Option<Vec<f64>>>,
}

#[derive(Clone, Copy)]
struct Settings {
    strength: f64,
    uses_names: bool,
}

/// Each option must have a name, or else two options must each be the label of two different states.
///
/// The result does not depend on the order of the examples.
pub fn train(material: &Material, progress: &ProgressBar) -> Trained {
    let folds = Folds::of(&material.examples);
    let name_choices = material.name_choices();
    let trials = name_choices.len() + usize::from(!material.unlabelled.is_empty());
    progress.set_length((trials * folds.len() + 1) as u64);

    let (settings, mut validated) = choose_settings(material, &folds, &name_choices, progress);
    let fit = |examples: &[Example], teacher: Option<&Teacher>| {
        let samples = material.samples(examples, settings.uses_names);
        let model = Geometry::of(material, &samples).solve(settings.strength);
        let Some(teacher) = teacher else { return model };
        let guesses = teacher.guesses(&model, samples.len());
        Geometry::of(material, &[samples, guesses].concat()).solve(settings.strength)
    };
    let mut teacher = None;
    if !material.unlabelled.is_empty() {
        let tried = Teacher::new(material, validated.calibration);
        let [taught] = folds.validate(progress, |examples| [fit(examples, Some(&tried))]);
        if !taught.is_clearly_worse_than(&validated) {
            (teacher, validated) = (Some(tried), taught);
        }
    }
    let model = fit(folds.examples(), teacher.as_ref());
    progress.inc(1);

    let Validated { calibration, scores } = validated;
    let mut held_out = vec![None; material.examples.len()];
    for scores in &scores {
        held_out[scores.example] = Some(calibration.probabilities(&scores.reading));
    }
    let (biases, weights) = model.logit_terms(calibration.sharpness);
    let Model { space, landmarks, .. } = model;
    let formula = calibration.formula;
    Trained {
        biases,
        weights,
        space,
        familiarity: Familiarity { landmarks, formula, held_out: strangeness::ranks(&formula, &scores) },
        strength: settings.strength,
        temperature: calibration.sharpness.recip(),
        used_names: settings.uses_names,
        used_unlabelled: teacher.is_some(),
        held_out,
    }
}

/// Takes whether each of two heads was right on each row, and says whether the first is clearly the worse.
///
/// This is McNemar's test, at two standard errors.
pub fn is_clearly_worse(verdicts: impl Iterator<Item = (bool, bool)>) -> bool {
    let differing = Vec::from_iter(verdicts.filter(|(first, second)| first != second));
    let losses = differing.iter().filter(|(first, _)| !first).count() as f64;
    let count = differing.len() as f64;
    losses - (count - losses) > 2.0 * count.sqrt()
}

fn choose_settings(
    material: &Material,
    folds: &Folds,
    name_choices: &[bool],
    progress: &ProgressBar,
) -> (Settings, Validated) {
    let try_strengths = |&uses_names: &bool| {
        let validated = folds.validate(progress, |examples| {
            let geometry = Geometry::of(material, &material.samples(examples, uses_names));
            STRENGTHS.map(|strength| geometry.solve(strength))
        });
        let settings = STRENGTHS.map(|strength| Settings { strength, uses_names });
        settings.into_iter().zip(validated)
    };
    let better = |best: (Settings, Validated), other: (Settings, Validated)| {
        if other.1.calibration.loss < CLEARLY_LOWER * best.1.calibration.loss { other } else { best }
    };
    name_choices.iter().flat_map(try_strengths).reduce(better).expect("there are settings")
}

impl<'a> Material<'a> {
    /// Names such as `A` or `team_7` mislead, so they are left out on trial wherever the labels could do alone.
    fn name_choices(&self) -> Vec<bool> {
        let can_do_without = |option| {
            let mut states =
                self.examples.iter().filter(|example| example.label == option).map(|example| example.state);
            states.next().is_some_and(|first| states.any(|other| other != first))
        };
        match self.names.is_empty() {
            true => vec![false],
            false
                if self.examples.len() <= MOST_LABELS_TO_DOUBT_NAMES
                    && (0..self.options).all(can_do_without) =>
            {
                vec![true, false]
            }
            false => vec![true],
        }
    }

    fn samples(&self, examples: &[Example<'a>], uses_names: bool) -> Vec<Sample<'a>> {
        let names = self
            .names
            .iter()
            .filter(|_| uses_names)
            .map(|&(features, label)| Sample::of_name(features, label));
        names
            .chain(examples.iter().map(|example| Sample::labelled(example.features, example.label)))
            .collect()
    }
}
