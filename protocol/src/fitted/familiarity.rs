//! How like the labelled texts a text is, and how far a head's answer about it can be trusted.
//!
//! A softmax only compares options, so it can be sure of a text that belongs to none. The text's *strangeness*
//! corrects that. It is in standard deviations of the held-out labelled texts, whose mean is 0.

use serde::{Deserialize, Serialize};

use super::Floats;
use super::space::{Point, dot};

/// An answer with a familiarity under this counts as unfamiliar.
pub const UNFAMILIAR_BELOW: f64 = 0.05;

/// Trust is a half at this strangeness, and falls as a logistic curve with this slope. On CLINC150 and BANKING77
/// these keep about 6% of off-topic texts above a confidence of 0.8, and the calibration error near 0.03.
const HALF_TRUST_AT: f64 = 2.1;
const TRUST_SLOPE: f64 = 2.7;
/// Some trust always remains, so that the options keep their order.
const LEAST_TRUST: f64 = 0.01;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Familiarity {
    pub landmarks: Landmarks,
    pub formula: Formula,
    /// The strangeness of the held-out labelled texts, at evenly spaced ranks.
    pub held_out: Floats,
}

/// What a point is compared with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Landmarks {
    /// A row for each option that had examples: the mean of their points.
    pub means: Floats,
    /// The direction in which junk and texts in other languages lie.
    pub outsiders: Floats,
}

/// Three signs that a text is strange. No one of them works for every model and set of options.
#[derive(Clone, Copy, Debug)]
pub struct Signs {
    /// To the nearest mean.
    pub distance: f64,
    /// With the mean that is nearest in angle.
    pub cosine: f64,
    /// How far the point leans towards the outsiders.
    pub lean: f64,
}

/// Strangeness is the larger of two weighted sums: that of the distance and the cosine, and that of the lean.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Formula {
    pub distance_weight: f64,
    pub cosine_weight: f64,
    pub offset: f64,
    pub lean_weight: f64,
    pub lean_offset: f64,
}

impl Familiarity {
    pub fn strangeness(&self, point: &Point) -> f64 {
        self.formula.strangeness(self.landmarks.signs(point))
    }

    /// Gives the share of the held-out labelled texts that are stranger than this.
    pub fn share_stranger_than(&self, strangeness: f64) -> f64 {
        let stranger = self.held_out.iter().filter(|&&other| f64::from(other) > strangeness);
        stranger.count() as f64 / self.held_out.len() as f64
    }

    /// Gives the share of texts that count as unfamiliar while traffic is like the labels.
    pub fn expected_unfamiliar_share(&self) -> f64 {
        // Such a text is as likely to fall in one gap between the held-out texts as in any other.
        let count = self.held_out.len() as f64;
        (UNFAMILIAR_BELOW * count).ceil() / (count + 1.0)
    }

    pub(super) fn fits(&self, width: usize) -> bool {
        let Landmarks { means, outsiders } = &self.landmarks;
        outsiders.len() == width
            && means.len().is_multiple_of(width)
            && [means, outsiders, &self.held_out].iter().all(|all| !all.is_empty() && all.are_finite())
    }
}

impl Landmarks {
    pub fn signs(&self, Point { direction, length }: &Point) -> Signs {
        let mut least_square = f32::MAX;
        let mut cosine = -1.0_f32;
        for mean in self.means.chunks_exact(direction.len()) {
            let (along, square) = (dot(mean, direction), dot(mean, mean));
            least_square = least_square.min(length * length - 2.0 * length * along + square);
            cosine = cosine.max(along / square.sqrt().max(f32::MIN_POSITIVE));
        }
        Signs {
            distance: least_square.max(0.0).sqrt().into(),
            cosine: cosine.into(),
            lean: dot(&self.outsiders, direction).into(),
        }
    }
}

impl Formula {
    pub fn strangeness(&self, Signs { distance, cosine, lean }: Signs) -> f64 {
        let far_from_options = self.distance_weight * distance + self.cosine_weight * cosine + self.offset;
        far_from_options.max(self.lean_weight * lean + self.lean_offset)
    }
}

/// Gives the softmax of the logits, mixed with equal shares as far as a text of this strangeness is not trusted.
pub fn flattened_softmax(logits: &[f64], strangeness: f64) -> Vec<f64> {
    let falling = 1.0 / (1.0 + (TRUST_SLOPE * (strangeness - HALF_TRUST_AT)).exp());
    let trust = LEAST_TRUST + (1.0 - LEAST_TRUST) * falling;
    let top = logits.iter().copied().fold(f64::MIN, f64::max);
    let weights = Vec::from_iter(logits.iter().map(|logit| (logit - top).exp()));
    let total: f64 = weights.iter().sum();
    weights.iter().map(|weight| trust * weight / total + (1.0 - trust) / logits.len() as f64).collect()
}
