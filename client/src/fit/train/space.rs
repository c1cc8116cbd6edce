//! Finds a head's space: the axes along which texts of the same option differ most, and how far to shrink each.

use gavel_protocol::fitted::{Floats, Space};
use ndarray::{Array1, Array2, Axis};

use super::model::{Sample, means_by_option};

/// More axes gained nothing on BANKING77 or CLINC150, and each costs time at every answer.
const MAX_AXES: usize = 128;
/// The axes need not be exact, since shrinking a mixture of two similar ones does nearly the same.
const ITERATIONS: usize = 5;
/// More samples would not move the axes.
const MAX_SAMPLES: usize = 6000;
/// An axis is shrunk by about half when its variance is three times this multiple of the mean variance.
const TOLERANCE: f32 = 3.0;
/// Few samples show the axes poorly, so this many divided by their number is added to the tolerance.
const DOUBTFUL_SAMPLES: f32 = 1000.0;
/// Each feature's variance is raised by this many samples' worth of a low one, since a few samples can agree by
/// chance. A higher one would drown the features whose scale is truly small.
const PRIOR_SAMPLES: f32 = 7.0;
/// What is left of an axis after the earlier ones are taken out is rounding error, if it is under this share.
const NEGLIGIBLE: f32 = 1e-5;

pub fn find(samples: &[Sample], options: usize) -> Space {
    let samples = Vec::from_iter(samples.iter().step_by(samples.len().div_ceil(MAX_SAMPLES)).copied());
    let weights = Array1::from_iter(samples.iter().map(|sample| sample.weight));
    let total = weights.sum();
    let mut rows = Array2::from_shape_fn((samples.len(), samples[0].features.len()), |(row, at)| {
        samples[row].features[at]
    });
    let centre = weights.dot(&rows) / total;
    rows -= &centre;
    let scales = scales(&(weights.dot(&rows.pow2()) / total), total);
    rows *= &scales;

    let means = means_by_option(rows.view(), &samples, options);
    for (mut row, sample) in rows.rows_mut().into_iter().zip(&samples) {
        row -= &means.row(sample.label);
        row *= (sample.weight / total).sqrt();
    }
    let axes = main_axes(&rows);
    let variances = rows.dot(&axes.t()).pow2().sum_axis(Axis(0));
    let mean_variance = rows.pow2().sum() / rows.ncols() as f32;
    let tolerance = (TOLERANCE + DOUBTFUL_SAMPLES / total) * mean_variance;
    // The axes beyond the last are left as they are, so the others are shrunk only towards its variance.
    let least = if axes.nrows() == MAX_AXES { variances.fold(f32::MAX, |a, &b| a.min(b)) } else { 0.0 };
    let shrinkage =
        variances.iter().map(|variance| 1.0 - ((least + tolerance) / (variance + tolerance)).sqrt());
    Space {
        centre: Floats::from_iter(centre),
        scales: Floats::from_iter(scales),
        shrinkage: shrinkage.collect(),
        axes: Floats::from_iter(axes),
    }
}

/// Gives one over each feature's standard deviation, or 0 for one that never varies.
fn scales(variances: &Array1<f32>, samples: f32) -> Array1<f32> {
    let mut sorted = variances.to_vec();
    sorted.sort_by(f32::total_cmp);
    let lower_quartile = sorted[sorted.len() / 4];
    let prior = lower_quartile * PRIOR_SAMPLES / samples;
    variances.mapv(
        |variance| if variance + prior > f32::MIN_POSITIVE { (variance + prior).sqrt().recip() } else { 0.0 },
    )
}

/// Gives the rows' main axes as orthonormal rows, by orthogonal iteration from a fixed random start.
fn main_axes(rows: &Array2<f32>) -> Array2<f32> {
    let mut random = fastrand::Rng::with_seed(0);
    let count = MAX_AXES.min(rows.nrows()).min(rows.ncols());
    let mut axes = Array2::from_shape_simple_fn((count, rows.ncols()), || random.f32() - 0.5);
    for _ in 0..ITERATIONS {
        axes = orthonormal(&axes.dot(&rows.t()).dot(rows));
    }
    axes
}

/// Applies Gram and Schmidt's method, and drops each row that the earlier ones already span.
fn orthonormal(rows: &Array2<f32>) -> Array2<f32> {
    let mut kept = Array2::zeros((0, rows.ncols()));
    for row in rows.rows() {
        let mut rest = row.to_owned();
        // The second round removes the rounding error of the first.
        for _ in 0..2 {
            for axis in kept.rows() {
                let along = axis.dot(&rest);
                rest.scaled_add(-along, &axis);
            }
        }
        let length = rest.dot(&rest).sqrt();
        if length > NEGLIGIBLE * row.dot(&row).sqrt() && length.is_normal() {
            kept.push_row((rest / length).view()).expect("the rows have one width");
        }
    }
    kept
}
