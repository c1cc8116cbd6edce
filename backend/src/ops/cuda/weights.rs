//! Matrices on the device. They are filled a slice at a time, so that loading takes little of the host's memory.
//!
//! FP8 stays in 8 bits, and is widened into scratch memory for each product by the kernel in `weights.cuh`.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, bytes_of};
use candle_core::{DType, Device, Result, Tensor};
use gavel_kernels::fp8;
use rayon::prelude::*;

use super::{Cuda, Launch, View};
use crate::weights::Stored;

const SLICE_VALUES: usize = 8 << 20;
/// Each holds a few copies of a band of rows, which at the widest is some 40 MB.
const MOST_READERS: usize = 16;

/// A matrix of which at least some rows are FP8.
pub struct Compressed {
    runs: Vec<Run>,
    height: usize,
    width: usize,
}

enum Run {
    Narrow(Tensor),
    Fp8(Codes),
}

/// [`fp8::Rows`] on the device.
pub struct Codes {
    codes: Tensor,
    scales: Tensor,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Dequantize {
    out: View,
    scales: View,
    codes: u64,
}

/// Weights of any kind, in the narrow type.
pub fn load_narrow(cuda: &Cuda, stack: &[Stored]) -> Result<Tensor> {
    let device = cuda.gpu.device();
    let matrix = Tensor::zeros((height(stack), stack[0].width()), cuda.gpu.narrow(), device)?;
    let mut filled = 0;
    for piece in slices(stack, SLICE_VALUES).flat_map(|rows| Stored::slice(stack, rows)) {
        matrix.slice_set(
            &piece.load(&Device::Cpu)?.to_device(device)?.to_dtype(matrix.dtype())?,
            0,
            filled,
        )?;
        filled += piece.height();
    }
    Ok(matrix)
}

impl Compressed {
    pub fn load(cuda: &Cuda, stack: &[Stored]) -> Result<Self> {
        let load = |run: &[Stored]| {
            if run[0].is_fp8() {
                Codes::load(cuda, run).map(Run::Fp8)
            } else {
                load_narrow(cuda, run).map(Run::Narrow)
            }
        };
        let runs = Stored::runs(stack).map(load).collect::<Result<_>>()?;
        Ok(Self { runs, height: height(stack), width: stack[0].width() })
    }

    /// The whole matrix in the narrow type.
    pub fn widen(&self, cuda: &Cuda) -> Result<Tensor> {
        let (matrix, _) = cuda.output(self.height, self.width, cuda.gpu.narrow())?;
        let mut filled = 0;
        for run in &self.runs {
            match run {
                Run::Narrow(rows) => {
                    matrix.slice_set(rows, 0, filled)?;
                    filled += rows.dim(0)?;
                }
                Run::Fp8(rows) => {
                    let height = rows.codes.dim(0)?;
                    rows.widen_into(cuda, &matrix.narrow(0, filled, height)?)?;
                    filled += height;
                }
            }
        }
        Ok(matrix)
    }
}

impl Codes {
    pub fn upload(cuda: &Cuda, rows: fp8::Rows) -> Result<Self> {
        let height = rows.codes.len() / rows.width;
        Ok(Self {
            codes: Tensor::from_vec(rows.codes, (height, rows.width), cuda.gpu.device())?,
            scales: Tensor::from_vec(
                rows.scales,
                (height, rows.width.div_ceil(fp8::BLOCK)),
                cuda.gpu.device(),
            )?,
        })
    }

    /// Quantising is slower than reading, so each thread takes a band of rows.
    fn load(cuda: &Cuda, stack: &[Stored]) -> Result<Self> {
        let device = cuda.gpu.device();
        let width = stack[0].width();
        let codes = Tensor::zeros((height(stack), width), DType::U8, device)?;
        let scales = Tensor::zeros((height(stack), width.div_ceil(fp8::BLOCK)), DType::F32, device)?;
        let threads = rayon::current_num_threads().min(MOST_READERS);
        let bands: Vec<_> = slices(stack, fp8::BLOCK * width).collect();
        for bands in bands.chunks(threads) {
            let read = bands.par_iter().map(|band| Stored::read_fp8(&Stored::slice(stack, band.clone())));
            for (band, rows) in bands.iter().zip(read.collect::<Result<Vec<_>>>()?) {
                let uploaded = Self::upload(cuda, rows)?;
                codes.slice_set(&uploaded.codes, 0, band.start)?;
                scales.slice_set(&uploaded.scales, 0, band.start)?;
            }
        }
        Ok(Self { codes, scales })
    }

    pub fn widen_into(&self, cuda: &Cuda, out: &Tensor) -> Result<()> {
        let (height, width) = self.codes.dims2()?;
        let arguments = Dequantize {
            out: cuda.narrow_view(out, height, width)?,
            scales: cuda.wide_view(&self.scales, height, width.div_ceil(fp8::BLOCK))?,
            codes: cuda.gpu.storage_address(&self.codes)?,
        };
        // SAFETY: the codes are a whole tensor of the output's shape, and each of their blocks has a scale.
        unsafe { cuda.gpu.launch("dequantize", Launch::covering(&arguments.out), bytes_of(&arguments)) }
    }
}

fn height(stack: &[Stored]) -> usize {
    stack.iter().map(Stored::height).sum()
}

/// The rows of a stack, in ranges of about this many values. The last may reach beyond its end.
fn slices(stack: &[Stored], values: usize) -> impl Iterator<Item = Range<usize>> {
    let step = values.div_ceil(stack[0].width());
    (0..height(stack)).step_by(step).map(move |first| first..first + step)
}
