//! Grouped-query attention, up to but not including its output projection.

use candle_core::{Result, Tensor, bail};

use super::blueprint::{AttentionPlan, MixerPlan, Source};
use super::layer::split;
use super::loader::Loader;
use super::{Context, cache};
use crate::ops::{Activation, KeysAndValues, Matrix, Norm};

pub struct Attention {
    layer: usize,
    plan: AttentionPlan,
    /// Queries, gate, keys and values, as far as this layer has them.
    projection: Matrix,
    widths: [usize; 4],
    q_norm: Option<Norm>,
    k_norm: Option<Norm>,
    v_norm: Option<Norm>,
    /// Later layers use its keys and values.
    shared: bool,
}

impl Attention {
    pub fn load(loader: &Loader, layer: usize, plan: AttentionPlan) -> anyhow::Result<Self> {
        let size = plan.shape.head_size;
        let (query_width, kv_width) = (plan.shape.heads * size, plan.shape.kv_heads * size);
        let has_keys = !matches!(plan.source, Source::Layer(_));
        let widths = [
            query_width,
            if plan.gated { query_width } else { 0 },
            if has_keys { kv_width } else { 0 },
            if plan.source == Source::Own { kv_width } else { 0 },
        ];

        let q_proj = loader.projection("q_proj", widths[0] + widths[1])?;
        let mut parts = vec![q_proj.clone()];
        if plan.gated {
            // The checkpoint alternates each head's query and gate.
            let alternate =
                |first| (first..2 * query_width).step_by(2 * size).map(|row| q_proj.rows(row..row + size));
            parts = alternate(0).chain(alternate(size)).collect();
        }
        for (module, width) in [("k_proj", widths[2]), ("v_proj", widths[3])] {
            if width > 0 {
                parts.push(loader.projection(module, width)?);
            }
        }
        let norm = |module, present: bool| present.then(|| loader.norm(module, size)).transpose();
        let sources = loader.blueprint.layers.iter().filter_map(|other| match other.mixer {
            MixerPlan::Attention(other) => Some(other.source),
            MixerPlan::DeltaNet { .. } => None,
        });
        Ok(Self {
            layer,
            plan,
            projection: loader.ops.matrix(&parts)?,
            widths,
            q_norm: norm("q_norm", plan.normalizes_queries_and_keys)?,
            k_norm: norm("k_norm", plan.normalizes_queries_and_keys && has_keys)?,
            v_norm: plan
                .normalizes_values
                .then(|| loader.uniform_norm(size, 1.0, loader.blueprint.epsilon))
                .transpose()?,
            shared: { sources }.any(|source| source == Source::Layer(layer)),
        })
    }

    pub fn forward(&self, context: &mut Context, x: &Tensor) -> Result<Tensor> {
        let (ops, shape, source) = (context.ops, &self.plan.shape, self.plan.source);
        let angles = Some(&context.angles[self.plan.rotary]);
        let [queries, gate, keys, values] = split(&ops.linear(x, &self.projection)?, self.widths)?;
        let queries = ops.heads(&queries, shape.head_size, self.q_norm.as_ref(), angles)?;
        let (provider, present) = match source {
            Source::Layer(provider) => match context.shared.iter().find(|(layer, _)| *layer == provider) {
                Some(shared) => shared.clone(),
                None => bail!("layer {provider} did not share its keys and values"),
            },
            Source::Own | Source::KeysAsValues => {
                let mut values = if source == Source::Own { values } else { keys.clone() };
                if let Some(norm) = &self.v_norm {
                    values = ops.heads(&values, shape.head_size, Some(norm), None)?;
                }
                let keys = ops.heads(&keys, shape.head_size, self.k_norm.as_ref(), angles)?;
                (self.layer, KeysAndValues { keys, values })
            }
        };

        let past: Vec<_> = context.caches.iter().map(|cache| cache.past(provider)).collect();
        let attended = ops.attention(context.pass, shape, &queries, &present, &past)?;
        if self.shared {
            // Remembering now would overwrite a past that the sharing layers have yet to read.
            context.shared.push((self.layer, present));
        } else if provider == self.layer {
            cache::remember(context.pass, context.caches, self.layer, &present)?;
        }
        if self.plan.gated { ops.gate(&gate, &attended, Activation::Sigmoid) } else { Ok(attended) }
    }
}
