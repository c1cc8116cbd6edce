//! Turns the hidden states that were read into logits.

use std::rc::Rc;

use candle_core::{DType, Result, Tensor};

use super::Model;
use crate::ops::{Matrix, Ops};
use crate::weights::Stored;

/// How many logits are computed at once, which bounds the head's own memory.
pub const LOGITS_AT_ONCE: usize = 512;

/// A matrix with a row for each label. Only the rows that a read names are multiplied.
pub struct Head {
    ops: Rc<dyn Ops>,
    matrix: Rc<Matrix>,
    round_to_bf16: bool,
    softcap: Option<f32>,
}

/// A head, before it is loaded.
#[derive(Clone, Debug)]
pub struct HeadSpec {
    /// `None` when it is the embedding.
    pub weight: Option<Stored>,
    /// Its makers hold it in bf16, whatever the file has.
    pub round_to_bf16: bool,
    pub softcap: Option<f32>,
}

/// One of the hidden states, and the labels to give logits for. With none, it asks for the state itself.
#[derive(Clone, Copy, Debug)]
pub struct Query<'a> {
    pub state: usize,
    pub labels: &'a [u32],
}

impl Head {
    pub fn load(spec: &HeadSpec, model: &Model) -> Result<Self> {
        let matrix = match &spec.weight {
            Some(weight) => Rc::new(model.ops.table(weight)?),
            None => model.embedding.clone(),
        };
        Ok(Self { ops: model.ops.clone(), matrix, round_to_bf16: spec.round_to_bf16, softcap: spec.softcap })
    }

    pub fn logits(&self, states: &Tensor, queries: &[Query]) -> Result<Vec<Vec<f32>>> {
        let states = states.to_dtype(DType::F32)?;
        let precision = if self.round_to_bf16 { DType::BF16 } else { DType::F32 };
        let mut pairs =
            queries.iter().flat_map(|query| query.labels.iter().map(|&label| (query.state as u32, label)));
        let mut products = Vec::new();
        loop {
            let (numbers, labels): (Vec<u32>, Vec<u32>) = pairs.by_ref().take(LOGITS_AT_ONCE).unzip();
            if labels.is_empty() {
                break;
            }
            let states = states.index_select(&Tensor::new(numbers, self.ops.device())?, 0)?;
            let weights = self.ops.rows(&self.matrix, &labels)?.to_dtype(precision)?.to_dtype(DType::F32)?;
            products.push((states * weights)?.sum(1)?);
        }
        let logits =
            if products.is_empty() { Vec::new() } else { Tensor::cat(&products, 0)?.to_vec1::<f32>()? };
        let mut capped =
            logits.into_iter().map(|logit| self.softcap.map_or(logit, |cap| (logit / cap).tanh() * cap));
        let answer = |query: &Query| match query.labels.len() {
            0 => states.get(query.state)?.to_vec1(),
            count => Ok(capped.by_ref().take(count).collect()),
        };
        queries.iter().map(answer).collect()
    }
}
