//! Gated DeltaNet, up to but not including its output projection.

use candle_core::{Result, Tensor};

use super::forward::Context;
use super::layer::split;
use super::loader::Loader;
use super::past::Recurrence;
use crate::ops::{DeltaInputs, DeltaRule, DeltaShape, Matrix, Norm, Pass, gather};

pub struct DeltaNet {
    layer: usize,
    rule: DeltaRule,
    /// `in_proj_qkv`, `in_proj_z`, `in_proj_b` and `in_proj_a`.
    projection: Matrix,
    taps: Tensor,
    output_norm: Norm,
}

impl DeltaNet {
    pub fn load(loader: &Loader, layer: usize, shape: DeltaShape, kernel: usize) -> anyhow::Result<Self> {
        let widths = widths(&shape);
        let modules = ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"].into_iter().zip(widths);
        let stack = modules
            .map(|(module, width)| loader.projection(module, width))
            .collect::<anyhow::Result<Vec<_>>>()?;
        Ok(Self {
            layer,
            rule: DeltaRule {
                shape,
                rate: loader.vector("A_log", shape.value_heads)?.exp()?,
                bias: loader.vector("dt_bias", shape.value_heads)?,
            },
            projection: loader.ops.matrix(&stack)?,
            taps: loader.floats("conv1d.weight", &[widths[0], 1, kernel])?.t()?.contiguous()?,
            // Unlike the model's other norms, `Qwen3_5RMSNormGated` is stored without an offset.
            output_norm: Norm::rms(loader.vector("norm.weight", shape.value_size)?, loader.blueprint.epsilon),
        })
    }

    pub fn forward(&self, context: &mut Context, x: &Tensor) -> Result<Tensor> {
        let Context { ops, pass, mixers, .. } = *context;
        let shape = &self.rule.shape;
        let mut inputs_before = vec![None; pass.pieces().len()];
        let mut states_before = vec![None; pass.pieces().len()];
        for (index, piece) in pass.pieces().iter().enumerate().filter(|(_, piece)| piece.resumes()) {
            let saved = context.pasts[piece.job].recurrence(self.layer, piece.position)?;
            inputs_before[index] = Some(saved.inputs.clone());
            states_before[index] = Some(saved.state.clone());
        }

        let [qkv, z, b, a] = split(&ops.linear(x, &self.projection)?, widths(shape))?;
        let convolved = mixers.convolve(shape, &qkv, &self.taps, &inputs_before)?;
        let [queries, keys, values] = split(&convolved, shape.widths())?;
        let inputs = DeltaInputs { queries, keys, values, a, b };
        let (output, states) = mixers.delta_rule(&self.rule, &inputs, &states_before)?;

        for (index, (piece, state)) in pass.pieces().iter().zip(states).enumerate() {
            if let Some(state) = state {
                let inputs = self.last_inputs(pass, index, &qkv, &inputs_before)?;
                context.pasts[piece.job].save_recurrence(
                    self.layer,
                    piece.end(),
                    Recurrence { inputs, state },
                );
            }
        }
        for past in context.pasts.iter_mut() {
            past.drop_passed(self.layer);
        }
        ops.gated_norm(&output, &self.output_norm, &z)
    }

    /// A copy of the inputs that the convolution needs in order to go on after `piece`.
    fn last_inputs(
        &self,
        pass: &Pass,
        piece: usize,
        qkv: &Tensor,
        before: &[Option<Tensor>],
    ) -> Result<Tensor> {
        let count = self.taps.dim(0)? - 1;
        let end = pass.pieces()[piece].end();
        let inputs = gather(pass, piece, end.saturating_sub(count), qkv, |piece| before[piece].as_ref())?;
        // Before a prompt's first token, the convolution sees zeros.
        inputs.pad_with_zeros(0, count.saturating_sub(end), 0)
    }
}

fn widths(shape: &DeltaShape) -> [usize; 4] {
    let [queries, keys, values] = shape.widths();
    [queries + keys + values, values, shape.value_heads, shape.value_heads]
}
