//! The sums that decide a head. They add up, so a fold is left out by subtracting its own.

use std::sync::Arc;

use faer::linalg::solvers::Solve;
use faer::{Mat, Side};

use super::Example;
use super::space::Space;

/// Examples are taken this many at a time, which bounds the memory.
const BLOCK_EXAMPLES: usize = 1024;

pub struct Statistics {
    /// By option.
    counts: Vec<usize>,
    /// A column for each option: the sum of its points.
    sums: Mat<f64>,
    /// The sum of each point's outer product with itself.
    products: Mat<f64>,
}

impl Statistics {
    pub fn of(space: &Space, examples: &[&Example], options: usize) -> Self {
        let dimensions = space.dimensions();
        let mut counts = vec![0; options];
        let mut sums = Mat::zeros(dimensions, options);
        let mut products = Mat::zeros(dimensions, dimensions);
        for block in examples.chunks(BLOCK_EXAMPLES) {
            let points = space.points(block);
            let labels =
                Mat::from_fn(block.len(), options, |row, option| f64::from(block[row].label == option));
            sums += points.transpose() * &labels;
            products += points.transpose() * &points;
            for example in block {
                counts[example.label] += 1;
            }
        }
        Self { counts, sums, products }
    }

    pub fn without(&self, part: &Self) -> Self {
        Self {
            counts: self.counts.iter().zip(&part.counts).map(|(whole, part)| whole - part).collect(),
            sums: &self.sums - &part.sums,
            products: &self.products - &part.products,
        }
    }

    pub fn options(&self) -> usize {
        self.counts.len()
    }

    pub fn examples(&self) -> usize {
        self.counts.iter().sum()
    }

    /// It is minus infinity for an option with no labels.
    pub fn log_priors(&self) -> Arc<[f64]> {
        self.counts.iter().map(|&count| (count as f64 / self.examples() as f64).ln()).collect()
    }

    /// Of the points about their own options' means.
    pub fn covariance(&self) -> Mat<f64> {
        (&self.products - &self.sums * self.means().transpose()) / self.examples() as f64
    }

    /// A bias and a column of weights for each option. They give its log-likelihood, up to a term that all share.
    pub fn discriminants(&self, covariance: &Mat<f64>, strength: f64) -> (Vec<f64>, Mat<f64>) {
        let mut shrunk = covariance.clone();
        for index in 0..shrunk.nrows() {
            shrunk[(index, index)] += strength;
        }
        let means = self.means();
        let factors = shrunk.llt(Side::Lower).expect("the strength makes a covariance positive definite");
        let weights = factors.solve(&means);
        let biases =
            (0..self.options()).map(|option| -0.5 * (means.col(option).transpose() * weights.col(option)));
        (biases.collect(), weights)
    }

    fn means(&self) -> Mat<f64> {
        Mat::from_fn(self.sums.nrows(), self.options(), |dimension, option| match self.counts[option] {
            0 => 0.0,
            count => self.sums[(dimension, option)] / count as f64,
        })
    }
}
