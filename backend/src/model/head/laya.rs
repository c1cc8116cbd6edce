//! Laya's head: more encoder layers over the whole prompt, then a score at each option's mask token.
//!
//! It follows `DecisionModel.forward` in laya's common.py.

use anyhow::Context;
use candle_core::{Result, Tensor};
use gavel_protocol::QuestionType;
use serde::Deserialize;

use super::blocks::{FeedForward, Groups, MultiHead, Scorer, Tensors, add_to_each, select};
use super::{FormHead, FormQuery, FormShape, FormSpec, by_field};
use crate::folder::Folder;
use crate::layout::LAYA_CONFIG;
use crate::model::config::Config;
use crate::model::layer::normalize;
use crate::ops::{Activation, Matrix, Norm, Ops};
use crate::weights::{SINGLE_FILE, Weights};

const HEAD_SIZE: usize = 64;
/// How many times wider a layer is inside its feed-forward.
const WIDENING: usize = 4;

struct Shape {
    width: usize,
    layers: usize,
}

struct Laya {
    types: Tensor,
    layers: Vec<Layer>,
    norm: Norm,
    scorer: Scorer,
}

struct Layer {
    attention_norm: Norm,
    attention: MultiHead,
    feed_forward_norm: Norm,
    feed_forward: FeedForward,
}

impl FormSpec {
    /// Takes the head's tensors out of the checkpoint's, which leaves the encoder's.
    pub fn laya(folder: &Folder, weights: &mut Weights, width: usize) -> anyhow::Result<Self> {
        #[derive(Deserialize)]
        struct Settings {
            head_layers: Option<usize>,
        }
        let settings = folder.json::<Config>(LAYA_CONFIG)?.parse::<Settings>();
        let layers = settings.context(LAYA_CONFIG)?.head_layers.unwrap_or(2);
        Ok(Self {
            weights: weights.split_off(|name| !name.starts_with("encoder.")),
            floats_per_state: (3 * WIDENING + 8) * width,
            most_states: None,
            file: SINGLE_FILE,
            shape: Box::new(Shape { width, layers }),
        })
    }
}

impl FormShape for Shape {
    fn load(&self, tensors: &Tensors) -> anyhow::Result<Box<dyn FormHead>> {
        let width = self.width;
        let layer = |layer: &Tensors| {
            Ok(Layer {
                attention_norm: layer.layer_norm("norm1", width)?,
                attention: layer.multi_head("self_attn", width, (width / HEAD_SIZE).max(1))?,
                feed_forward_norm: layer.layer_norm("norm2", width)?,
                feed_forward: layer.feed_forward(
                    ["linear1", "linear2"],
                    width,
                    WIDENING * width,
                    Activation::Relu,
                )?,
            })
        };
        Ok(Box::new(Laya {
            types: tensors.floats("type_emb.weight", &[QuestionType::ALL.len(), width])?,
            layers: tensors.list("head.layers", self.layers, layer)?,
            norm: tensors.layer_norm("scorer.0", width)?,
            scorer: tensors.scorer(["scorer.1", "scorer.3"], width, width)?,
        }))
    }
}

impl FormHead for Laya {
    fn logits(&self, ops: &dyn Ops, _: &Matrix, forms: &[FormQuery]) -> Result<Vec<Vec<f32>>> {
        let mut pieces = Vec::new();
        let mut masks = Vec::new();
        let mut first_row = 0;
        for form in forms {
            debug_assert_eq!(form.fields.len(), 1);
            let field = &form.fields[0];
            let kind = self.types.get(type_row(field.kind))?;
            for states in &form.states {
                pieces.push(add_to_each(ops, states, &kind)?);
            }
            masks.extend(field.options.iter().map(|option| first_row + option.start));
            first_row += form.state_count();
        }
        let groups = Groups::new(ops, forms.iter().map(FormQuery::state_count))?;
        let mut x = Tensor::cat(&pieces, 0)?;
        drop(pieces);

        let at_masks = |x: &Tensor| select(x, masks.iter().copied());
        let x = match self.layers.split_last() {
            None => at_masks(&x)?,
            Some((last, earlier)) => {
                for layer in earlier {
                    x = layer.finish(ops, &x, &layer.attend(ops, &x, &groups)?)?;
                }
                // Only the masks are scored, so the last layer finishes no other token.
                last.finish(ops, &at_masks(&x)?, &at_masks(&last.attend(ops, &x, &groups)?)?)?
            }
        };
        let logits = self.scorer.apply(ops, &normalize(ops, &x, &self.norm)?)?;
        by_field(&logits, forms.iter().flat_map(|form| form.fields))
    }
}

impl Layer {
    fn attend(&self, ops: &dyn Ops, x: &Tensor, groups: &Groups) -> Result<Tensor> {
        let x = normalize(ops, x, &self.attention_norm)?;
        self.attention.attend(ops, &x, &x, groups)
    }

    fn finish(&self, ops: &dyn Ops, x: &Tensor, attended: &Tensor) -> Result<Tensor> {
        self.feed_forward.add_to(ops, &self.attention.add_to(ops, x, attended)?, &self.feed_forward_norm)
    }
}

fn type_row(kind: QuestionType) -> usize {
    match kind {
        QuestionType::Choice => 0,
        QuestionType::Score => 1,
        QuestionType::Noul => 2,
    }
}
