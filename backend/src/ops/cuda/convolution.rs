//! Launches the kernel of `convolution.cuh`.

use bytemuck::{Pod, Zeroable, bytes_of};
use candle_core::{Result, Tensor};

use super::delta::check_supported;
use super::{CudaPass, Launch, View};
use crate::ops::{DeltaShape, UnitNorms};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Convolve {
    out: View,
    x: View,
    taps: View,
    previous: u64,
    before: u64,
    key_heads: u32,
    key_size: u32,
    team: u32,
    query_weight: f32,
    key_weight: f32,
    epsilon: f32,
}

pub fn convolve(
    prepared: &CudaPass,
    shape: &DeltaShape,
    x: &Tensor,
    taps: &Tensor,
    before: &[Option<Tensor>],
) -> Result<Tensor> {
    check_supported(shape)?;
    let CudaPass { cuda, pass, tables } = prepared;
    let height = pass.tokens().len();
    let (kernel, width) = taps.dims2()?;
    let before = &before[..pass.pieces().len()];
    let before = cuda.upload_views(before, |inputs| cuda.view(inputs, kernel - 1, width))?;
    let (result, out) = cuda.output(height, width, cuda.gpu.narrow())?;
    let (launch, team) = Launch::in_teams(height * width.div_ceil(shape.key_size), shape.key_size);
    let UnitNorms { query_weight, key_weight, epsilon } = shape.unit_norms();
    let arguments = Convolve {
        out,
        x: cuda.view(x, height, width)?,
        taps: cuda.view(taps, kernel, width)?,
        previous: tables.previous.address,
        before: before.address,
        key_heads: shape.key_heads as u32,
        key_size: shape.key_size as u32,
        team,
        query_weight,
        key_weight,
        epsilon,
    };
    // SAFETY: all widths agree, and the tables lead only to rows of `x` and to entries of `before`.
    unsafe { cuda.gpu.launch("convolve", launch, bytes_of(&arguments)) }?;
    Ok(result)
}
