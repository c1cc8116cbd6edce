//! From tokens to the residual stream that enters the first layer.

use std::rc::Rc;

use candle_core::{DType, Result, Tensor};

use super::blueprint::LearnedPositions;
use super::layer::normalize;
use super::loader::Loader;
use crate::ops::{Matrix, Norm, Ops, Pass};

/// The name of the table of learned positions. It is held in f32 at every precision.
pub const POSITIONS: &str = "embeddings.position_embeddings.weight";

pub struct Embedding {
    /// A tied head shares it.
    pub table: Rc<Matrix>,
    scale: f32,
    /// What is added at each position.
    positions: Option<Tensor>,
    norm: Option<Norm>,
}

impl Embedding {
    pub fn load(loader: &Loader) -> anyhow::Result<Self> {
        let blueprint = loader.blueprint;
        let norm = blueprint.normalizes_embedding.then(|| loader.norm("embedding_norm", blueprint.hidden));
        Ok(Self {
            table: Rc::new(loader.embedding()?),
            scale: blueprint.embedding_scale,
            positions: blueprint.learned_positions.map(|spec| positions(loader, spec)).transpose()?,
            norm: norm.transpose()?,
        })
    }

    /// f32 `[tokens, hidden]`.
    pub fn of(&self, ops: &dyn Ops, pass: &Pass) -> Result<Tensor> {
        let mut x = ops.rows(&self.table, pass.tokens())?;
        if self.scale != 1.0 {
            x = (x * f64::from(self.scale))?;
        }
        if let Some(table) = &self.positions {
            let rows = Tensor::from_iter(pass.positions().map(|position| position as u32), ops.device())?;
            x = ops.add(&x, &table.index_select(&rows, 0)?, 1.0)?;
        }
        match &self.norm {
            Some(norm) => normalize(ops, &x, norm)?.to_dtype(DType::F32),
            None => Ok(x),
        }
    }
}

/// A single text is all of the first token type, so that type's row is added to every position's.
fn positions(loader: &Loader, spec: LearnedPositions) -> anyhow::Result<Tensor> {
    let (context, hidden) = (loader.blueprint.context, loader.blueprint.hidden);
    let table = loader.floats(POSITIONS, &[spec.first + context, hidden])?;
    let types = loader.floats("embeddings.token_type_embeddings.weight", &[spec.token_types, hidden])?;
    Ok(table.narrow(0, spec.first, context)?.broadcast_add(&types.narrow(0, 0, 1)?)?)
}
