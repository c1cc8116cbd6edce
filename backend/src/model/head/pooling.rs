//! An embedding model's head: the states of a text's tokens become one vector, which goes through any Dense layers.
//!
//! It follows `Pooling.forward` and `Dense.forward` in sentence-transformers.

use std::ops::Range;

use anyhow::Context;
use candle_core::{DType, Result, Tensor};

use super::blocks::{Tensors, project, select};
use crate::folder::Folder;
use crate::layout::embedding::{Dense, Modules, Pool};
use crate::model::linear::Linear;
use crate::model::loader::Skipping;
use crate::ops::{Loading, Ops};
use crate::progress::Progress;
use crate::weights::Weights;

/// The head, before it is loaded.
pub struct PoolingSpec {
    modes: Vec<Pool>,
    dense: Vec<(Dense, Weights)>,
}

pub struct Pooler {
    modes: Vec<Pool>,
    /// Each with whether `tanh` follows it.
    dense: Vec<(Linear, bool)>,
}

impl PoolingSpec {
    pub fn open(modules: &Modules, folder: &Folder, progress: &Progress) -> anyhow::Result<Self> {
        let open = |dense: &Dense| {
            anyhow::Ok((dense.clone(), Weights::open(folder, std::slice::from_ref(&dense.file), progress)?))
        };
        Ok(Self {
            modes: modules.pooling.clone(),
            dense: modules.dense.iter().map(open).collect::<anyhow::Result<_>>()?,
        })
    }

    pub fn weights(&self) -> impl Iterator<Item = &Weights> {
        self.dense.iter().map(|(_, weights)| weights)
    }

    /// Finds every fault that loading would find in the tensors' names, shapes and types.
    pub fn check(&self) -> anyhow::Result<()> {
        self.load(&Skipping).map(drop)
    }

    pub(super) fn load(&self, ops: &dyn Loading) -> anyhow::Result<Pooler> {
        let mut layers = Vec::new();
        for (dense, weights) in &self.dense {
            let tensors = Tensors::new(ops, weights);
            let linear = if dense.has_bias {
                tensors.linear("linear", dense.inputs, dense.outputs)
            } else {
                tensors.linear_without_bias("linear", dense.inputs, dense.outputs)
            };
            layers.push((linear.with_context(|| dense.file.clone())?, dense.has_tanh));
        }
        Ok(Pooler { modes: self.modes.clone(), dense: layers })
    }
}

impl Pooler {
    /// Gives a vector for each span of the rows of `states`.
    pub fn vectors(&self, ops: &dyn Ops, states: &Tensor, spans: &[Range<usize>]) -> Result<Vec<Vec<f32>>> {
        let pooled = self.modes.iter().map(|&mode| pool(ops, mode, states, spans));
        let mut vectors = Tensor::cat(&pooled.collect::<Result<Vec<_>>>()?, 1)?.contiguous()?;
        for (linear, has_tanh) in &self.dense {
            vectors = project(ops, linear, &vectors)?;
            if *has_tanh {
                vectors = vectors.tanh()?;
            }
        }
        vectors.to_vec2()
    }
}

/// f32 `[spans, width]`.
fn pool(ops: &dyn Ops, mode: Pool, states: &Tensor, spans: &[Range<usize>]) -> Result<Tensor> {
    let sum_over = |divisor: fn(f32) -> f32| {
        let divisors = Tensor::from_iter(spans.iter().map(|span| divisor(span.len() as f32)), ops.device())?;
        ops.sum_rows(states, spans)?.broadcast_div(&divisors.unsqueeze(1)?)
    };
    let pooled = match mode {
        Pool::Cls => select(states, spans.iter().map(|span| span.start)),
        Pool::LastToken => select(states, spans.iter().map(|span| span.end - 1)),
        Pool::Mean => sum_over(|count| count),
        Pool::MeanSqrtLength => sum_over(f32::sqrt),
        Pool::Max => {
            let largest = |span: &Range<usize>| states.narrow(0, span.start, span.len())?.max_keepdim(0);
            Tensor::cat(&spans.iter().map(largest).collect::<Result<Vec<_>>>()?, 0)
        }
    };
    pooled?.to_dtype(DType::F32)
}
