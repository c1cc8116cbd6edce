//! Grouped-query attention, up to but not including its output projection.

use std::ops::Range;

use candle_core::{Result, Tensor, bail};

use super::blueprint::{AttentionSpec, KeySource};
use super::forward::Context;
use super::layer::split;
use super::linear::Linear;
use super::loader::{BIASED, Loader};
use super::past;
use crate::ops::{Activation, AttentionShape, History, KeysAndValues, Norm};

pub struct Attention {
    layer: usize,
    spec: AttentionSpec,
    /// Queries, gate, keys and values, as far as this layer has them.
    projection: Linear,
    widths: [usize; 4],
    q_norm: Option<Norm>,
    k_norm: Option<Norm>,
    v_norm: Option<Norm>,
    lends_keys: bool,
}

/// One layer's attention over one pass, whose output can be taken a span at a time.
pub struct Attending {
    shape: AttentionShape,
    queries: Tensor,
    gate: Option<Tensor>,
    history: History,
    /// The layer under which to keep the history for later passes, unless that is done elsewhere.
    keep_as: Option<usize>,
}

/// A history that later layers attend to as well.
pub struct Lent {
    pub layer: usize,
    pub window: Option<usize>,
    pub history: History,
}

impl Attention {
    pub fn load(loader: &Loader, layer: usize, spec: AttentionSpec) -> anyhow::Result<Self> {
        let size = spec.shape.head_size;
        let query_width = spec.shape.heads * size;
        let kv_width = spec.shape.kv_heads * size;
        let has_keys = !matches!(spec.key_source, KeySource::Layer(_));
        let widths = [
            query_width,
            if spec.gated { query_width } else { 0 },
            if has_keys { kv_width } else { 0 },
            if spec.key_source == KeySource::Own { kv_width } else { 0 },
        ];

        let q_proj = loader.projection("q_proj", widths[0] + widths[1])?;
        let mut stack = vec![q_proj.clone()];
        if spec.gated {
            // The checkpoint alternates each head's query and gate, as `Qwen3_5Attention.forward` splits them.
            let alternate =
                |first| (first..2 * query_width).step_by(2 * size).map(|row| q_proj.rows(row..row + size));
            stack = alternate(0).chain(alternate(size)).collect();
        }
        for (module, width) in [("k_proj", widths[2]), ("v_proj", widths[3])] {
            if width > 0 {
                stack.push(loader.projection(module, width)?);
            }
        }
        let mut bias = None;
        if spec.has_biases {
            let modules = BIASED.into_iter().zip([query_width, kv_width, kv_width]);
            let biases = modules.map(|(module, width)| loader.vector(&format!("{module}.bias"), width));
            bias = Some(Tensor::cat(&biases.collect::<anyhow::Result<Vec<_>>>()?, 0)?);
        }
        let norm = |module, present: bool| present.then(|| loader.norm(module, size)).transpose();
        Ok(Self {
            layer,
            spec,
            projection: Linear { matrix: loader.ops.matrix(&stack)?, bias },
            widths,
            q_norm: norm("q_norm", spec.normalizes_queries_and_keys)?,
            k_norm: norm("k_norm", spec.normalizes_queries_and_keys && has_keys)?,
            v_norm: spec.normalizes_values.then(|| loader.bare_norm(size)).transpose()?,
            lends_keys: loader.blueprint.lends_keys(layer),
        })
    }

    pub fn begin(&self, context: &mut Context, x: &Tensor) -> Result<Attending> {
        let AttentionSpec { shape, key_source, .. } = self.spec;
        let ops = context.ops;
        let angles = self.spec.rotary.map(|rotary| &context.angles[rotary]);
        let [queries, gate, keys, values] = split(&self.projection.apply(ops, x)?, self.widths)?;
        let heads = |x: &Tensor, norm: &Option<Norm>, angles| match (norm, angles) {
            (None, None) => ops.as_activations(x),
            _ => ops.heads(x, shape.head_size, norm.as_ref(), angles),
        };
        let queries = heads(&queries, &self.q_norm, angles)?;
        let history = match key_source {
            KeySource::Layer(lender) => match context.lent.iter().find(|lent| lent.layer == lender) {
                Some(lent) => lent.history.clone(),
                None => bail!("layer {lender} did not lend its keys and values"),
            },
            KeySource::Own | KeySource::KeysAsValues => {
                let values = if key_source == KeySource::Own { &values } else { &keys };
                let values = heads(values, &self.v_norm, None)?;
                let keys = heads(&keys, &self.k_norm, angles)?;
                past::history(context.pass, context.pasts, self.layer, KeysAndValues { keys, values })?
            }
        };
        // Keeping a lent history now would overwrite a past that the borrowers have yet to read.
        if self.lends_keys {
            context.lent.push(Lent { layer: self.layer, window: shape.window, history: history.clone() });
        }
        let keeps = !self.lends_keys && !matches!(key_source, KeySource::Layer(_));
        let gate = self.spec.gated.then_some(gate);
        Ok(Attending { shape, queries, gate, history, keep_as: keeps.then_some(self.layer) })
    }
}

impl Attending {
    pub fn output(&self, context: &Context, span: Range<usize>) -> Result<Tensor> {
        let attended = context.mixers.attention(&self.shape, &self.queries, &self.history, span.clone())?;
        match &self.gate {
            Some(gate) => {
                context.ops.gate(&gate.narrow(0, span.start, span.len())?, &attended, Activation::Sigmoid)
            }
            None => Ok(attended),
        }
    }

    pub fn end(self, context: &mut Context) -> Result<()> {
        match self.keep_as {
            Some(layer) => {
                past::keep_history(context.pass, context.pasts, layer, self.shape.window, &self.history)
            }
            None => Ok(()),
        }
    }
}
