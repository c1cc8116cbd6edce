//! Cross-validation: every example is answered by a model that has not seen it.

use std::collections::HashMap;

use gavel_protocol::first_maximum;
use indicatif::ProgressBar;
use rayon::prelude::*;

use super::Example;
use super::calibrate::Calibration;
use super::model::{Model, Reading};

const FOLDS: usize = 10;
/// Once this many examples are held out, more folds would not change a choice or a figure.
const ENOUGH_HELD_OUT: usize = 2000;
const MAX_HELD_OUT: usize = 10_000;

pub struct Folds<'a> {
    /// Sorted by their hashes, so that the file's order does not matter and any stretch is a fair sample.
    examples: Vec<Example<'a>>,
    /// For each of those: its index among the examples as they were given, and its fold.
    places: Vec<(usize, usize)>,
    used: usize,
}

/// What a model that had not seen an example made of it.
pub struct Scores {
    /// An index into the examples as they were given.
    pub example: usize,
    pub label: usize,
    pub reading: Reading,
}

pub struct Validated {
    pub calibration: Calibration,
    pub scores: Vec<Scores>,
}

impl<'a> Folds<'a> {
    /// Deals each option's examples out from the first fold on. Where options have few, a fold then takes one from
    /// each, and the option that is held out is at no disadvantage.
    pub fn of(given: &[Example<'a>]) -> Self {
        let mut order = Vec::from_iter(0..given.len());
        order.sort_by_key(|&index| (given[index].state, given[index].label));
        let mut dealt = HashMap::<usize, usize>::new();
        let mut fold_of_state = HashMap::new();
        let mut sizes = [0; FOLDS];
        let mut places = Vec::new();
        for &index in &order {
            let fold = *fold_of_state.entry(given[index].state).or_insert_with(|| {
                let count = dealt.entry(given[index].label).or_default();
                *count += 1;
                (*count - 1) % FOLDS
            });
            sizes[fold] += 1;
            places.push((index, fold));
        }
        let is_needed =
            |&fold: &usize| sizes[fold] > 0 && sizes[..fold].iter().sum::<usize>() < ENOUGH_HELD_OUT;
        let used = (0..FOLDS).take_while(is_needed).count();
        Self { examples: order.iter().map(|&index| given[index]).collect(), places, used }
    }

    pub fn len(&self) -> usize {
        self.used
    }

    pub fn examples(&self) -> &[Example<'a>] {
        &self.examples
    }

    /// Tries each of the models that `fit` makes of some examples on the others.
    pub fn validate<const N: usize>(
        &self,
        progress: &ProgressBar,
        fit: impl Fn(&[Example<'a>]) -> [Model; N] + Sync,
    ) -> [Validated; N] {
        let try_fold = |fold: usize| {
            let all = self.examples.iter().zip(&self.places);
            let (held_out, rest): (Vec<_>, Vec<_>) = all.partition(|(_, place)| place.1 == fold);
            let models = fit(&Vec::from_iter(rest.into_iter().map(|(example, _)| *example)));
            progress.inc(1);
            models.map(|model| {
                let score = |&(example, place): &(&Example, &(usize, usize))| Scores {
                    example: place.0,
                    label: example.label,
                    reading: model.read(example.features),
                };
                Vec::from_iter(held_out.iter().take(MAX_HELD_OUT).map(score))
            })
        };
        let mut folds: Vec<_> = (0..self.used).into_par_iter().map(try_fold).collect();
        std::array::from_fn(|model| {
            let scores = Vec::from_iter(folds.iter_mut().flat_map(|fold| std::mem::take(&mut fold[model])));
            Validated { calibration: Calibration::of(&scores), scores }
        })
    }
}

impl Validated {
    pub fn is_clearly_worse_than(&self, other: &Self) -> bool {
        let verdicts = |validated: &Self| {
            let is_right = |scores: &Scores| {
                first_maximum(&validated.calibration.probabilities(&scores.reading)) == scores.label
            };
            Vec::from_iter(validated.scores.iter().map(is_right))
        };
        super::is_clearly_worse(verdicts(self).into_iter().zip(verdicts(other)))
    }
}
