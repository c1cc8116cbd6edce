//! The ops, tuned for CPUs.
//!
//! **A token's result never depends on what else is in the pass.** Every sum runs in an order fixed by
//! the model and the token's position alone: vector lanes hold different outputs, never parts of one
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

use candle_core::{Device, Result, Tensor, bail};
use rayon::prelude::*;

pub use heap::{keep_freed_memory, release_freed_memory};
pub use lanes::instruction_set;
pub use packed::Packed;
pub use peak::fma_peak;

use super::{
    Activation, Angles, AttentionShape, DeltaInputs, DeltaRule, KeysAndValues, Matrix, Norm, Ops, Pass,
};
use crate::checkpoint::Stored;
use crate::progress;

pub struct Cpu;

impl Ops for Cpu {
    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn matrix(&self, parts: &[Stored]) -> Result<Matrix> {
        Packed::load(parts).map(Matrix::Packed)
    }

    fn rows(&self, matrix: &Matrix, rows: &[u32]) -> Result<Tensor> {
        packed(matrix)?.gather(rows)
    }

    fn linear(&self, x: &Tensor, matrix: &Matrix) -> Result<Tensor> {
        linear::linear(x, packed(matrix)?)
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

    fn attention(
        &self,
        pass: &Pass,
        shape: &AttentionShape,
        queries: &Tensor,
        present: &KeysAndValues,
        past: &[Option<KeysAndValues>],
    ) -> Result<Tensor> {
        attention::attention(pass, shape, queries, present, past)
    }

    fn convolve(&self, pass: &Pass, x: &Tensor, taps: &Tensor, before: &[Option<Tensor>]) -> Result<Tensor> {
        convolution::convolve(pass, x, taps, before)
    }

    fn delta_rule(
        &self,
        pass: &Pass,
        rule: &DeltaRule,
        inputs: &DeltaInputs,
        before: &[Option<Tensor>],
    ) -> Result<(Tensor, Vec<Option<Tensor>>)> {
        delta::delta_rule(pass, rule, inputs, before)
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
/// Threads take the next task as they come free, so a slow core holds nobody up. The device thread is
/// one of them, and reports progress between its tasks.
fn for_each_task<S>(count: usize, scratch: impl Fn() -> S + Sync, task: impl Fn(&mut S, usize) + Sync) {
    use std::sync::atomic::{AtomicUsize, Ordering};
    let next = AtomicUsize::new(0);
    (0..count.min(rayon::current_num_threads())).into_par_iter().with_max_len(1).for_each(|_| {
        let mut own = None;
        for index in
            std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|&index| index < count)
        {
            task(own.get_or_insert_with(&scratch), index);
            progress::beat();
        }
    });
}

/// How much of `total` to give one task so that every thread gets several, and at most `most`.
fn task_size(total: usize, most: usize) -> usize {
    (total / (8 * rayon::current_num_threads())).clamp(1, most)
}
