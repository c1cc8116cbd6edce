//! Every op in ordinary candle, on any device. These forms are the definitions: clear before fast.

use std::ops::Range;
use std::rc::Rc;

use candle_core::{D, DType, Device, Result, Tensor, bail};

use super::{
    Activation, Angles, AttentionShape, DeltaInputs, DeltaRule, DeltaShape, History, Later, Loading, Matrix,
    Mixers, Norm, Ops, Pass, UnitNorms,
};
use crate::progress::Progress;
use crate::weights::Stored;

/// Queries scored at once, which keeps the scores from growing as tokens by tokens.
const QUERY_BLOCK: usize = 256;

#[derive(Clone)]
pub struct Plain {
    pub device: Device,
    pub progress: Progress,
}

struct PlainPass {
    device: Device,
    progress: Progress,
    pass: Rc<Pass>,
}

impl Plain {
    /// For comparing another form with, where nobody watches the progress.
    pub fn on_cpu() -> Self {
        Self { device: Device::Cpu, progress: Progress::default() }
    }
}

impl Loading for Plain {
    fn device(&self) -> &Device {
        &self.device
    }

    fn matrix(&self, stack: &[Stored]) -> Result<Matrix> {
        let dtype = Stored::common_dtype(stack);
        let stack: Vec<_> =
            stack.iter().map(|stored| stored.load(&self.device)?.to_dtype(dtype)).collect::<Result<_>>()?;
        Ok(Matrix::Dense(Tensor::cat(&stack, 0)?))
    }
}

impl Ops for Plain {
    fn rows(&self, matrix: &Matrix, rows: &[u32]) -> Result<Tensor> {
        float(&dense(matrix)?.index_select(&Tensor::new(rows, &self.device)?, 0)?)
    }

    fn linear(&self, x: &Tensor, matrix: &Matrix) -> Result<Tensor> {
        self.progress.tick();
        float(x)?.matmul(&float(dense(matrix)?)?.t()?)
    }

    fn add(&self, residual: &Tensor, update: &Tensor, scale: f32) -> Result<Tensor> {
        (float(residual)? + float(update)?)? * f64::from(scale)
    }

    fn activate(&self, x: &Tensor, activation: Activation) -> Result<Tensor> {
        let x = float(x)?;
        match activation {
            Activation::Silu => x.silu(),
            Activation::Gelu => x.gelu(),
            Activation::Sigmoid => sigmoid(&x),
            Activation::ExactGelu => x.gelu_erf(),
            Activation::Relu => x.relu(),
        }
    }

    fn gate(&self, gate: &Tensor, value: &Tensor, activation: Activation) -> Result<Tensor> {
        self.activate(gate, activation)? * float(value)?
    }

    fn heads(
        &self,
        x: &Tensor,
        head_size: usize,
        norm: Option<&Norm>,
        angles: Option<&Angles>,
    ) -> Result<Tensor> {
        let mut x = split_heads(x, head_size)?;
        if let Some(norm) = norm {
            if norm.centered {
                x = x.broadcast_sub(&x.mean_keepdim(2)?)?;
            }
            x = over_rms(&x, norm.epsilon)?.broadcast_mul(&norm.weight)?;
            if let Some(bias) = &norm.bias {
                x = x.broadcast_add(bias)?;
            }
        }
        if let Some(angles) = angles {
            let cos = angles.cos.unsqueeze(1)?;
            let sin = angles.sin.unsqueeze(1)?;
            let pairs = cos.dim(2)?;
            let first = x.narrow(2, 0, pairs)?;
            let second = x.narrow(2, pairs, pairs)?;
            let mut columns = vec![
                (first.broadcast_mul(&cos)? - second.broadcast_mul(&sin)?)?,
                (second.broadcast_mul(&cos)? + first.broadcast_mul(&sin)?)?,
            ];
            if 2 * pairs < head_size {
                columns.push(x.narrow(2, 2 * pairs, head_size - 2 * pairs)?);
            }
            x = Tensor::cat(&columns, 2)?;
        }
        x.flatten_from(1)?.contiguous()
    }

    fn prepare(&self, pass: Rc<Pass>) -> Result<Box<dyn Mixers>> {
        Ok(Box::new(PlainPass { device: self.device.clone(), progress: self.progress.clone(), pass }))
    }
}

impl Mixers for PlainPass {
    fn attention(
        &self,
        shape: &AttentionShape,
        queries: &Tensor,
        history: &History,
        span: Range<usize>,
    ) -> Result<Tensor> {
        let pass = &self.pass;
        history.check(pass, shape, &span)?;
        let by_query_head =
            |x: &Tensor| share_heads(x, shape.head_size, shape.heads)?.transpose(0, 1)?.contiguous();
        let mut outputs = Vec::new();
        for (index, piece) in pass.pieces().iter().enumerate() {
            let offsets = piece.offsets_in(&span);
            if offsets.is_empty() {
                continue;
            }
            let seen = shape.visible(piece, piece.position).start..piece.end();
            let gathered = history.gather(pass, index, seen.start)?;
            let keys = by_query_head(&gathered.keys)?;
            let values = by_query_head(&gathered.values)?;
            for offset in offsets.clone().step_by(QUERY_BLOCK) {
                let count = QUERY_BLOCK.min(offsets.end - offset);
                let mask = (0..count).flat_map(|query| {
                    let visible = shape.visible(piece, piece.position + offset + query);
                    seen.clone().map(move |key| if visible.contains(&key) { 0.0 } else { f32::NEG_INFINITY })
                });
                let mask = Tensor::from_iter(mask, &self.device)?.reshape((count, seen.len()))?;
                let block = by_query_head(&queries.narrow(0, piece.span.start + offset, count)?)?;
                let scores = (block.matmul(&keys.t()?)? * f64::from(shape.scale))?.broadcast_add(&mask)?;
                let weights = scores.broadcast_sub(&scores.max_keepdim(2)?)?.exp()?;
                let weights = weights.broadcast_div(&weights.sum_keepdim(2)?)?;
                outputs.push(weights.matmul(&values)?.transpose(0, 1)?.flatten_from(1)?);
                self.progress.tick();
            }
        }
        Tensor::cat(&outputs, 0)
    }

    fn convolve(
        &self,
        shape: &DeltaShape,
        x: &Tensor,
        taps: &Tensor,
        before: &[Option<Tensor>],
    ) -> Result<Tensor> {
        let pass = &self.pass;
        let (kernel, width) = taps.dims2()?;
        let mut outputs = Vec::new();
        let mut tails: Vec<Tensor> = Vec::new();
        for (piece, before) in pass.pieces().iter().zip(before) {
            let history = match (piece.parent, before) {
                (Some(parent), _) => tails[parent].clone(),
                (None, Some(before)) => float(before)?,
                (None, None) => Tensor::zeros((kernel - 1, width), DType::F32, &self.device)?,
            };
            let count = piece.span.len();
            let inputs = Tensor::cat(&[history, float(&x.narrow(0, piece.span.start, count)?)?], 0)?;
            let mut sum = Tensor::zeros((count, width), DType::F32, &self.device)?;
            for tap in 0..kernel {
                sum = (sum + inputs.narrow(0, tap, count)?.broadcast_mul(&taps.get(tap)?)?)?;
            }
            outputs.push(sum.silu()?);
            tails.push(inputs.narrow(0, count, kernel - 1)?);
        }
        let all = Tensor::cat(&outputs, 0)?;
        let [key_width, _, value_width] = shape.widths();
        let UnitNorms { query_weight, key_weight, epsilon } = shape.unit_norms();
        let unit = |first: usize, weight: f32| {
            let heads = split_heads(&all.narrow(1, first, key_width)?, shape.key_size)?;
            (over_rms(&heads, epsilon)? * f64::from(weight))?.flatten_from(1)
        };
        let values = all.narrow(1, 2 * key_width, value_width)?;
        Tensor::cat(&[unit(0, query_weight)?, unit(key_width, key_weight)?, values], 1)?.contiguous()
    }

    fn delta_rule(
        &self,
        rule: &DeltaRule,
        inputs: &DeltaInputs,
        before: &[Option<Tensor>],
    ) -> Result<(Tensor, Vec<Option<Tensor>>)> {
        let pass = &self.pass;
        let shape = rule.shape;
        // One token's slice of each of these broadcasts against a state.
        let queries = share_heads(&inputs.queries, shape.key_size, shape.value_heads)?.unsqueeze(3)?;
        let keys = share_heads(&inputs.keys, shape.key_size, shape.value_heads)?.unsqueeze(3)?;
        let values = split_heads(&inputs.values, shape.value_size)?.unsqueeze(2)?;
        let log_decay =
            softplus(&float(&inputs.a)?.broadcast_add(&rule.bias)?)?.broadcast_mul(&rule.rate)?.neg()?;
        let decay = log_decay.exp()?.unsqueeze(2)?.unsqueeze(3)?;
        let strength = sigmoid(&float(&inputs.b)?)?.unsqueeze(2)?.unsqueeze(3)?;

        let mut outputs = Vec::new();
        let mut states: Vec<Tensor> = Vec::new();
        for (piece, before) in pass.pieces().iter().zip(before) {
            let mut state = match (piece.parent, before) {
                (Some(parent), _) => states[parent].clone(),
                (None, Some(before)) => before.clone(),
                (None, None) => Tensor::zeros(
                    (shape.value_heads, shape.key_size, shape.value_size),
                    DType::F32,
                    &self.device,
                )?,
            };
            for row in piece.span.clone() {
                let key = keys.get(row)?;
                state = state.broadcast_mul(&decay.get(row)?)?;
                let recalled = state.broadcast_mul(&key)?.sum_keepdim(1)?;
                let correction = (values.get(row)? - recalled)?.broadcast_mul(&strength.get(row)?)?;
                state = (state + key.broadcast_mul(&correction)?)?;
                outputs.push(state.broadcast_mul(&queries.get(row)?)?.sum(1)?.flatten_all()?);
                self.progress.tick();
            }
            states.push(state);
        }
        let kept = pass
            .pieces()
            .iter()
            .zip(states)
            .map(|(piece, state)| (piece.later == Later::Resume).then_some(state));
        Ok((Tensor::stack(&outputs, 0)?, kept.collect()))
    }
}

fn dense(matrix: &Matrix) -> Result<&Tensor> {
    match matrix {
        Matrix::Dense(tensor) => Ok(tensor),
        _ => bail!("the plain ops were given a packed matrix"),
    }
}

fn float(x: &Tensor) -> Result<Tensor> {
    x.to_dtype(DType::F32)?.contiguous()
}

/// `[tokens, heads, head_size]`.
fn split_heads(x: &Tensor, head_size: usize) -> Result<Tensor> {
    float(x)?.reshape((x.dim(0)?, x.dim(1)? / head_size, head_size))
}

/// Splits heads, and repeats each for its neighbours until there are `heads`.
fn share_heads(x: &Tensor, head_size: usize, heads: usize) -> Result<Tensor> {
    let x = split_heads(x, head_size)?;
    let tokens = x.dim(0)?;
    let own_heads = x.dim(D::Minus2)?;
    x.unsqueeze(2)?
        .expand((tokens, own_heads, heads / own_heads, head_size))?
        .reshape((tokens, heads, head_size))
}

fn over_rms(heads: &Tensor, epsilon: f32) -> Result<Tensor> {
    heads.broadcast_div(&(heads.sqr()?.mean_keepdim(2)? + f64::from(epsilon))?.sqrt()?)
}

fn sigmoid(x: &Tensor) -> Result<Tensor> {
    (x.neg()?.exp()? + 1.0)?.recip()
}

fn softplus(x: &Tensor) -> Result<Tensor> {
    x.relu()? + (x.abs()?.neg()?.exp()? + 1.0)?.log()?
}
