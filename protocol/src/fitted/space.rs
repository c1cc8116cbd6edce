//! The coordinates in which a head reads a text's features.
//!
//! Texts of one option differ most along a few axes, such as their length or their tone. Shrinking those axes
//! leaves what tells the options apart.

use serde::{Deserialize, Serialize};

use super::Floats;

/// So many sums run side by side, which lets the compiler use vector instructions without changing a bit.
const LANES: usize = 16;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Space {
    /// A feature is standardised as (feature - centre) × scale.
    pub centre: Floats,
    pub scales: Floats,
    /// Orthonormal rows.
    pub axes: Floats,
    /// By axis: the share of a point's extent along it that is taken away.
    pub shrinkage: Floats,
}

/// A text's place in a space.
pub struct Point {
    /// It has length 1, unless the point is the centre itself.
    pub direction: Vec<f32>,
    pub length: f32,
}

impl Space {
    pub fn standardise(&self, features: &[f32]) -> Vec<f32> {
        let each = features.iter().zip(&*self.centre).zip(&*self.scales);
        each.map(|((feature, centre), scale)| (feature - centre) * scale).collect()
    }

    pub fn point(&self, features: &[f32]) -> Point {
        let mut values = self.standardise(features);
        for (axis, share) in self.axes.chunks_exact(features.len()).zip(&*self.shrinkage) {
            let removed = share * dot(axis, &values);
            for (value, along) in values.iter_mut().zip(axis) {
                *value -= removed * along;
            }
        }
        let length = dot(&values, &values).sqrt();
        for value in &mut values {
            *value /= length.max(f32::MIN_POSITIVE);
        }
        Point { direction: values, length }
    }

    pub(super) fn fits(&self, width: usize) -> bool {
        self.centre.len() == width
            && self.scales.len() == width
            && self.axes.len() == self.shrinkage.len() * width
            && [&self.centre, &self.scales, &self.axes, &self.shrinkage].into_iter().all(Floats::are_finite)
    }
}

pub(super) fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a_blocks, a_rest), (b_blocks, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (a, b) in a_blocks.iter().zip(b_blocks) {
        for lane in 0..LANES {
            sums[lane] += a[lane] * b[lane];
        }
    }
    sums.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}
