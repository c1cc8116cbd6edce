//! One layer: a mixer across tokens, then an MLP on each.

use std::ops::Range;

use candle_core::{Result, Tensor};

use super::attention::{Attending, Attention};
use super::blueprint::MixerSpec;
use super::delta_net::DeltaNet;
use super::forward::Context;
use super::loader::Loader;
use crate::ops::{Activation, Matrix, Norm, Ops};

pub struct Layer {
    /// An encoder's first layer has none, since the embedding has one.
    input_norm: Option<Norm>,
    mixer: Mixer,
    mixer_output: Matrix,
    mixer_output_norm: Option<Norm>,
    mlp_norm: Norm,
    gate_and_up: Matrix,
    activation: Activation,
    down: Matrix,
    mlp_output_norm: Option<Norm>,
    /// Only a layer that has the norm above has one.
    scalar: f32,
}

enum Mixer {
    Attention(Attention),
    DeltaNet(DeltaNet),
}

/// A layer's mixer, once it has seen all the tokens of a pass.
pub enum Mixing {
    Attending(Attending),
    Mixed(Tensor),
}

impl Layer {
    pub fn load(model: &Loader, index: usize) -> anyhow::Result<Self> {
        let blueprint = model.blueprint;
        let loader = model.inside(&format!("layers.{index}"));
        let spec = blueprint.layers[index];
        let (mixer, mixer_output) = match spec.mixer {
            MixerSpec::Attention(spec) => {
                let loader = loader.inside("self_attn");
                let output = loader.projection_back("o_proj", spec.shape.heads * spec.shape.head_size)?;
                (Mixer::Attention(Attention::load(&loader, index, spec)?), output)
            }
            MixerSpec::DeltaNet { shape, kernel } => {
                let loader = loader.inside("linear_attn");
                let output = loader.projection_back("out_proj", shape.value_heads * shape.value_size)?;
                (Mixer::DeltaNet(DeltaNet::load(&loader, index, shape, kernel)?), output)
            }
        };
        let norm = |module| loader.norm(module, blueprint.hidden);
        let sandwich_norm = |module| blueprint.sandwich.then(|| norm(module)).transpose();
        let mlp = loader.inside("mlp");
        let gate = mlp.projection("gate_proj", spec.intermediate)?;
        let up = mlp.projection("up_proj", spec.intermediate)?;
        Ok(Self {
            input_norm: (index > 0 || !blueprint.is_encoder).then(|| norm("input_layernorm")).transpose()?,
            mixer,
            mixer_output,
            mixer_output_norm: sandwich_norm("post_attention_layernorm")?,
            mlp_norm: norm(if blueprint.sandwich {
                "pre_feedforward_layernorm"
            } else {
                "post_attention_layernorm"
            })?,
            gate_and_up: loader.ops.gated_matrix(&gate, &up)?,
            activation: blueprint.activation,
            down: mlp.projection_back("down_proj", spec.intermediate)?,
            mlp_output_norm: sandwich_norm("post_feedforward_layernorm")?,
            scalar: if blueprint.sandwich { loader.vector("layer_scalar", 1)?.to_vec1()?[0] } else { 1.0 },
        })
    }

    /// The step that needs all the tokens of the pass at once.
    pub fn begin(&self, context: &mut Context, x: &Tensor) -> Result<Mixing> {
        let x = match &self.input_norm {
            Some(norm) => normalize(context.ops, x, norm)?,
            None => context.ops.as_activations(x)?,
        };
        match &self.mixer {
            Mixer::Attention(attention) => attention.begin(context, &x).map(Mixing::Attending),
            Mixer::DeltaNet(delta_net) => delta_net.forward(context, &x).map(Mixing::Mixed),
        }
    }

    /// The rest of the layer, which may be given any selection of tokens. It may overwrite `x`.
    pub fn finish(&self, ops: &dyn Ops, x: Tensor, mixed: &Tensor) -> Result<Tensor> {
        let join = |x: Tensor, inner: &Tensor, matrix, norm: &Option<Norm>, scalar| match norm {
            Some(norm) => ops.add(&x, &normalize(ops, &ops.wide_linear(inner, matrix)?, norm)?, scalar),
            None => ops.add_linear(x, inner, matrix),
        };
        let x = join(x, mixed, &self.mixer_output, &self.mixer_output_norm, 1.0)?;
        let inner =
            ops.gated_linear(&normalize(ops, &x, &self.mlp_norm)?, &self.gate_and_up, self.activation)?;
        join(x, &inner, &self.down, &self.mlp_output_norm, self.scalar)
    }
}

impl Mixing {
    /// The mixer's output for the tokens in `span`.
    pub fn output(&self, context: &Context, span: Range<usize>) -> Result<Tensor> {
        match self {
            Self::Attending(attending) => attending.output(context, span),
            Self::Mixed(mixed) => mixed.narrow(0, span.start, span.len()),
        }
    }

    /// Call when no more output is wanted.
    pub fn end(self, context: &mut Context) -> Result<()> {
        match self {
            Self::Attending(attending) => attending.end(context),
            Self::Mixed(_) => Ok(()),
        }
    }
}

pub fn normalize(ops: &dyn Ops, x: &Tensor, norm: &Norm) -> Result<Tensor> {
    ops.heads(x, norm.weight.elem_count(), Some(norm), None)
}

/// Consecutive ranges of columns, without a copy.
pub fn split<const N: usize>(x: &Tensor, widths: [usize; N]) -> Result<[Tensor; N]> {
    let mut views = std::array::from_fn(|_| x.clone());
    let mut start = 0;
    for (view, width) in views.iter_mut().zip(widths) {
        *view = x.narrow(1, start, width)?;
        start += width;
    }
    Ok(views)
}
