//! The ops as cuBLAS products and the kernels in `kernels/`.
//!
//! Weights and activations are f16 or bf16; the residual stream, what is added to it, recurrent states and
//! all sums are f32. Nothing here waits for the device. Only `Driver` and `Pool` call CUDA, so tests run
//! the rest, and the kernels' source, on the host.

mod attention;
mod check;
mod convolution;
mod delta;
#[cfg(feature = "cuda")]
mod driver;
mod launch;
#[cfg(feature = "cuda")]
mod pool;
mod rowwise;
#[cfg(test)]
pub mod shim;
mod tables;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::rc::Rc;

use candle_core::{DType, Device, Result, Tensor, bail};

#[cfg(feature = "cuda")]
pub use driver::Driver;
pub use launch::{Gpu, Launch, View};
#[cfg(feature = "cuda")]
pub use pool::Pool;

use super::{
    Activation, Angles, AttentionShape, DeltaInputs, DeltaRule, KeysAndValues, Matrix, Norm, Ops, Pass,
};
use crate::checkpoint::Stored;
use crate::progress;
use tables::Tables;

pub struct Cuda {
    gpu: Box<dyn Gpu>,
    /// Of the latest pass, so that its layers share one upload.
    tables: RefCell<Option<Rc<Tables>>>,
}

impl Cuda {
    pub fn new(gpu: impl Gpu + 'static) -> Self {
        Self { gpu: Box::new(gpu), tables: RefCell::default() }
    }

    fn product(&self, x: &Tensor, weights: &Tensor, dtype: DType) -> Result<Tensor> {
        progress::beat();
        let (height, (outputs, width)) = (x.dim(0)?, weights.dims2()?);
        let (x, weights) = (self.narrow_view(x, height, width)?, self.narrow_view(weights, outputs, width)?);
        let (result, out) = self.output(height, outputs, dtype)?;
        // SAFETY: the inputs are narrow, the shapes agree, and the tensors outlive the call.
        unsafe { self.gpu.multiply(&out, &x, &weights) }?;
        Ok(result)
    }
}

impl Ops for Cuda {
    fn device(&self) -> &Device {
        self.gpu.device()
    }

    /// Fills the matrix a slice at a time, so that loading takes little more memory than the weights.
    fn matrix(&self, parts: &[Stored]) -> Result<Matrix> {
        const SLICE_VALUES: usize = 8 << 20;
        let (height, width) = (parts.iter().map(Stored::height).sum::<usize>(), parts[0].width());
        let matrix = Tensor::zeros((height, width), self.gpu.narrow(), self.device())?;
        let (step, mut filled) = (SLICE_VALUES.div_ceil(width), 0);
        for part in parts {
            for first in (0..part.height()).step_by(step) {
                let slice = part.rows(first..part.height().min(first + step)).load(&Device::Cpu)?;
                matrix.slice_set(
                    &slice.to_device(self.device())?.to_dtype(matrix.dtype())?,
                    0,
                    filled + first,
                )?;
            }
            filled += part.height();
        }
        Ok(Matrix::Dense(matrix))
    }

    fn rows(&self, matrix: &Matrix, rows: &[u32]) -> Result<Tensor> {
        rowwise::gather(self, dense(matrix)?, rows)
    }

    fn linear(&self, x: &Tensor, matrix: &Matrix) -> Result<Tensor> {
        self.product(x, dense(matrix)?, self.gpu.narrow())
    }

    fn wide_linear(&self, x: &Tensor, matrix: &Matrix) -> Result<Tensor> {
        self.product(x, dense(matrix)?, DType::F32)
    }

    fn add(&self, residual: &Tensor, update: &Tensor, scale: f32) -> Result<Tensor> {
        rowwise::add(self, residual, update, scale)
    }

    fn gate(&self, gate: &Tensor, value: &Tensor, activation: Activation) -> Result<Tensor> {
        rowwise::gate(self, gate, value, activation)
    }

    fn heads(
        &self,
        x: &Tensor,
        head_size: usize,
        norm: Option<&Norm>,
        angles: Option<&Angles>,
    ) -> Result<Tensor> {
        rowwise::heads(self, x, head_size, norm, angles)
    }

    fn attention(
        &self,
        pass: &Pass,
        shape: &AttentionShape,
        queries: &Tensor,
        present: &KeysAndValues,
        past: &[Option<KeysAndValues>],
    ) -> Result<Tensor> {
        attention::attention(self, pass, shape, queries, present, past)
    }

    fn convolve(&self, pass: &Pass, x: &Tensor, taps: &Tensor, before: &[Option<Tensor>]) -> Result<Tensor> {
        convolution::convolve(self, pass, x, taps, before)
    }

    fn delta_rule(
        &self,
        pass: &Pass,
        rule: &DeltaRule,
        inputs: &DeltaInputs,
        before: &[Option<Tensor>],
    ) -> Result<(Tensor, Vec<Option<Tensor>>)> {
        delta::delta_rule(self, pass, rule, inputs, before)
    }
}

fn dense(matrix: &Matrix) -> Result<&Tensor> {
    match matrix {
        Matrix::Dense(tensor) => Ok(tensor),
        Matrix::Packed(_) => bail!("the CUDA ops were given a matrix packed for the CPU"),
    }
}
