//! One layer: a mixer across tokens, then an MLP on each.

use std::ops::Range;

use candle_core::{Result, Tensor};

use super::attention::{Attending, Attention};
use super::blueprint::{MixerSpec, NormPlace};
use super::delta_net::DeltaNet;
use super::forward::Context;
use super::linear::Linear;
use super::loader::Loader;
use crate::ops::{Activation, Matrix, Norm, Ops};

pub struct Layer {
    input_norm: Option<Norm>,
    mixer: Mixer,
    mixer_output: Linear,
    mlp_norm: Norm,
    up: Up,
    activation: Activation,
    down: Linear,
    other_norms: OtherNorms,
}

/// The first half of an MLP.
enum Up {
    Gated(Matrix),
    Plain(Linear),
}

/// The norms that a layer has beyond those before its mixer and its MLP, by [`NormPlace`].
enum OtherNorms {
    None,
    Sandwich {
        after_mixer: Norm,
        after_mlp: Norm,
        scalar: f32,
    },
    /// The MLP's norm is then part of the residual stream, as is this one.
    After(Norm),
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
        let hidden = blueprint.hidden;
        let loader = model.inside(&format!("{}.{index}", blueprint.layers_name));
        let spec = blueprint.layers[index];
        let (mixer, mixer_output) = match spec.mixer {
            MixerSpec::Attention(spec) => {
                let loader = loader.inside("self_attn");
                let output = loader.linear("o_proj", spec.shape.heads * spec.shape.head_size, hidden)?;
                (Mixer::Attention(Attention::load(&loader, index, spec)?), output)
            }
            MixerSpec::DeltaNet { shape, kernel } => {
                let loader = loader.inside("linear_attn");
                let output = loader.linear("out_proj", shape.value_heads * shape.value_size, hidden)?;
                (Mixer::DeltaNet(DeltaNet::load(&loader, index, shape, kernel)?), output)
            }
        };
        let mlp = loader.inside("mlp");
        let up = if blueprint.is_gated {
            let gate = mlp.projection("gate_proj", spec.intermediate)?;
            Up::Gated(loader.ops.gated_matrix(&gate, &mlp.projection("up_proj", spec.intermediate)?)?)
        } else {
            Up::Plain(mlp.linear("up_proj", hidden, spec.intermediate)?)
        };
        let mut down = mlp.linear("down_proj", spec.intermediate, hidden)?;
        if blueprint.is_gated {
            down.matrix = loader.ops.after_gate(down.matrix);
        }

        let norm = |module| loader.norm(module, hidden);
        let (mlp_norm, other_norms) = match blueprint.norm_place {
            NormPlace::Before => ("post_attention_layernorm", OtherNorms::None),
            NormPlace::After => {
                ("post_attention_layernorm", OtherNorms::After(norm("post_feedforward_layernorm")?))
            }
            NormPlace::Sandwich => {
                let after_mixer = norm("post_attention_layernorm")?;
                let after_mlp = norm("post_feedforward_layernorm")?;
                let scalar = loader.vector("layer_scalar", 1)?.to_vec1()?[0];
                ("pre_feedforward_layernorm", OtherNorms::Sandwich { after_mixer, after_mlp, scalar })
            }
        };
        let input_is_normalized =
            blueprint.norm_place == NormPlace::After || (index == 0 && blueprint.normalizes_embedding);
        Ok(Self {
            input_norm: (!input_is_normalized).then(|| norm("input_layernorm")).transpose()?,
            mixer,
            mixer_output,
            mlp_norm: norm(mlp_norm)?,
            up,
            activation: blueprint.activation,
            down,
            other_norms,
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
        match &self.other_norms {
            OtherNorms::None => {
                let x = self.mixer_output.add_to(ops, x, mixed)?;
                let inner = self.widen(ops, &normalize(ops, &x, &self.mlp_norm)?)?;
                self.down.add_to(ops, x, &inner)
            }
            OtherNorms::Sandwich { after_mixer, after_mlp, scalar } => {
                let x =
                    ops.add(&x, &normalize(ops, &self.mixer_output.wide(ops, mixed)?, after_mixer)?, 1.0)?;
                let inner = self.widen(ops, &normalize(ops, &x, &self.mlp_norm)?)?;
                ops.add(&x, &normalize(ops, &self.down.wide(ops, &inner)?, after_mlp)?, *scalar)
            }
            OtherNorms::After(last_norm) => {
                let x = normalize(ops, &self.mixer_output.add_to(ops, x, mixed)?, &self.mlp_norm)?;
                let inner = self.widen(ops, &x)?;
                normalize(ops, &self.down.add_to(ops, x, &inner)?, last_norm)
            }
        }
    }

    /// The first half of the MLP, with its activation.
    fn widen(&self, ops: &dyn Ops, x: &Tensor) -> Result<Tensor> {
        match &self.up {
            Up::Gated(matrix) => ops.gated_linear(x, matrix, self.activation),
            Up::Plain(linear) => linear.activated(ops, x, self.activation),
        }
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
