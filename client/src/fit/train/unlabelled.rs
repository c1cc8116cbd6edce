//! Learns from texts without labels, by taking the head's own surest answers about them as weak labels.
//!
//! Each text's answer is first averaged with those of the texts most like it. That mends many of the head's
//! mistakes, which it would otherwise learn again.

use gavel_protocol::first_maximum;
use ndarray::{Array2, ArrayView2, Axis};
use rayon::prelude::*;

use super::Material;
use super::calibrate::Calibration;
use super::model::{Model, Sample};
use crate::features::directions;

/// A text has this many neighbours at most, itself included, and at most this share of an average option's texts.
const MAX_NEIGHBOURS: usize = 8;
const TEXTS_PER_NEIGHBOUR: usize = 12;
/// The second averaging reaches the neighbours' neighbours.
const AVERAGINGS: usize = 2;
/// Each option keeps this share of the texts that it is answered for, so that a hard option is not crowded out.
const KEPT_SHARE: f64 = 0.9;
const GUESS_WEIGHT: f32 = 0.15;
/// However many texts there are, their guesses weigh at most this many times as much as the labels and names.
const MOST_RELATIVE_WEIGHT: f32 = 3.0;
/// A stranger text probably belongs to no option, and learning it would make its like seem familiar.
const MAX_STRANGENESS: f64 = 2.5;
/// Texts are compared with all the others this many at a time, which bounds the memory.
const BLOCK_ROWS: usize = 256;

pub struct Teacher<'a> {
    texts: &'a [&'a [f32]],
    neighbours: Vec<Vec<usize>>,
    /// That of a model which has learned from the labels alone.
    calibration: Calibration,
}

impl<'a> Teacher<'a> {
    pub fn new(material: &'a Material, calibration: Calibration) -> Self {
        let texts = &material.unlabelled;
        let count = (texts.len() / material.options / TEXTS_PER_NEIGHBOUR).clamp(1, MAX_NEIGHBOURS);
        let points =
            directions(Array2::from_shape_fn((texts.len(), texts[0].len()), |(row, at)| texts[row][at]));
        let of_block = |block: ArrayView2<f32>| {
            let cosines = block.dot(&points.t());
            let nearest = cosines.rows().into_iter().map(|row| {
                let mut others = Vec::from_iter(0..row.len());
                others.select_nth_unstable_by(count - 1, |&a, &b| row[b].total_cmp(&row[a]));
                others[..count].to_vec()
            });
            Vec::from_iter(nearest)
        };
        let blocks = Vec::from_iter(points.axis_chunks_iter(Axis(0), BLOCK_ROWS));
        Self { texts, neighbours: blocks.into_par_iter().flat_map_iter(of_block).collect(), calibration }
    }

    /// Gives weak labels from a model that has learned from so many `samples`.
    pub fn guesses(&self, model: &Model, samples: usize) -> Vec<Sample<'a>> {
        let read = |features: &&[f32]| {
            let reading = model.read(features);
            let is_familiar = self.calibration.formula.strangeness(reading.signs) < MAX_STRANGENESS;
            (self.calibration.probabilities(&reading), is_familiar)
        };
        let (mut answers, is_familiar): (Vec<_>, Vec<_>) = self.texts.par_iter().map(read).unzip();
        let options = answers[0].len();
        for _ in 0..AVERAGINGS {
            let sum = |neighbours: &Vec<usize>| {
                Vec::from_iter(
                    (0..options).map(|option| neighbours.iter().map(|&text| answers[text][option]).sum()),
                )
            };
            answers = self.neighbours.iter().map(sum).collect();
        }
        rebalance(&mut answers, &model.shares());
        let mut by_option = vec![Vec::new(); options];
        for ((&features, answer), _) in
            self.texts.iter().zip(answers).zip(is_familiar).filter(|(_, is_familiar)| *is_familiar)
        {
            let option = first_maximum(&answer);
            by_option[option].push((answer[option], features));
        }
        let mut kept = Vec::new();
        for (option, texts) in by_option.iter_mut().enumerate() {
            texts.sort_by(|a, b| b.0.total_cmp(&a.0));
            let surest = &texts[..(texts.len() as f64 * KEPT_SHARE) as usize];
            kept.extend(surest.iter().map(|&(_, features)| (features, option)));
        }
        let weight = GUESS_WEIGHT.min(MOST_RELATIVE_WEIGHT * samples as f32 / kept.len() as f32);
        kept.into_iter().map(|(features, option)| Sample::guessed(features, option, weight)).collect()
    }
}

/// Scales each option's values so that its total moves towards its share of the labels.
///
/// A head with few labels favours some options by chance, and learning its guesses would add to that. It moves only
/// half of the way, because people often label as many texts of a rare option as of a common one.
fn rebalance(answers: &mut [Vec<f64>], shares: &[f64]) {
    for (option, share) in shares.iter().enumerate() {
        let total: f64 = answers.iter().map(|answer| answer[option]).sum();
        for answer in answers.iter_mut() {
            answer[option] *= (share / total.max(f64::MIN_POSITIVE)).sqrt();
        }
    }
}
