//! Launches the kernels of `rowwise.cuh`.

use bytemuck::{Pod, Zeroable, bytes_of};
use candle_core::{DType, Result, Tensor, bail};

use super::{Cuda, Launch, View};
use crate::ops::{Activation, Angles, Norm};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Gather {
    out: View,
    matrix: View,
    rows: u64,
}

/// Both `Gate` and `Add`, which has padding in place of the activation.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Combine {
    out: View,
    inputs: [View; 2],
    scale: f32,
    activation: u32,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Heads {
    out: View,
    x: View,
    weight: View,
    bias: View,
    gate: View,
    cos: View,
    sin: View,
    head_size: u32,
    team: u32,
    epsilon: f32,
    centered: u32,
}

pub fn gather(cuda: &Cuda, matrix: &Tensor, rows: &[u32]) -> Result<Tensor> {
    let (height, width) = matrix.dims2()?;
    if let Some(row) = rows.iter().find(|&&row| row as usize >= height) {
        bail!("a matrix of {height} rows has no row {row}");
    }
    let (result, out) = cuda.output(rows.len(), width, DType::F32)?;
    let rows = cuda.upload(rows)?;
    let arguments = Gather { out, matrix: cuda.view(matrix, height, width)?, rows: rows.address };
    // SAFETY: there is an index for each row of the output, and each is inside the matrix.
    unsafe { cuda.gpu.launch("gather", Launch::covering(&out), bytes_of(&arguments)) }?;
    Ok(result)
}

pub fn add(cuda: &Cuda, residual: &Tensor, update: &Tensor, scale: f32) -> Result<Tensor> {
    combine(cuda, "add", residual, Some(update), scale, 0, DType::F32)
}

pub fn gate(
    cuda: &Cuda,
    gate: &Tensor,
    value: Option<&Tensor>,
    activation: Activation,
    scale: f32,
) -> Result<Tensor> {
    let activation = match activation {
        Activation::Silu => 0,
        Activation::Gelu => 1,
        Activation::Sigmoid => 2,
        Activation::ExactGelu => 3,
        Activation::Relu => 4,
    };
    combine(cuda, "gate", gate, value, scale, activation, cuda.gpu.narrow())
}

fn combine(
    cuda: &Cuda,
    kernel: &'static str,
    left: &Tensor,
    right: Option<&Tensor>,
    scale: f32,
    activation: u32,
    dtype: DType,
) -> Result<Tensor> {
    let (height, width) = left.dims2()?;
    let (result, out) = cuda.output(height, width, dtype)?;
    let right = right.map(|right| cuda.view(right, height, width)).transpose()?;
    let inputs = [cuda.view(left, height, width)?, right.unwrap_or_default()];
    let arguments = Combine { out, inputs, scale, activation };
    // SAFETY: the inputs have the output's shape.
    unsafe { cuda.gpu.launch(kernel, Launch::covering(&out), bytes_of(&arguments)) }?;
    Ok(result)
}

pub fn heads(
    cuda: &Cuda,
    x: &Tensor,
    head_size: usize,
    norm: Option<&Norm>,
    angles: Option<&Angles>,
    gate: Option<&Tensor>,
) -> Result<Tensor> {
    let (height, width) = x.dims2()?;
    let pairs = angles.map_or(Ok(0), |angles| angles.cos.dim(1))?;
    if width % head_size != 0 || 2 * pairs > head_size {
        bail!("{width} columns are not heads of {head_size} with {pairs} turning pairs");
    }
    let (launch, team) = Launch::in_teams(height * width / head_size, head_size);
    let (result, out) = cuda.output(height, width, cuda.gpu.narrow())?;
    let x = cuda.view(x, height, width)?;
    let mut arguments = Heads { out, x, head_size: head_size as u32, team, ..Heads::default() };
    if let Some(norm) = norm {
        arguments.weight = cuda.view(&norm.weight, 1, head_size)?;
        arguments.epsilon = norm.epsilon;
        arguments.centered = norm.centered.into();
        if let Some(bias) = &norm.bias {
            arguments.bias = cuda.view(bias, 1, head_size)?;
        }
    }
    if let Some(gate) = gate {
        arguments.gate = cuda.view(gate, height, width)?;
    }
    if let Some(Angles { cos, sin }) = angles {
        arguments.cos = cuda.view(cos, height, pairs)?;
        arguments.sin = cuda.view(sin, height, pairs)?;
    }
    // SAFETY: rows are whole heads, the weight is as wide as one, and each row has angles that fit in one.
    unsafe { cuda.gpu.launch("heads", launch, bytes_of(&arguments)) }?;
    Ok(result)
}
