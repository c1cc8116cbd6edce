//! One head: the numbers that turn a text's features into an answer to one question.

use serde::{Deserialize, Serialize};

use super::{Familiarity, Floats, Space, StateForms, Unreadable, flattened_softmax, parse_question};
use crate::{Content, Question, excerpt};

/// A head from a file of version 1 has none of the optional fields.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Head {
    /// What the question was called when it was fitted.
    pub id: String,
    /// As a request has it.
    pub question: Content,
    /// The forms of the states that it learned from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub states: Option<StateForms>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub training: Option<Training>,
    /// One for each option, in the question's order.
    pub biases: Floats,
    /// A row for each option. It multiplies a text's direction in the space, or without one, the features.
    pub weights: Floats,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub space: Option<Space>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub familiarity: Option<Familiarity>,
}

/// What a head learned from, and how it did on the labels that were held out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Training {
    /// By option.
    pub labels: Vec<usize>,
    pub unlabelled: usize,
    pub held_out: usize,
    pub accuracy: f64,
    pub calibration_error: f64,
}

/// What a head makes of one text.
pub struct Reading {
    pub logits: Vec<f32>,
    pub familiarity: Option<f64>,
}

impl Head {
    /// Gives its question, if its numbers are finite and fit that question and features of this `width`.
    pub fn check(&self, width: usize) -> Result<Question, Unreadable> {
        let question = parse_question(&self.id, &self.question);
        let question = question.map_err(|error| Unreadable::Damaged(error.message))?;
        let options = question.criteria.option_count();
        let is_sound = self.biases.len() == options
            && self.weights.len() == options * width
            && self.biases.are_finite()
            && self.weights.are_finite()
            && self.training.as_ref().is_none_or(|training| training.labels.len() == options)
            && self.space.as_ref().is_none_or(|space| space.fits(width))
            && self.familiarity.as_ref().is_none_or(|known| self.space.is_some() && known.fits(width));
        if !is_sound {
            return Err(Unreadable::Damaged(format!(
                "the numbers for `{}` do not fit it",
                excerpt(&self.id)
            )));
        }
        Ok(question)
    }

    pub fn read(&self, features: &[f32]) -> Reading {
        let point = self.space.as_ref().map(|space| space.point(features));
        let logits = self.logits(point.as_ref().map_or(features, |point| &point.direction));
        let Some((known, point)) = self.familiarity.as_ref().zip(point) else {
            return Reading { logits: logits.iter().map(|&logit| logit as f32).collect(), familiarity: None };
        };
        let strangeness = known.strangeness(&point);
        Reading {
            logits: flattened_softmax(&logits, strangeness).iter().map(|p| p.ln() as f32).collect(),
            familiarity: Some(known.share_stranger_than(strangeness)),
        }
    }

    pub(super) fn is_of_version_1(&self) -> bool {
        self.states.is_none() && self.training.is_none() && self.space.is_none() && self.familiarity.is_none()
    }

    fn logits(&self, inputs: &[f32]) -> Vec<f64> {
        debug_assert_eq!(self.weights.len(), self.biases.len() * inputs.len());
        let logit = |(weights, &bias): (&[f32], &f32)| {
            let products = weights.iter().zip(inputs).map(|(&a, &b)| f64::from(a) * f64::from(b));
            f64::from(bias) + products.sum::<f64>()
        };
        self.weights.chunks_exact(inputs.len()).zip(self.biases.iter()).map(logit).collect()
    }
}
