//! Each kernel against its plain form on the CPU. Every start runs one small case; tests run many.

use std::rc::Rc;

use candle_core::{DType, Device, Result, Tensor};
use gavel_kernels::fp8;
use half::{bf16, f16};

use super::Cuda;
use super::attention::VARIANTS;
use super::weights::Codes;
use crate::ops::noise::Noise;
use crate::ops::{
    Activation, Angles, AttentionShape, DeltaInputs, DeltaRule, DeltaShape, Fault, History, KeysAndValues,
    Later, Matrix, Norm, Ops, Origin, Pass, Plain,
};

impl Cuda {
    /// Fails with the name of the first kernel that is wrong.
    pub fn check_kernels(&self) -> Result<()> {
        let pass = sample_pass();
        // Aligned sizes take the vector paths, as real models do, and odd ones the others.
        for (margin, shortfall) in [(8, 0), (3, 3)] {
            let case = Case { cuda: self, seed: 1, margin };
            let width = 264 - shortfall;
            case.sums_and_gates(19, width)?;
            case.products(19, width, 40)?;
            case.dequantization(19, width)?;
            case.heads(19, 3, width, 32 - shortfall)?;
            let key_size = 128 - shortfall;
            let value_size = 64 - shortfall;
            let shape = DeltaShape { key_heads: 1, value_heads: 2, key_size, value_size };
            case.convolution(&pass, 4, shape)?;
            case.delta_rule(&pass, shape)?;
            for variant in &VARIANTS {
                let head_size = variant.head - shortfall;
                let window = (shortfall > 0).then_some(20);
                let scale = (head_size as f32).sqrt().recip();
                case.attention(&pass, &AttentionShape { heads: 4, kv_heads: 2, head_size, scale, window })?;
            }
        }
        Ok(())
    }
}

/// A tree whose branches the delta rule walks apart, and a job that comes from one pass and goes on to another.
fn sample_pass() -> Pass {
    let mut pass = Pass::default();
    let root = pass.push(Origin::Root { job: 0, position: 0 }, [0; 66], false);
    pass.push(Origin::After(root), [0; 2], false);
    pass.push(Origin::After(root), [0; 3], false);
    pass.push(Origin::After(root), [0; 25], true);
    let resuming = pass.push(Origin::Root { job: 1, position: 30 }, [0; 7], false);
    pass.keep(resuming, Later::Resume);
    pass
}

pub struct Case<'a> {
    pub cuda: &'a Cuda,
    pub seed: u64,
    /// Unused columns on each side of an input.
    pub margin: usize,
}

/// Gives the same seeded values to either form, on its own device.
struct Inputs<'a> {
    noise: Noise,
    margin: usize,
    narrow: DType,
    device: &'a Device,
}

impl Case<'_> {
    pub fn products(&self, height: usize, width: usize, outputs: usize) -> Result<()> {
        let matrix = |inputs: &mut Inputs| inputs.columns(outputs, width)?.contiguous();
        self.compare("cublasGemmEx", |ops, inputs| {
            let x = inputs.columns(height, width)?;
            let matrix = Matrix::Dense(matrix(inputs)?);
            let sum = ops.add_linear(inputs.wide(&[height, outputs])?, &x, &matrix)?;
            Ok(vec![ops.linear(&x, &matrix)?, ops.wide_linear(&x, &matrix)?, sum])
        })?;
        self.compare("gate, and the product after it", |ops, inputs| {
            // With these the first product and the gate are exact, so nothing is rounded between the steps.
            let x = inputs.whole_numbers(height, 2)?;
            let gated =
                ops.gated_linear(&x, &Matrix::Dense(inputs.whole_numbers(2 * width, 2)?), Activation::Relu)?;
            Ok(vec![ops.wide_linear(&gated, &ops.after_gate(Matrix::Dense(matrix(inputs)?)))?])
        })?;
        let rows: Vec<_> = (0..outputs as u32).rev().collect();
        self.compare("gather", |ops, inputs| Ok(vec![ops.rows(&Matrix::Dense(matrix(inputs)?), &rows)?]))
    }

    /// Every code but the two that are not numbers comes up, given enough values.
    pub fn dequantization(&self, height: usize, width: usize) -> Result<()> {
        let codes = (0..=u8::MAX).filter(|&code| !fp8::is_nan(code)).cycle().take(height * width).collect();
        let scales = Noise(self.seed).tensor(&[height * width.div_ceil(fp8::BLOCK)]).to_vec1()?;
        let rows = fp8::Rows { width, codes, scales };
        let narrow = self.cuda.gpu.narrow();
        let expected = Tensor::from_vec(rows.weights(), (height, width), &Device::Cpu)?.to_dtype(narrow)?;
        let (result, _) = self.cuda.output(height, width, narrow)?;
        let widened = Codes::upload(self.cuda, rows)?.widen_into(self.cuda, &result);
        widened.map_err(|error| error.context("the CUDA kernel `dequantize` failed"))?;
        judge("dequantize", &[result.to_device(&Device::Cpu)?], &[expected], 0.0)
    }

    pub fn sums_and_gates(&self, height: usize, width: usize) -> Result<()> {
        self.compare("add", |ops, inputs| {
            Ok(vec![ops.add(&inputs.wide(&[height, width])?, &inputs.columns(height, width)?, 0.7)?])
        })?;
        self.compare("gate", |ops, inputs| {
            let mut results = Vec::new();
            for activation in Activation::ALL {
                for scale in [1.0, 64.0] {
                    let gate = inputs.scaled_columns(height, width, scale)?;
                    results.push(ops.gate(&gate, &inputs.columns(height, width)?, activation)?);
                    results.push(ops.activate(&gate, activation)?);
                }
            }
            Ok(results)
        })
    }

    pub fn heads(&self, height: usize, heads: usize, size: usize, pairs: usize) -> Result<()> {
        self.compare("heads", |ops, inputs| {
            let x = inputs.columns(height, heads * size)?;
            let residual = inputs.wide(&[height, heads * size])?;
            let norm = Norm::rms(inputs.wide(&[size])?, 0.1);
            let layer_norm = Norm { bias: Some(inputs.wide(&[size])?), centered: true, ..norm.clone() };
            let angles = Angles { cos: inputs.wide(&[height, pairs])?, sin: inputs.wide(&[height, pairs])? };
            Ok(vec![
                ops.heads(&residual, size, Some(&norm), None)?,
                ops.heads(&residual, size, Some(&layer_norm), None)?,
                ops.gated_norm(&residual, &norm, &x)?,
                ops.heads(&x, size, None, Some(&angles))?,
                ops.heads(&x, size, Some(&norm), Some(&angles))?,
            ])
        })
    }

    pub fn attention(&self, pass: &Pass, shape: &AttentionShape) -> Result<()> {
        self.compare("attention", |ops, inputs| {
            let queries = inputs.columns(pass.tokens().len(), shape.heads * shape.head_size)?;
            let width = shape.kv_heads * shape.head_size;
            let mut keys_and_values = |height| -> Result<_> {
                Ok(KeysAndValues {
                    keys: inputs.columns(height, width)?,
                    values: inputs.columns(height, width)?,
                })
            };
            let mut past = Vec::new();
            for piece in pass.pieces() {
                let kept = piece.position.min(shape.window.unwrap_or(usize::MAX));
                past.push(if piece.resumes() { Some(keys_and_values(kept)?) } else { None });
            }
            let history = History { present: keys_and_values(pass.tokens().len())?, past };
            let mixers = ops.prepare(Rc::new(pass.clone()))?;
            let count = pass.tokens().len();
            let spans = [0..count, count / 3..count - count / 4];
            spans.into_iter().map(|span| mixers.attention(shape, &queries, &history, span)).collect()
        })
    }

    pub fn convolution(&self, pass: &Pass, kernel: usize, shape: DeltaShape) -> Result<()> {
        let width = shape.widths().iter().sum();
        self.compare("convolve", |ops, inputs| {
            let x = inputs.columns(pass.tokens().len(), width)?;
            let taps = inputs.wide(&[kernel, width])?;
            let before = for_resuming(pass, || inputs.columns(kernel - 1, width))?;
            Ok(vec![ops.prepare(Rc::new(pass.clone()))?.convolve(&shape, &x, &taps, &before)?])
        })
    }

    pub fn delta_rule(&self, pass: &Pass, shape: DeltaShape) -> Result<()> {
        let DeltaShape { key_heads, value_heads, key_size, value_size } = shape;
        self.compare("delta_rule", |ops, inputs| {
            let height = pass.tokens().len();
            let rate = (inputs.wide(&[value_heads])? - 3.0)?.exp()?;
            let rule = DeltaRule { shape, rate, bias: inputs.wide(&[value_heads])? };
            let before = for_resuming(pass, || inputs.wide(&[value_heads, key_size, value_size]))?;
            let inputs = DeltaInputs {
                queries: inputs.columns(height, key_heads * key_size)?,
                // No longer than a unit vector, or the state would grow without bound.
                keys: inputs.scaled_columns(height, key_heads * key_size, 0.5 / (key_size as f64).sqrt())?,
                values: inputs.columns(height, value_heads * value_size)?,
                a: inputs.columns(height, value_heads)?,
                b: inputs.columns(height, value_heads)?,
            };
            let (output, states) = ops.prepare(Rc::new(pass.clone()))?.delta_rule(&rule, &inputs, &before)?;
            Ok(states.into_iter().flatten().chain([output]).collect())
        })
    }

    fn compare(&self, kernel: &str, op: impl Fn(&dyn Ops, &mut Inputs) -> Result<Vec<Tensor>>) -> Result<()> {
        self.cuda.progress.tick();
        let narrow = self.cuda.gpu.narrow();
        let run = |ops: &dyn Ops| {
            let mut inputs =
                Inputs { noise: Noise(self.seed), margin: self.margin, narrow, device: ops.device() };
            let results = op(ops, &mut inputs)?;
            results.iter().map(|result| result.to_device(&Device::Cpu)).collect::<Result<Vec<_>>>()
        };
        let results =
            run(self.cuda).map_err(|error| error.context(format!("the CUDA kernel `{kernel}` failed")))?;
        // Attention rounds its weights too, so its error is not in proportion to each result.
        let floor = if kernel == "attention" { step(narrow) / 2.0 } else { 1e-4 };
        judge(kernel, &results, &run(&Plain::on_cpu())?, floor)
    }
}

fn judge(kernel: &str, results: &[Tensor], expected: &[Tensor], floor: f32) -> Result<()> {
    let disagreement = |difference| Err(Fault::Disagrees { kernel: kernel.into(), difference }.into());
    if !results.iter().map(Tensor::dims).eq(expected.iter().map(Tensor::dims)) {
        return disagreement("its results have the wrong shapes".into());
    }
    for (result, expected) in results.iter().zip(expected) {
        if let Some((at, value, expected)) = first_difference(result, expected, floor)? {
            return disagreement(format!("value {at} of {:?} is {value}, not {expected}", result.dims()));
        }
    }
    Ok(())
}

/// Allows a value one step of its type, and `floor` times the largest value.
fn first_difference(result: &Tensor, expected: &Tensor, floor: f32) -> Result<Option<(usize, f32, f32)>> {
    let step = step(result.dtype());
    let values = |tensor: &Tensor| tensor.flatten_all()?.to_dtype(DType::F32)?.to_vec1::<f32>();
    let result = values(result)?;
    let expected = values(expected)?;
    let slack = floor * expected.iter().fold(1.0f32, |largest, x| largest.max(x.abs()));
    let close = |at: usize| (result[at] - expected[at]).abs() <= slack + step * expected[at].abs();
    Ok((0..result.len()).find(|&at| !close(at)).map(|at| (at, result[at], expected[at])))
}

/// The most that neighbouring values differ by, in proportion.
fn step(dtype: DType) -> f32 {
    match dtype {
        DType::BF16 => bf16::EPSILON.into(),
        DType::F16 => f16::EPSILON.into(),
        _ => f32::EPSILON,
    }
}

fn for_resuming(pass: &Pass, mut make: impl FnMut() -> Result<Tensor>) -> Result<Vec<Option<Tensor>>> {
    pass.pieces().iter().map(|piece| piece.resumes().then(&mut make).transpose()).collect()
}

impl Inputs<'_> {
    fn wide(&mut self, shape: &[usize]) -> Result<Tensor> {
        self.noise.tensor(shape).to_device(self.device)
    }

    /// From -2 to 2.
    fn whole_numbers(&mut self, height: usize, width: usize) -> Result<Tensor> {
        let values = (self.noise.tensor(&[height, width]) * 2.0)?.round()?.clamp(-2f32, 2f32)?;
        values.to_dtype(self.narrow)?.to_device(self.device)
    }

    /// Narrow columns from the middle of a wider matrix, as the models pass them.
    fn columns(&mut self, height: usize, width: usize) -> Result<Tensor> {
        self.scaled_columns(height, width, 1.0)
    }

    fn scaled_columns(&mut self, height: usize, width: usize, scale: f64) -> Result<Tensor> {
        let whole = (self.noise.tensor(&[height, width + 2 * self.margin]) * scale)?;
        whole.to_dtype(self.narrow)?.to_device(self.device)?.narrow(1, self.margin, width)
    }
}
