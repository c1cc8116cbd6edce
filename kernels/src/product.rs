//! The loops around the tiles.
//!
//! A task takes a few strips. For each block it brings one strip's weights into the first-level cache, and every
//! tile of inputs passes over them from the second. So each weight is read from memory once for a whole pass.
//! Sums wait between blocks in the thread's own memory, and the caller gets each while it is still in cache.

use std::cell::RefCell;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::encoding::{BLOCK_COLUMNS, Line, PANEL_ROWS};
use crate::inputs::{Converted, Inputs, Prepared};
use crate::instruction_set::InstructionSet;
use crate::lookahead::{Block, Lookahead};
use crate::packed::{MAX_STRIP_PANELS, Packed};
use crate::steps::{MAX_TASK_PANELS, Step, Work};
use crate::tasks::share_tasks;
use crate::tiles::{Kernel, TILE_TOKENS, Tile, widen_with};

/// Tokens that go through the weights together. One block of their inputs fits the second-level cache.
const ROUND_TOKENS: usize = 48 * TILE_TOKENS;
/// The most memory that a thread keeps from one product to the next.
pub const THREAD_BYTES: usize =
    (MAX_STRIP_PANELS * BLOCK_COLUMNS + MAX_TASK_PANELS * ROUND_TOKENS) * size_of::<Line>();

// These are kept between products, since clearing new ones would cost a sweep of memory each time.
thread_local! {
    static CONVERTED: RefCell<Converted> = RefCell::default();
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct AlignedLine(Line);

#[derive(Default)]
struct Scratch {
    widened: Vec<AlignedLine>,
    /// By strip, then by matrix, then by token.
    sums: Vec<AlignedLine>,
}

/// Neighbouring outputs of a few tokens, from each matrix. Each output of a product is delivered exactly
/// once.
pub struct Outputs<'a, const MATRICES: usize> {
    pub tokens: Range<usize>,
    pub columns: Range<usize>,
    /// Each token has `stride` values. Those beyond its columns mean nothing.
    pub values: [&'a mut [f32]; MATRICES],
    pub stride: usize,
}

/// Where a product's results go. Its methods are called from every thread.
pub trait Sink<const MATRICES: usize>: Sync {
    fn take(&self, outputs: Outputs<MATRICES>);

    /// This is called shortly before `take`, so that the sink can prefetch the memory that it will write.
    fn expect(&self, _tokens: Range<usize>, _columns: Range<usize>) {}

    /// This is called after each finished share of the work, so that the sink can report progress.
    fn tick(&self) {}
}

/// The part of a product that covers at most [`ROUND_TOKENS`] tokens.
struct Round<'a, const MATRICES: usize> {
    set: InstructionSet,
    kernel: Kernel,
    weights: [Packed<'a>; MATRICES],
    inputs: Prepared<'a>,
    tokens: Range<usize>,
    sink: &'a dyn Sink<MATRICES>,
}

/// Computes `inputs · weightsᵀ` on all threads, for one or more matrices of the same shape.
pub fn multiply<const MATRICES: usize>(
    set: InstructionSet,
    inputs: Inputs,
    weights: [Packed; MATRICES],
    sink: &dyn Sink<MATRICES>,
) {
    multiply_with(set, Kernel::of(set, weights[0].shape().encoding), inputs, weights, sink)
}

pub(crate) fn multiply_with<const MATRICES: usize>(
    set: InstructionSet,
    kernel: Kernel,
    inputs: Inputs,
    weights: [Packed; MATRICES],
    sink: &dyn Sink<MATRICES>,
) {
    const { assert!(MATRICES * MAX_STRIP_PANELS <= MAX_TASK_PANELS) };
    let shape = weights[0].shape();
    assert!(shape.width > 0 && weights.iter().all(|other| other.shape() == shape));
    // Rounds are of equal size, since a last round of a few tokens would spend its time waiting for the
    // weights.
    let rounds = inputs.tokens.div_ceil(ROUND_TOKENS).max(1);
    let round_tokens = inputs.tokens.div_ceil(rounds).max(1).next_multiple_of(TILE_TOKENS);
    let mut converted = CONVERTED.take();
    for first in (0..inputs.tokens).step_by(round_tokens) {
        let tokens = first..inputs.tokens.min(first + round_tokens);
        let values = &inputs.values[first * inputs.stride..];
        let inputs = converted.prepare(set, Inputs { values, tokens: tokens.len(), ..inputs }, shape);
        let work = Work {
            tokens: tokens.len(),
            matrices: MATRICES,
            panels: shape.panel_count(),
            strip_panels: kernel.strip_panels,
            blocks: shape.block_count(),
            weight_bytes: MATRICES * shape.bytes(),
        };
        let (tasks, shares) = work.tasks(rayon::current_num_threads());
        let round = Round { set, kernel, weights, inputs, tokens, sink };
        share_tasks(tasks.len(), shares, |claims| {
            let steps = claims.flat_map(|task| work.steps(&tasks[task]));
            SCRATCH.with_borrow_mut(|scratch| round.take_steps(steps, scratch));
        });
    }
    CONVERTED.set(converted);
}

impl<const MATRICES: usize> Round<'_, MATRICES> {
    /// Runs one thread's steps. They continue from one task into the next, so that a task's first weights are
    /// prefetched too.
    fn take_steps(&self, steps: impl Iterator<Item = Step>, scratch: &mut Scratch) {
        scratch.widened.resize(MAX_STRIP_PANELS * BLOCK_COLUMNS, AlignedLine::zeroed());
        scratch.sums.resize(MAX_TASK_PANELS * ROUND_TOKENS, AlignedLine::zeroed());
        let widened = bytemuck::cast_slice_mut(&mut scratch.widened);
        let sums: &mut [f32] = bytemuck::cast_slice_mut(&mut scratch.sums);

        let strip_sums = MATRICES * self.tokens.len() * self.strip_rows();
        let mut steps = steps.peekable();
        while let Some(step) = steps.next() {
            let sums = &mut sums[step.strip * strip_sums..][..strip_sums];
            self.multiply_strip(&step, steps.peek(), widened, sums);
            if step.is_last {
                self.sink.tick();
            }
        }
    }

    /// Adds one block's share to a strip's `sums`.
    fn multiply_strip(&self, step: &Step, next: Option<&Step>, widened: &mut [Line], sums: &mut [f32]) {
        let strip_panels = self.kernel.strip_panels;
        let shape = self.weights[0].shape();
        let stored_stride = shape.panel_lines();
        let stored =
            |step: &Step| &self.weights[step.matrix].panels_from(step.panel)[shape.lines(step.block).start..];
        let mut weights = stored(step);
        let mut panel_stride = stored_stride;
        if shape.encoding.is_narrow_float() {
            for (offset, wide) in widened.chunks_exact_mut(BLOCK_COLUMNS).take(strip_panels).enumerate() {
                let block = self.weights[step.matrix].block(step.panel + offset, step.block);
                widen_with(self.set, shape.encoding, block, wide);
            }
            weights = widened;
            panel_stride = BLOCK_COLUMNS;
        }

        let strip_rows = self.strip_rows();
        let first_column = step.panel * PANEL_ROWS;
        let columns = first_column..shape.height.min(first_column + strip_rows);
        // Some strips only pad the matrix.
        let hands_over = step.is_last && !columns.is_empty();
        let groups = self.inputs.groups(step.block);
        let next_block = Block {
            lines: stored(next.unwrap_or(step)),
            panel_stride: stored_stride,
            panels: strip_panels,
            panel_lines: next.map_or(0, |next| shape.lines(next.block).len()),
        };
        let call_tiles = self.kernel.call_tiles;
        let mut lookahead = Lookahead::new(next_block, step.tiles.len(), groups);
        for index in step.tiles.clone().step_by(call_tiles) {
            let end = step.tiles.end.min(index + call_tiles);
            let rows = index * TILE_TOKENS..self.tokens.len().min(end * TILE_TOKENS);
            let tokens = self.tokens.start + rows.start..self.tokens.start + rows.end;
            let values = self.tile_sums(sums, rows);
            let tile = Tile {
                weights,
                next_weights: next_block.lines.as_ptr(),
                panel_stride,
                inputs: self.inputs.tile(step.block, index),
                groups,
                tokens: tokens.len(),
                output: values[step.matrix].as_mut_ptr(),
                output_stride: strip_rows,
                is_first_block: step.block == 0,
                trickle: lookahead.for_next_tiles(end - index),
            };
            if hands_over {
                self.sink.expect(tokens.clone(), columns.clone());
            }
            // SAFETY: `values` have a row of the strip for each token of the tile, and are this thread's own.
            unsafe { self.kernel.run(&tile) };
            if hands_over {
                self.sink.take(Outputs { tokens, columns: columns.clone(), values, stride: strip_rows });
            }
        }
    }

    fn strip_rows(&self) -> usize {
        self.kernel.strip_panels * PANEL_ROWS
    }

    /// Gives the part of a strip's sums that belongs to some tokens, in each matrix.
    fn tile_sums<'a>(&self, mut sums: &'a mut [f32], rows: Range<usize>) -> [&'a mut [f32]; MATRICES] {
        let strip_rows = self.strip_rows();
        std::array::from_fn(|_| {
            let own;
            (own, sums) = std::mem::take(&mut sums).split_at_mut(self.tokens.len() * strip_rows);
            &mut own[rows.start * strip_rows..rows.end * strip_rows]
        })
    }
}
