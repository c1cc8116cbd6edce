//! A head before it is calibrated, and how it is fitted to weighted samples.

use gavel_protocol::fitted::{Floats, Landmarks, Signs, Space};
use ndarray::{Array1, Array2, ArrayView2, Axis, concatenate, s};
use rayon::prelude::*;

use super::logistic::Problem;
use super::{Material, space};

/// A name is a more typical example of its option than most texts are.
const NAME_WEIGHT: f32 = 2.0;
/// An option's weights start as the direction of its mean, at this length. With few labels they stay near there.
const START_LENGTH: f32 = 12.0;
/// Every point has this as one more coordinate, whose weight is a bias.
const BIAS_INPUT: f32 = 0.5;
/// The bias of an option that had no examples. Others' logits average about zero, so it never wins.
const ABSENT_BIAS: f32 = -30.0;
/// The outsiders are told apart from this many samples at most, and only roughly.
const MAX_INSIDERS: usize = 2000;
const OUTSIDER_STRENGTH: f32 = 0.3;

#[derive(Clone, Copy)]
pub struct Sample<'a> {
    pub features: &'a [f32],
    pub label: usize,
    pub weight: f32,
    /// Whether a person gave the label, so that it says how common the option is.
    is_labelled: bool,
}

/// The samples as points in their space. Every strength shares this.
pub struct Geometry {
    space: Space,
    landmarks: Landmarks,
    /// A row for each sample: its direction, and then [`BIAS_INPUT`].
    points: Array2<f32>,
    labels: Vec<(usize, f32)>,
    log_priors: Array1<f32>,
    start: Array2<f32>,
}

pub struct Model {
    pub space: Space,
    pub landmarks: Landmarks,
    weights: Array2<f32>,
    log_priors: Array1<f32>,
}

/// What a model makes of a text. A logit is sharpness × evidence + log prior.
pub struct Reading {
    pub evidence: Vec<f64>,
    /// It is minus infinity for an option that had no samples.
    pub log_priors: Vec<f64>,
    pub signs: Signs,
}

impl<'a> Sample<'a> {
    pub fn labelled(features: &'a [f32], label: usize) -> Self {
        Self { features, label, weight: 1.0, is_labelled: true }
    }

    pub fn of_name(features: &'a [f32], label: usize) -> Self {
        Self::guessed(features, label, NAME_WEIGHT)
    }

    pub fn guessed(features: &'a [f32], label: usize, weight: f32) -> Self {
        Self { features, label, weight, is_labelled: false }
    }
}

impl Geometry {
    pub fn of(material: &Material, samples: &[Sample]) -> Self {
        let options = material.options;
        let space = space::find(samples, options);
        let (points, lengths) =
            points_in(&space, &Vec::from_iter(samples.iter().map(|sample| sample.features)));
        let width = points.ncols() - 1;
        let log_priors = log_priors(samples, options);

        let mut start = means_by_option(points.view(), samples, options);
        start.column_mut(width).fill(0.0);
        for mut row in start.rows_mut() {
            row *= START_LENGTH / row.dot(&row).sqrt().max(f32::EPSILON);
        }
        let mut means = Array2::<f32>::zeros((options, width));
        let totals = weights_by_option(samples, options);
        for ((direction, length), sample) in
            points.slice(s![.., ..width]).rows().into_iter().zip(lengths).zip(samples)
        {
            means.row_mut(sample.label).scaled_add(length * sample.weight / totals[sample.label], &direction);
        }
        let present = Vec::from_iter((0..options).filter(|&option| totals[option] > 0.0));
        let landmarks = Landmarks {
            means: Floats::from_iter(means.select(Axis(0), &present)),
            outsiders: outsider_direction(&space, &points, &material.outsiders),
        };
        let labels = samples.iter().map(|sample| (sample.label, sample.weight)).collect();
        Self { space, landmarks, points, labels, log_priors, start }
    }

    pub fn solve(&self, strength: f64) -> Model {
        let Self { space, landmarks, points, labels, log_priors, start } = self;
        let problem =
            Problem { points: points.view(), labels, offsets: log_priors, start, strength: strength as f32 };
        Model {
            space: space.clone(),
            landmarks: landmarks.clone(),
            weights: problem.solve(),
            log_priors: log_priors.clone(),
        }
    }
}

impl Model {
    pub fn read(&self, features: &[f32]) -> Reading {
        let point = self.space.point(features);
        let signs = self.landmarks.signs(&point);
        let inputs = Array1::from_iter(point.direction.into_iter().chain([BIAS_INPUT]));
        Reading {
            evidence: self.weights.rows().into_iter().map(|row| row.dot(&inputs).into()).collect(),
            log_priors: self.log_priors.iter().copied().map(f64::from).collect(),
            signs,
        }
    }

    /// Gives each option's share of the labels.
    pub fn shares(&self) -> Vec<f64> {
        self.log_priors.iter().map(|&log_prior| f64::from(log_prior).exp()).collect()
    }

    /// Gives the biases and the weights of a head, with the sharpness and the priors folded in.
    pub fn logit_terms(&self, sharpness: f64) -> (Floats, Floats) {
        let width = self.weights.ncols() - 1;
        let sharpened = &self.weights * sharpness as f32;
        let biases = &sharpened.column(width) * BIAS_INPUT + &self.log_priors;
        let biases = biases.iter().map(|&bias| if bias.is_finite() { bias } else { ABSENT_BIAS });
        (biases.collect(), sharpened.slice(s![.., ..width]).iter().copied().collect())
    }
}

/// Gives each option's weighted mean of `rows`, which has one for each sample. It is zero for an option with none.
pub fn means_by_option(rows: ArrayView2<f32>, samples: &[Sample], options: usize) -> Array2<f32> {
    let totals = weights_by_option(samples, options);
    let mut means = Array2::zeros((options, rows.ncols()));
    for (row, sample) in rows.rows().into_iter().zip(samples) {
        means.row_mut(sample.label).scaled_add(sample.weight / totals[sample.label], &row);
    }
    means
}

fn weights_by_option(samples: &[Sample], options: usize) -> Vec<f32> {
    let mut totals = vec![0.0; options];
    for sample in samples {
        totals[sample.label] += sample.weight;
    }
    totals
}

/// Each option that has any sample counts as having one more label than it has.
fn log_priors(samples: &[Sample], options: usize) -> Array1<f32> {
    let mut counts = Array1::<f32>::zeros(options);
    for sample in samples {
        counts[sample.label] = counts[sample.label].max(1.0) + f32::from(sample.is_labelled);
    }
    (&counts / counts.sum()).ln()
}

/// Gives the texts' rows for [`Geometry::points`], and their lengths.
fn points_in(space: &Space, texts: &[&[f32]]) -> (Array2<f32>, Vec<f32>) {
    let width = space.centre.len();
    let mut values = vec![BIAS_INPUT; texts.len() * (width + 1)];
    let fill = |(row, features): (&mut [f32], &&[f32])| {
        let point = space.point(features);
        row[..width].copy_from_slice(&point.direction);
        point.length
    };
    let lengths = values.par_chunks_mut(width + 1).zip(texts).map(fill).collect();
    (Array2::from_shape_vec((texts.len(), width + 1), values).expect("each text has a row"), lengths)
}

/// Gives the direction that best tells the outsiders from the samples' points. It is zero if there are none.
fn outsider_direction(space: &Space, points: &Array2<f32>, outsiders: &[&[f32]]) -> Floats {
    let width = points.ncols() - 1;
    if outsiders.is_empty() {
        return std::iter::repeat_n(0.0, width).collect();
    }
    let insiders = points.slice(s![..;points.nrows().div_ceil(MAX_INSIDERS), ..]);
    let both = concatenate![Axis(0), insiders, points_in(space, outsiders).0];
    let labels = Vec::from_iter((0..both.nrows()).map(|row| (usize::from(row >= insiders.nrows()), 1.0)));
    let (offsets, start) = (&Array1::zeros(2), &Array2::zeros((2, width + 1)));
    let weights =
        Problem { points: both.view(), labels: &labels, offsets, start, strength: OUTSIDER_STRENGTH }.solve();
    (&weights.row(1) - &weights.row(0)).into_iter().take(width).collect()
}
