//! Launches the kernel of `convolution.cuh`.

use bytemuck::{Pod, Zeroable, bytes_of};
use candle_core::{Result, Tensor};

use super::{CudaPass, Launch, View};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Convolve {
    out: View,
    x: View,
    taps: View,
    previous: u64,
    before: u64,
}

pub fn convolve(prepared: &CudaPass, x: &Tensor, taps: &Tensor, before: &[Option<Tensor>]) -> Result<Tensor> {
    let CudaPass { cuda, pass, tables } = prepared;
    let height = pass.tokens().len();
    let (kernel, width) = taps.dims2()?;
    let before = &before[..pass.pieces().len()];
    let before = cuda.upload_views(before, |inputs| cuda.view(inputs, kernel - 1, width))?;
    let (result, out) = cuda.output(height, width, cuda.gpu.narrow())?;
    let arguments = Convolve {
        out,
        x: cuda.view(x, height, width)?,
        taps: cuda.view(taps, kernel, width)?,
        previous: tables.previous.address,
        before: before.address,
    };
    // SAFETY: all widths agree, and the tables lead only to rows of `x` and to entries of `before`.
    unsafe { cuda.gpu.launch("convolve", Launch::covering(&out), bytes_of(&arguments)) }?;
    Ok(result)
}
