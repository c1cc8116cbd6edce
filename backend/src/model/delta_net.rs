//! Gated DeltaNet, up to but not including its output projection.

use candle_core::{Result, Tensor};

use super::Context;
use super::cache::State;
use super::layer::{normalize, split};
use super::loader::Loader;
use crate::ops::{Activation, DeltaInputs, DeltaRule, DeltaShape, Matrix, Norm, Pass};

const L2_EPSILON: f32 = 1e-6;

pub struct DeltaNet {
    layer: usize,
    rule: DeltaRule,
    /// `in_proj_qkv`, `in_proj_z`, `in_proj_b` and `in_proj_a`.
    projection: Matrix,
    taps: Tensor,
    query_norm: Norm,
    key_norm: Norm,
    output_norm: Norm,
}

impl DeltaNet {
    pub fn load(loader: &Loader, layer: usize, shape: DeltaShape, kernel: usize) -> anyhow::Result<Self> {
        let widths = widths(&shape);
        let modules = ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"].into_iter().zip(widths);
        let parts = modules
            .map(|(module, width)| loader.projection(module, width))
            .collect::<anyhow::Result<Vec<_>>>()?;
        // A unit vector is an RMS norm's result over √size, and queries are divided by √size once more.
        let size = shape.key_size as f32;
        let unit = |scale: f32| loader.uniform_norm(shape.key_size, scale, L2_EPSILON / size);
        Ok(Self {
            layer,
            rule: DeltaRule {
                shape,
                rate: loader.vector("A_log", shape.value_heads)?.exp()?,
                bias: loader.vector("dt_bias", shape.value_heads)?,
            },
            projection: loader.ops.matrix(&parts)?,
            taps: loader.floats("conv1d.weight", &[widths[0], 1, kernel])?.t()?.contiguous()?,
            query_norm: unit(size.recip())?,
            key_norm: unit(size.sqrt().recip())?,
            // Unlike the model's other norms, this one is stored without an offset.
            output_norm: Norm {
                weight: loader.vector("norm.weight", shape.value_size)?,
                epsilon: loader.blueprint.epsilon,
            },
        })
    }

    pub fn forward(&self, context: &mut Context, x: &Tensor) -> Result<Tensor> {
        let (ops, pass, shape) = (context.ops, context.pass, &self.rule.shape);
        let (mut inputs_before, mut states_before) = (Vec::new(), Vec::new());
        for piece in &pass.pieces {
            let state = piece
                .resumes()
                .then(|| context.caches[piece.job].state(self.layer, piece.position))
                .transpose()?;
            inputs_before.push(state.map(|state| state.inputs.clone()));
            states_before.push(state.map(|state| state.memory.clone()));
        }

        let [qkv, z, b, a] = split(&ops.linear(x, &self.projection)?, widths(shape))?;
        let key_width = shape.key_heads * shape.key_size;
        let convolved = ops.convolve(pass, &qkv, &self.taps, &inputs_before)?;
        let [queries, keys, values] =
            split(&convolved, [key_width, key_width, shape.value_heads * shape.value_size])?;
        let (queries, keys) =
            (normalize(ops, &queries, &self.query_norm)?, normalize(ops, &keys, &self.key_norm)?);
        let inputs = DeltaInputs { queries, keys, values, a, b };
        let (output, states) = ops.delta_rule(pass, &self.rule, &inputs, &states_before)?;

        for (index, (piece, memory)) in pass.pieces.iter().zip(states).enumerate() {
            if let Some(memory) = memory {
                let inputs = self.last_inputs(pass, index, &qkv, &inputs_before)?;
                context.caches[piece.job].save_state(self.layer, piece.end(), State { inputs, memory });
            }
        }
        ops.gate(&z, &normalize(ops, &output, &self.output_norm)?, Activation::Silu)
    }

    /// A copy of the inputs that the convolution needs in order to go on after `piece`.
    fn last_inputs(
        &self,
        pass: &Pass,
        piece: usize,
        qkv: &Tensor,
        before: &[Option<Tensor>],
    ) -> Result<Tensor> {
        let (count, width) = (self.taps.dim(0)? - 1, qkv.dim(1)?);
        let (rows, root) = pass.last_rows(piece, count);
        let mut parts = Vec::new();
        match (count - rows.len(), &before[root]) {
            (0, _) => {}
            (missing, Some(before)) => parts.push(before.narrow(0, rows.len(), missing)?),
            (missing, None) => parts.push(Tensor::zeros((missing, width), qkv.dtype(), qkv.device())?),
        }
        for row in rows {
            parts.push(qkv.narrow(0, row, 1)?.force_contiguous()?);
        }
        Tensor::cat(&parts, 0)
    }
}

fn widths(shape: &DeltaShape) -> [usize; 4] {
    let values = shape.value_heads * shape.value_size;
    [2 * shape.key_heads * shape.key_size + values, values, shape.value_heads, shape.value_heads]
}
