//! The loops around the tiles.
//!
//! A task takes a few strips. For each block it brings one strip's weights into the first-level cache, and every
//! tile of inputs passes over them from the second. So each weight is read from memory once for a whole pass.
//! Sums wait between blocks in the thread's own memory, and the caller gets each while it is still in cache.

use std::cell::RefCell;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::encoding::{BLOCK_COLUMNS, Line, PANEL_ROWS};
use crate::inputs::{Arranged, Inputs};
use crate::instruction_set::InstructionSet;
use crate::lookahead::Lookahead;
use crate::packed::{MAX_STRIP_PANELS, Packed};
use crate::tasks::for_each_task;
use crate::tiles::{Kernel, TILE_TOKENS, Tile, group_count, widen_with};

/// Tokens that go through the weights together. One block of their inputs fits the second-level cache.
const ROUND_TOKENS: usize = 48 * TILE_TOKENS;
/// Panels that share one fetch of a block of inputs. Their sums must fit the second-level cache too.
const MAX_TASK_PANELS: usize = 8;
/// The most memory that a thread keeps from one product to the next.
pub const THREAD_BYTES: usize =
    (MAX_STRIP_PANELS * BLOCK_COLUMNS + MAX_TASK_PANELS * ROUND_TOKENS) * size_of::<Line>();

// These are kept between products, since clearing new ones would cost a sweep of memory each time.
thread_local! {
    static ARRANGED: RefCell<Arranged> = RefCell::default();
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct AlignedLine(Line);

#[derive(Default)]
struct Scratch {
    widened: Vec<AlignedLine>,
    /// By strip, then by token.
    sums: Vec<AlignedLine>,
}

/// Neighbouring outputs of one token, from each matrix. Each output of a product is in exactly one.
pub struct Outputs<'a, const MATRICES: usize> {
    pub token: usize,
    pub first_column: usize,
    pub values: [&'a mut [f32]; MATRICES],
}

/// Where a product's results go. Its methods are called from every thread.
pub trait Sink<const MATRICES: usize>: Sync {
    fn take(&self, outputs: Outputs<MATRICES>);

    /// Called a little before `take` is, so that the memory which it will touch can be asked for.
    fn expect(&self, _tokens: Range<usize>, _columns: Range<usize>) {}

    /// Called after each finished share of the work.
    fn tick(&self) {}
}

/// Some tokens of a product.
struct Round<'a, const MATRICES: usize> {
    set: InstructionSet,
    kernel: Kernel,
    weights: [Packed<'a>; MATRICES],
    inputs: &'a Arranged,
    tokens: Range<usize>,
    sink: &'a dyn Sink<MATRICES>,
}

/// One block of one strip of one matrix.
#[derive(Clone, Copy)]
struct Step {
    matrix: usize,
    panel: usize,
    block: usize,
}

/// `inputs · weightsᵀ` on all threads, for matrices of one shape side by side.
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
    let tasks = share_out(shape.panel_count(), kernel.strip_panels, MATRICES);
    // Rounds are of even size, since a few tokens by themselves would wait for the weights.
    let rounds = inputs.tokens.div_ceil(ROUND_TOKENS).max(1);
    let round_tokens = inputs.tokens.div_ceil(rounds).max(1).next_multiple_of(TILE_TOKENS);
    let mut arranged = ARRANGED.take();
    for first in (0..inputs.tokens).step_by(round_tokens) {
        let tokens = first..inputs.tokens.min(first + round_tokens);
        let values = &inputs.values[first * inputs.stride..];
        arranged.fill(set, Inputs { values, tokens: tokens.len(), ..inputs }, shape);
        let round = Round { set, kernel, weights, inputs: &arranged, tokens, sink };
        for_each_task(
            tasks.len(),
            || (),
            |(), task| {
                SCRATCH.with_borrow_mut(|scratch| round.multiply_panels(tasks[task].clone(), scratch));
                sink.tick();
            },
        );
    }
    ARRANGED.set(arranged);
}

/// Tasks shrink towards the end, so that the threads finish together.
fn share_out(panels: usize, strip_panels: usize, matrices: usize) -> Vec<Range<usize>> {
    let mut tasks = Vec::new();
    let mut first = 0;
    while first < panels {
        let fair = (panels - first) / (2 * rayon::current_num_threads());
        let count = fair.clamp(1, MAX_TASK_PANELS / matrices).next_multiple_of(strip_panels);
        tasks.push(first..first + count);
        first += count;
    }
    tasks
}

impl<const MATRICES: usize> Round<'_, MATRICES> {
    fn multiply_panels(&self, panels: Range<usize>, scratch: &mut Scratch) {
        let strip_panels = self.kernel.strip_panels;
        scratch.widened.resize(MAX_STRIP_PANELS * BLOCK_COLUMNS, AlignedLine::zeroed());
        scratch.sums.resize(MAX_TASK_PANELS * ROUND_TOKENS, AlignedLine::zeroed());
        let widened = bytemuck::cast_slice_mut(&mut scratch.widened);
        let sums: &mut [f32] = bytemuck::cast_slice_mut(&mut scratch.sums);

        let strips = panels.clone().step_by(strip_panels);
        let blocks = 0..self.weights[0].shape().block_count();
        let of_strip = |panel, block| (0..MATRICES).map(move |matrix| Step { matrix, panel, block });
        let of_block = |block| strips.clone().flat_map(move |panel| of_strip(panel, block));
        let mut steps = blocks.flat_map(of_block).peekable();
        let panel_sums = MATRICES * self.tokens.len() * PANEL_ROWS;
        while let Some(step) = steps.next() {
            let sums = &mut sums[(step.panel - panels.start) * panel_sums..][..strip_panels * panel_sums];
            self.multiply_strip(step, steps.peek().copied(), widened, sums);
        }
    }

    /// Adds one block's share to a strip's `sums`, which are by token and then by matrix.
    fn multiply_strip(&self, step: Step, next: Option<Step>, widened: &mut [Line], sums: &mut [f32]) {
        let strip_panels = self.kernel.strip_panels;
        let shape = self.weights[0].shape();
        let stored_stride = shape.panel_lines();
        let stored =
            |step: Step| &self.weights[step.matrix].panels_from(step.panel)[shape.lines(step.block).start..];
        let mut weights = stored(step);
        let mut panel_stride = stored_stride;
        if !shape.encoding.is_integer() {
            for (offset, wide) in widened.chunks_exact_mut(BLOCK_COLUMNS).take(strip_panels).enumerate() {
                let block = self.weights[step.matrix].block(step.panel + offset, step.block);
                widen_with(self.set, shape.encoding, block, wide);
            }
            weights = widened;
            panel_stride = BLOCK_COLUMNS;
        }

        let strip_rows = strip_panels * PANEL_ROWS;
        let token_sums = MATRICES * strip_rows;
        let groups = group_count(shape.encoding, shape.columns(step.block).len());
        let is_last = step.matrix + 1 == MATRICES && step.block + 1 == shape.block_count();
        let lookahead = Lookahead {
            lines: stored(next.unwrap_or(step)),
            panel_stride: stored_stride,
            panels: strip_panels,
            block_lines: next.map_or(0, |next| shape.lines(next.block).len()),
            tiles: self.tokens.len().div_ceil(TILE_TOKENS),
            groups,
        };
        for (index, sums) in sums.chunks_mut(TILE_TOKENS * token_sums).enumerate() {
            let (inputs, scales) = self.inputs.tile(step.block, index);
            let tile = Tile {
                weights,
                panel_stride,
                inputs: &inputs[..groups],
                scales,
                tokens: TILE_TOKENS.min(self.tokens.len() - index * TILE_TOKENS),
                output: sums[step.matrix * strip_rows..].as_mut_ptr(),
                output_stride: token_sums,
                is_first_block: step.block == 0,
                trickle: lookahead.for_tile(index),
            };
            if is_last {
                let (first_token, first_column) =
                    (self.tokens.start + index * TILE_TOKENS, step.panel * PANEL_ROWS);
                self.sink
                    .expect(first_token..first_token + tile.tokens, first_column..first_column + strip_rows);
            }
            // SAFETY: `sums` has a row of the strip for each token of the tile, and is borrowed by this task alone.
            unsafe { self.kernel.run(&tile) };
            if is_last {
                self.hand_over(index * TILE_TOKENS, step.panel * PANEL_ROWS, sums);
            }
        }
    }

    /// Gives the sink a finished tile, without the rows that only pad the matrix.
    fn hand_over(&self, first_token: usize, first_column: usize, sums: &mut [f32]) {
        let strip_rows = self.kernel.strip_panels * PANEL_ROWS;
        let count = strip_rows.min(self.weights[0].shape().height.saturating_sub(first_column));
        if count == 0 {
            return;
        }
        for (token, sums) in (self.tokens.start + first_token..).zip(sums.chunks_mut(MATRICES * strip_rows)) {
            let mut rest = sums;
            let values = std::array::from_fn(|_| {
                let own;
                (own, rest) = std::mem::take(&mut rest).split_at_mut(strip_rows);
                &mut own[..count]
            });
            self.sink.take(Outputs { token, first_column, values });
        }
    }
}
