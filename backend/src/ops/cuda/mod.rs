//! The ops as cuBLAS products and the kernels in `kernels/`.
//!
//! Activations are f16 or bf16, and so are weights unless they are FP8; the residual stream, what is added to it, recurrent states and
//! all sums are f32. Nothing here waits for the device. Only `Driver`, `Pool`, `StreamClock` and the allocator call CUDA, so tests run
//! the rest, and the kernels' source, on the host.

#[cfg(feature = "cuda")]
mod allocator;
mod attention;
mod check;
#[cfg(feature = "cuda")]
mod clock;
mod convolution;
mod delta;
#[cfg(feature = "cuda")]
mod driver;
mod launch;
#[cfg(feature = "cuda")]
mod pool;
mod reserve;
mod rowwise;
#[cfg(test)]
pub mod shim;
mod tables;
#[cfg(test)]
mod tests;
mod walks;
mod weights;

use std::ops::Range;
use std::rc::Rc;

use candle_core::{DType, Device, Result, Tensor, bail};

#[cfg(feature = "cuda")]
pub use allocator::shortage;
#[cfg(feature = "cuda")]
pub use clock::StreamClock;
#[cfg(feature = "cuda")]
pub use driver::{Driver, fault_of};
pub use launch::{Gpu, Launch, Product, View};
#[cfg(feature = "cuda")]
pub use pool::{Pool, SharedReserve};
pub use weights::Compressed;

use super::{
    Activation, Angles, AttentionShape, DeltaInputs, DeltaRule, DeltaShape, History, Loading, Matrix, Mixers,
    Norm, Ops, Pass,
};
use crate::progress::Progress;
use crate::weights::Stored;
use tables::Tables;

/// A gate multiplies two activations, and in large models that outgrows f16. So its output is stored this much
/// smaller. A power of two changes the digits of no value above 2⁻⁸.
const GATE_HEADROOM: f32 = 64.0;

#[derive(Clone)]
pub struct Cuda {
    gpu: Rc<dyn Gpu>,
    progress: Progress,
}

/// A pass whose trees are on the device.
struct CudaPass {
    cuda: Cuda,
    pass: Rc<Pass>,
    tables: Tables,
}

impl Cuda {
    pub fn new(gpu: impl Gpu + 'static, progress: Progress) -> Self {
        Self { gpu: Rc::new(gpu), progress }
    }

    /// With a `residual`, the product is added to that in place.
    fn product(&self, x: &Tensor, matrix: &Matrix, dtype: DType, residual: Option<Tensor>) -> Result<Tensor> {
        // A launch is not finished work, but the stream holds only so many, so this stops soon after the device.
        self.progress.tick();
        let (matrix, scale) = match matrix {
            Matrix::AfterGate(matrix) => (&**matrix, GATE_HEADROOM),
            _ => (matrix, 1.0),
        };
        let weights = match matrix {
            Matrix::Compressed(compressed) => compressed.widen(self)?,
            _ => dense(matrix)?.clone(),
        };
        let height = x.dim(0)?;
        let (outputs, width) = weights.dims2()?;
        let adds = residual.is_some();
        let result = match residual {
            Some(residual) => residual.to_dtype(dtype)?.contiguous()?,
            None => self.output(height, outputs, dtype)?.0,
        };
        let product = Product {
            out: self.view(&result, height, outputs)?,
            x: self.narrow_view(x, height, width)?,
            weights: self.narrow_view(&weights, outputs, width)?,
            scale,
            adds,
        };
        // SAFETY: the inputs are narrow, the shapes agree, and the tensors outlive the call.
        unsafe { self.gpu.multiply(&product) }?;
        Ok(result)
    }
}

impl Loading for Cuda {
    fn device(&self) -> &Device {
        self.gpu.device()
    }

    fn matrix(&self, stack: &[Stored]) -> Result<Matrix> {
        if stack.iter().any(Stored::is_fp8) {
            return Compressed::load(self, stack).map(Matrix::Compressed);
        }
        weights::load_narrow(self, stack).map(Matrix::Dense)
    }

    fn table(&self, stored: &Stored) -> Result<Matrix> {
        weights::load_narrow(self, std::slice::from_ref(stored)).map(Matrix::Dense)
    }

    fn after_gate(&self, matrix: Matrix) -> Matrix {
        Matrix::AfterGate(Box::new(matrix))
    }
}

impl Ops for Cuda {
    fn rows(&self, matrix: &Matrix, rows: &[u32]) -> Result<Tensor> {
        rowwise::gather(self, dense(matrix)?, rows)
    }

    fn as_activations(&self, x: &Tensor) -> Result<Tensor> {
        if x.dtype() == self.gpu.narrow() { Ok(x.clone()) } else { self.heads(x, x.dim(1)?, None, None) }
    }

    fn linear(&self, x: &Tensor, matrix: &Matrix) -> Result<Tensor> {
        self.product(x, matrix, self.gpu.narrow(), None)
    }

    fn wide_linear(&self, x: &Tensor, matrix: &Matrix) -> Result<Tensor> {
        self.product(x, matrix, DType::F32, None)
    }

    fn add_linear(&self, residual: Tensor, x: &Tensor, matrix: &Matrix) -> Result<Tensor> {
        self.product(x, matrix, DType::F32, Some(residual))
    }

    fn gated_linear(&self, x: &Tensor, matrix: &Matrix, activation: Activation) -> Result<Tensor> {
        let both = self.linear(x, matrix)?;
        let width = both.dim(1)? / 2;
        let (gate, value) = (both.narrow(1, 0, width)?, both.narrow(1, width, width)?);
        rowwise::gate(self, &gate, Some(&value), activation, GATE_HEADROOM.recip())
    }

    fn add(&self, residual: &Tensor, update: &Tensor, scale: f32) -> Result<Tensor> {
        rowwise::add(self, residual, update, scale)
    }

    fn activate(&self, x: &Tensor, activation: Activation) -> Result<Tensor> {
        rowwise::gate(self, x, None, activation, 1.0)
    }

    fn gate(&self, gate: &Tensor, value: &Tensor, activation: Activation) -> Result<Tensor> {
        rowwise::gate(self, gate, Some(value), activation, 1.0)
    }

    fn heads(
        &self,
        x: &Tensor,
        head_size: usize,
        norm: Option<&Norm>,
        angles: Option<&Angles>,
    ) -> Result<Tensor> {
        rowwise::heads(self, x, head_size, norm, angles, None)
    }

    fn gated_norm(&self, x: &Tensor, norm: &Norm, gate: &Tensor) -> Result<Tensor> {
        rowwise::heads(self, x, norm.weight.elem_count(), Some(norm), None, Some(gate))
    }

    fn prepare(&self, pass: Rc<Pass>) -> Result<Box<dyn Mixers>> {
        Ok(Box::new(CudaPass { cuda: self.clone(), tables: Tables::upload(self, &pass)?, pass }))
    }
}

impl Mixers for CudaPass {
    fn attention(
        &self,
        shape: &AttentionShape,
        queries: &Tensor,
        history: &History,
        span: Range<usize>,
    ) -> Result<Tensor> {
        attention::attention(self, shape, queries, history, span)
    }

    fn convolve(
        &self,
        shape: &DeltaShape,
        x: &Tensor,
        taps: &Tensor,
        before: &[Option<Tensor>],
    ) -> Result<Tensor> {
        convolution::convolve(self, shape, x, taps, before)
    }

    fn delta_rule(
        &self,
        rule: &DeltaRule,
        inputs: &DeltaInputs,
        before: &[Option<Tensor>],
    ) -> Result<(Tensor, Vec<Option<Tensor>>)> {
        delta::delta_rule(self, rule, inputs, before)
    }
}

fn dense(matrix: &Matrix) -> Result<&Tensor> {
    match matrix {
        Matrix::Dense(tensor) => Ok(tensor),
        _ => bail!("the CUDA ops were given a matrix in a form that they cannot read"),
    }
}
