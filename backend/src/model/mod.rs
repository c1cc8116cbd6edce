//! The decoder that every supported architecture is an instance of.
//!
//! An architecture's file turns its `config.json` into a [`Blueprint`]. Loading and the forward pass
//! are written once, over [`Ops`].

mod attention;
mod blueprint;
mod cache;
mod config;
mod delta_net;
mod gemma4;
mod layer;
mod llama;
mod loader;
mod qwen3_5;
mod rotary;

use anyhow::ensure;
use candle_core::{DType, Result, Tensor};

pub use blueprint::{Blueprint, Footprint};
pub use cache::Cache;

use crate::checkpoint::{Stored, Weights};
use crate::ops::{Angles, KeysAndValues, Matrix, Norm, Ops, Pass};
use layer::Layer;
use loader::Loader;
use rotary::Rotary;

pub struct Model {
    embed_tokens: Matrix,
    embedding_scale: f32,
    layers: Vec<Layer>,
    rotaries: Vec<Rotary>,
    norm: Norm,
    /// `None` when it is the embedding.
    head: Option<Matrix>,
    softcap: Option<f32>,
    vocabulary: usize,
    head_rows: usize,
    round_readout: bool,
}

/// A head that replaces the language model's.
pub struct ReadoutHead {
    pub weight: Stored,
    /// Its makers hold it in bf16, whatever the file has.
    pub round_to_bf16: bool,
}

/// A row of a pass, and the head's rows to multiply it by.
#[derive(Clone, Copy, Debug)]
pub struct Probe<'a> {
    pub row: usize,
    pub labels: &'a [u32],
}

/// What the layers of one pass share.
struct Context<'a, 'c> {
    ops: &'a dyn Ops,
    pass: &'a Pass,
    /// By job.
    caches: &'a mut [&'c mut Cache],
    /// By rotary setting.
    angles: Vec<Angles>,
    /// Keys and values that later layers reuse, with their layer.
    shared: Vec<(usize, KeysAndValues)>,
}

impl Model {
    pub fn load(
        ops: &dyn Ops,
        blueprint: &Blueprint,
        weights: &Weights,
        readout: Option<ReadoutHead>,
    ) -> anyhow::Result<Self> {
        let loader = Loader::new(ops, blueprint, weights)?;
        let table_shape = [blueprint.vocabulary, blueprint.hidden];
        let round_readout = readout.as_ref().is_some_and(|readout| readout.round_to_bf16);
        let head = match (readout, weights.names().find(|name| name.ends_with("lm_head.weight"))) {
            (Some(readout), _) => Some(readout.weight),
            (None, Some(name)) => Some(weights.get(name, &table_shape)?),
            (None, None) => None,
        };
        ensure!(head.is_some() || blueprint.tied, "the weights have no `lm_head.weight`, and it is not tied");
        let layers = (0..blueprint.layers.len()).map(|index| Layer::load(&loader, index));
        Ok(Self {
            layers: layers.collect::<anyhow::Result<_>>()?,
            embed_tokens: ops.matrix(&[loader.stored("embed_tokens.weight", &table_shape)?])?,
            embedding_scale: blueprint.embedding_scale,
            rotaries: blueprint
                .rotaries
                .iter()
                .map(|rates| Rotary::new(rates, ops.device()))
                .collect::<Result<_>>()?,
            norm: loader.norm("norm", blueprint.hidden)?,
            head_rows: head.as_ref().map_or(blueprint.vocabulary, Stored::height),
            head: head.map(|head| ops.matrix(&[head])).transpose()?,
            softcap: blueprint.softcap,
            vocabulary: blueprint.vocabulary,
            round_readout,
        })
    }

    /// Whether the embedding has all these tokens, and the head all these labels.
    pub fn covers<'a>(&self, tokens: &[u32], mut labels: impl Iterator<Item = &'a u32>) -> bool {
        tokens.iter().all(|&token| (token as usize) < self.vocabulary)
            && labels.all(|&label| (label as usize) < self.head_rows)
    }

    /// Runs one pass, updates its jobs' caches, and gives each probe's logits.
    pub fn forward(
        &self,
        ops: &dyn Ops,
        pass: &Pass,
        caches: &mut [&mut Cache],
        probes: &[Probe],
    ) -> Result<Vec<Vec<f32>>> {
        let positions = Tensor::from_iter(pass.positions().map(|position| position as f32), ops.device())?;
        let angles = self.rotaries.iter().map(|rotary| rotary.angles(&positions)).collect::<Result<_>>()?;
        let mut context = Context { ops, pass, caches, angles, shared: Vec::new() };

        let mut x = ops.rows(&self.embed_tokens, &pass.tokens)?;
        if self.embedding_scale != 1.0 {
            x = (x * f64::from(self.embedding_scale))?;
        }
        let (last, earlier) = self.layers.split_last().expect("a blueprint has layers");
        for layer in earlier {
            let mixed = layer.mix(&mut context, &x)?;
            x = layer.finish(ops, &x, &mixed)?;
        }
        let mixed = last.mix(&mut context, &x)?;
        for (layer, present) in std::mem::take(&mut context.shared) {
            cache::remember(pass, context.caches, layer, &present)?;
        }
        if probes.is_empty() {
            // With nothing to fetch, a device would go on computing behind a report that the pass is over.
            return ops.device().synchronize().map(|()| Vec::new());
        }

        // Nothing reads the last layer's other rows.
        let rows = Tensor::from_iter(probes.iter().map(|probe| probe.row as u32), ops.device())?;
        let x = last.finish(ops, &x.index_select(&rows, 0)?, &mixed.index_select(&rows, 0)?)?;
        self.logits(ops, &layer::normalize(ops, &x, &self.norm)?, probes)
    }

    /// Multiplies each probe's row of `hidden` by its own labels only.
    fn logits(&self, ops: &dyn Ops, hidden: &Tensor, probes: &[Probe]) -> Result<Vec<Vec<f32>>> {
        const PAIRS_AT_ONCE: usize = 512;
        let head = self.head.as_ref().unwrap_or(&self.embed_tokens);
        let precision = if self.round_readout { DType::BF16 } else { DType::F32 };
        let pairs = probes
            .iter()
            .zip(0u32..)
            .flat_map(|(probe, row)| probe.labels.iter().map(move |&label| (row, label)));
        let (rows, labels): (Vec<_>, Vec<_>) = pairs.unzip();
        let hidden = hidden.to_dtype(DType::F32)?;
        let mut products = Vec::new();
        for (rows, labels) in rows.chunks(PAIRS_AT_ONCE).zip(labels.chunks(PAIRS_AT_ONCE)) {
            let hidden = hidden.index_select(&Tensor::new(rows, ops.device())?, 0)?;
            let weights = ops.rows(head, labels)?.to_dtype(precision)?.to_dtype(DType::F32)?;
            products.push((hidden * weights)?.sum(1)?);
        }
        let logits = Tensor::cat(&products, 0)?.to_vec1::<f32>()?;
        let mut capped =
            logits.into_iter().map(|logit| self.softcap.map_or(logit, |cap| (logit / cap).tanh() * cap));
        Ok(probes.iter().map(|probe| capped.by_ref().take(probe.labels.len()).collect()).collect())
    }
}
