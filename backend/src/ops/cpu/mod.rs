//! The ops, tuned for CPUs.
//!
//! **A token's result never depends on what else is in the pass.** Every sum runs in an order fixed by
//! the model and the token's position alone: vector lanes hold different outputs, never shares of one
//! token's product, and no sum is split between threads.

mod attention;
mod buffer;
mod convolution;
mod delta;
mod heap;
mod lanes;
mod linear;
mod packed;
mod peak;
mod product;
mod rowwise;

use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering};

use candle_core::{Device, Result, Tensor, bail};
use rayon::prelude::*;

pub use heap::{keep_freed_memory, release_freed_memory};
pub use lanes::instruction_set;
pub use packed::Packed;
pub use peak::fma_peak;

use super::{
    Activation, Angles, AttentionShape, DeltaInputs, DeltaRule, History, Matrix, Mixers, Norm, Ops, Pass,
};
use crate::progress::Progress;
use crate::weights::Stored;

#[derive(Default)]
pub struct Cpu {
    pub progress: Progress,
}

struct CpuPass {
    pass: Rc<Pass>,
    progress: Progress,
}

impl Ops for Cpu {
    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn matrix(&self, stack: &[Stored]) -> Result<Matrix> {
        Packed::load(stack).map(Matrix::Packed)
    }

    fn rows(&self, matrix: &Matrix, rows: &[u32]) -> Result<Tensor> {
        packed(matrix)?.gather(rows)
    }

    fn linear(&self, x: &Tensor, matrix: &Matrix) -> Result<Tensor> {
        linear::linear(x, packed(matrix)?, &self.progress)
    }

    fn add(&self, residual: &Tensor, update: &Tensor, scale: f32) -> Result<Tensor> {
        rowwise::add(residual, update, scale)
    }

    fn gate(&self, gate: &Tensor, value: &Tensor, activation: Activation) -> Result<Tensor> {
        rowwise::gate(gate, value, activation)
    }

    fn heads(
        &self,
        x: &Tensor,
        head_size: usize,
        norm: Option<&Norm>,
        angles: Option<&Angles>,
    ) -> Result<Tensor> {
        rowwise::heads(x, head_size, norm, angles)
    }

    fn prepare(&self, pass: Rc<Pass>) -> Result<Box<dyn Mixers>> {
        Ok(Box::new(CpuPass { pass, progress: self.progress.clone() }))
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
        attention::attention(&self.pass, shape, queries, history, span, &self.progress)
    }

    fn convolve(&self, x: &Tensor, taps: &Tensor, before: &[Option<Tensor>]) -> Result<Tensor> {
        convolution::convolve(&self.pass, x, taps, before)
    }

    fn delta_rule(
        &self,
        rule: &DeltaRule,
        inputs: &DeltaInputs,
        before: &[Option<Tensor>],
    ) -> Result<(Tensor, Vec<Option<Tensor>>)> {
        delta::delta_rule(&self.pass, rule, inputs, before, &self.progress)
    }
}

fn packed(matrix: &Matrix) -> Result<&Packed> {
    match matrix {
        Matrix::Packed(packed) => Ok(packed),
        Matrix::Dense(_) => bail!("the CPU ops were given a matrix that they did not pack"),
    }
}

/// Runs tasks `0..count` on all threads, each thread with a scratch value of its own.
///
/// Threads take the next task as they come free, so a slow core holds nobody up.
fn for_each_task<S>(count: usize, scratch: impl Fn() -> S + Sync, task: impl Fn(&mut S, usize) + Sync) {
    let next = AtomicUsize::new(0);
    (0..count.min(rayon::current_num_threads())).into_par_iter().with_max_len(1).for_each(|_| {
        let mut own = None;
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            if index >= count {
                return;
            }
            task(own.get_or_insert_with(&scratch), index);
        }
    });
}

/// How much of `total` to give one task so that every thread gets several, and at most `most`.
fn task_size(total: usize, most: usize) -> usize {
    (total / (8 * rayon::current_num_threads())).clamp(1, most)
}
