//! The ops, tuned for CPUs.
//!
//! **A token's result never depends on what else is in the pass.** Every sum runs in an order fixed by
//! the model and the token's position alone: vector lanes hold different outputs, never shares of one
//! token's product, and no sum is split between threads.

mod activation;
mod attention;
mod buffer;
mod choice;
mod convolution;
mod delta;
mod heap;
mod lanes;
mod packed;
mod peak;
mod product;
mod rowwise;
mod store;

use std::cell::OnceCell;
use std::ops::Range;
use std::rc::Rc;

use candle_core::{Device, Result, Tensor, bail};
use gavel_kernels::InstructionSet;
use gavel_protocol::link::Precision;

pub use choice::{Use, check_kernels, chosen_instruction_set, packed_bytes};
pub use heap::{keep_freed_memory, release_freed_memory, share_heaps};
pub use packed::Packed;
pub use peak::fma_peak;
pub use store::WeightStore;

use super::{
    Activation, Angles, AttentionShape, DeltaInputs, DeltaRule, DeltaShape, History, Loading, Matrix, Mixers,
    Norm, Ops, Pass, Then, affine_in_steps,
};
use crate::progress::Progress;
use crate::weights::Stored;
use buffer::{Borrowed, borrow_rows};
use packed::Terms;

#[derive(Default)]
pub struct Cpu {
    pub set: InstructionSet,
    pub precision: Precision,
    /// Unless one is set before the first weights are loaded, the ops make their own.
    pub store: Rc<OnceCell<WeightStore>>,
    pub progress: Progress,
}

struct CpuPass {
    set: InstructionSet,
    pass: Rc<Pass>,
    progress: Progress,
}

impl Cpu {
    pub fn with(set: InstructionSet, precision: Precision) -> Self {
        Self { set, precision, ..Self::default() }
    }

    fn load<'a>(&self, runs: impl Iterator<Item = &'a [Stored]>, usage: Use) -> Result<Matrix> {
        let store = match self.store.get() {
            Some(store) => store,
            None => {
                let own = WeightStore::private()?;
                self.store.get_or_init(|| own)
            }
        };
        let load = |run: &[Stored]| {
            Packed::load(
                self.set,
                run,
                choice::encoding(self.precision, choice::held_exactly(run), usage),
                store,
            )
        };
        Ok(Matrix::Packed(runs.map(load).collect::<Result<_>>()?))
    }

    fn multiply(&self, x: &Tensor, matrix: &Packed) -> Result<Tensor> {
        Packed::multiply(self.set, x, [matrix], Terms::default(), &self.progress, |_| ())
    }
}

impl Loading for Cpu {
    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn matrix(&self, stack: &[Stored]) -> Result<Matrix> {
        self.load(Stored::runs(stack), Use::Product)
    }

    fn table(&self, stored: &Stored) -> Result<Matrix> {
        self.load([stored].into_iter().map(std::slice::from_ref), Use::Table)
    }

    fn gated_matrix(&self, gate: &Stored, value: &Stored) -> Result<Matrix> {
        self.load([gate, value].into_iter().map(std::slice::from_ref), Use::Product)
    }
}

impl Ops for Cpu {
    fn rows(&self, matrix: &Matrix, rows: &[u32]) -> Result<Tensor> {
        match packed(matrix)? {
            [table] => table.gather(rows),
            _ => bail!("rows were looked up in a matrix that is FP8 only in part"),
        }
    }

    fn linear(&self, x: &Tensor, matrix: &Matrix) -> Result<Tensor> {
        match packed(matrix)? {
            [whole] => self.multiply(x, whole),
            // Unless its parts are contiguous, `cat` gives a transposed tensor.
            runs => Tensor::cat(
                &runs.iter().map(|run| self.multiply(x, run)?.contiguous()).collect::<Result<Vec<_>>>()?,
                1,
            ),
        }
    }

    fn add_linear(&self, residual: Tensor, x: &Tensor, matrix: &Matrix) -> Result<Tensor> {
        let [whole] = packed(matrix)? else { return self.add(&residual, &self.linear(x, matrix)?, 1.0) };
        borrow_rows!(residual = &residual);
        Packed::multiply(
            self.set,
            x,
            [whole],
            Terms { bias: None, residual: Some(residual) },
            &self.progress,
            |_| (),
        )
    }

    fn gated_linear(&self, x: &Tensor, matrix: &Matrix, activation: Activation) -> Result<Tensor> {
        let [gate, value] = packed(matrix)? else { bail!("the matrix was not loaded as a gated one") };
        if gate.shape() != value.shape() {
            return self.gate(&self.multiply(x, gate)?, &self.multiply(x, value)?, activation);
        }
        let set = self.set;
        Packed::multiply(set, x, [gate, value], Terms::default(), &self.progress, |outputs| {
            let [gate, value] = &mut outputs.values;
            rowwise::gate_in_place(set, gate, value, activation);
        })
    }

    fn affine(&self, x: &Tensor, matrix: &Matrix, bias: &Tensor, then: Then) -> Result<Tensor> {
        let [whole] = packed(matrix)? else { return affine_in_steps(self, x, matrix, bias, then) };
        let (residual, activation) = match then {
            Then::Keep => (None, None),
            Then::Activate(activation) => (None, Some(activation)),
            Then::AddTo(residual) => (Some(Borrowed::new(residual)?), None),
        };
        let residual = residual.as_ref().map(Borrowed::rows).transpose()?;
        borrow_rows!(bias = bias);
        let set = self.set;
        Packed::multiply(
            set,
            x,
            [whole],
            Terms { bias: Some(bias.row(0)), residual },
            &self.progress,
            |outputs| {
                if let Some(activation) = activation {
                    activation::activate_in_place(set, outputs.values[0], activation);
                }
            },
        )
    }

    fn activate(&self, x: &Tensor, activation: Activation) -> Result<Tensor> {
        rowwise::activate(self.set, x, activation)
    }

    fn sum_rows(&self, x: &Tensor, spans: &[Range<usize>]) -> Result<Tensor> {
        rowwise::sum_rows(self.set, x, spans)
    }

    fn add(&self, residual: &Tensor, update: &Tensor, scale: f32) -> Result<Tensor> {
        rowwise::add(self.set, residual, update, scale)
    }

    fn gate(&self, gate: &Tensor, value: &Tensor, activation: Activation) -> Result<Tensor> {
        rowwise::gate(self.set, gate, value, activation)
    }

    fn heads(
        &self,
        x: &Tensor,
        head_size: usize,
        norm: Option<&Norm>,
        angles: Option<&Angles>,
    ) -> Result<Tensor> {
        rowwise::heads(self.set, x, head_size, norm, angles)
    }

    fn gated_norm(&self, x: &Tensor, norm: &Norm, gate: &Tensor) -> Result<Tensor> {
        rowwise::gated_norm(self.set, x, norm, gate)
    }

    fn prepare(&self, pass: Rc<Pass>) -> Result<Box<dyn Mixers>> {
        Ok(Box::new(CpuPass { set: self.set, pass, progress: self.progress.clone() }))
    }
}

impl Mixers for CpuPass {
    fn attention(
        &self,
        shape: &AttentionShape,
        queries: &Tensor,
        history: &History,
        span: Range<usize>,
    ) -> Result<Tensor> {
        attention::attention(self.set, &self.pass, shape, queries, history, span, &self.progress)
    }

    fn convolve(
        &self,
        shape: &DeltaShape,
        x: &Tensor,
        taps: &Tensor,
        before: &[Option<Tensor>],
    ) -> Result<Tensor> {
        convolution::convolve(self.set, &self.pass, shape, x, taps, before)
    }

    fn delta_rule(
        &self,
        rule: &DeltaRule,
        inputs: &DeltaInputs,
        before: &[Option<Tensor>],
    ) -> Result<(Tensor, Vec<Option<Tensor>>)> {
        delta::delta_rule(self.set, &self.pass, rule, inputs, before, &self.progress)
    }
}

fn packed(matrix: &Matrix) -> Result<&[Packed]> {
    match matrix {
        Matrix::Packed(packed) => Ok(packed),
        _ => bail!("the CPU ops were given a matrix that they did not pack"),
    }
}
