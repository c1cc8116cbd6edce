//! The loops around the tiles.
//!
//! A task takes a few strips. For each block it brings one strip's weights into the first-level cache, and every
//! tile of inputs passes over them from the second. So each weight is read from memory once for a whole pass.

use std::cell::RefCell;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::encoding::{BLOCK_COLUMNS, Line, PANEL_ROWS};
use crate::inputs::{Arranged, Inputs};
use crate::instruction_set::InstructionSet;
use crate::packed::{MAX_STRIP_PANELS, Packed};
use crate::tasks::for_each_task;
use crate::tiles::{Kernel, TILE_TOKENS, Tile, group_count, prefetch};
use crate::widen::widen;

/// Tokens that go through the weights together. One block of their inputs fits the second-level cache.
const ROUND_TOKENS: usize = 48 * TILE_TOKENS;
/// Panels that share one fetch of a block of inputs. Their outputs must fit the second-level cache too.
const MAX_TASK_PANELS: usize = 8;
/// Processors with the widest strips have a larger cache.
const MAX_WIDE_TASK_PANELS: usize = 16;

// These are kept between products, since clearing new ones would cost a sweep of memory each time.
thread_local! {
    static ARRANGED: RefCell<Arranged> = RefCell::default();
    static WIDENED: RefCell<Vec<AlignedLine>> = RefCell::default();
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct AlignedLine(Line);

/// A row for each token. Rows are padded, so that they begin on cache lines and do not share cache sets.
pub struct Product {
    pub values: Vec<f32>,
    /// Where the first row begins.
    pub start: usize,
    pub stride: usize,
}

/// Some tokens of a product, and where their results go.
struct Round<'a> {
    set: InstructionSet,
    kernel: Kernel,
    weights: Packed<'a>,
    inputs: &'a Arranged,
    tokens: usize,
    output: *mut f32,
    stride: usize,
}

// SAFETY: tasks write through `output` only to their own panels' columns.
unsafe impl Sync for Round<'_> {}

impl Product {
    /// With the padding that follows it.
    pub fn row(&self, token: usize) -> &[f32] {
        &self.values[self.start + token * self.stride..][..self.stride]
    }
}

/// `inputs · weightsᵀ` on all threads. `on_progress` is called after each finished share of the work.
pub fn multiply(
    set: InstructionSet,
    inputs: Inputs,
    weights: Packed,
    on_progress: &(dyn Fn() + Sync),
) -> Product {
    multiply_with(set, Kernel::of(set, weights.shape().encoding), inputs, weights, on_progress)
}

pub(crate) fn multiply_with(
    set: InstructionSet,
    kernel: Kernel,
    inputs: Inputs,
    weights: Packed,
    on_progress: &(dyn Fn() + Sync),
) -> Product {
    let shape = weights.shape();
    assert!(shape.width > 0);
    let columns = shape.panel_count() * PANEL_ROWS;
    let stride = columns + PANEL_ROWS;
    let mut values = Vec::<f32>::with_capacity(PANEL_ROWS + inputs.tokens * stride);
    let start = values.as_ptr().addr().wrapping_neg() % size_of::<Line>() / size_of::<f32>();
    values.resize(start, 0.0);
    let unwritten = &mut values.spare_capacity_mut()[..inputs.tokens * stride];

    let tasks = share_out(shape.panel_count(), kernel.strip_panels);
    let mut arranged = ARRANGED.take();
    for (round, rows) in unwritten.chunks_mut(ROUND_TOKENS * stride).enumerate() {
        for row in rows.chunks_exact_mut(stride) {
            row[columns..].fill(std::mem::MaybeUninit::new(0.0));
        }
        let tokens = rows.len() / stride;
        let values = &inputs.values[round * ROUND_TOKENS * inputs.stride..];
        arranged.fill(set, Inputs { values, tokens, ..inputs }, shape);
        let output = rows.as_mut_ptr().cast();
        let round = Round { set, kernel, weights, inputs: &arranged, tokens, output, stride };
        for_each_task(
            tasks.len(),
            || (),
            |(), task| {
                WIDENED.with_borrow_mut(|widened| {
                    widened.resize(MAX_STRIP_PANELS * BLOCK_COLUMNS, AlignedLine::zeroed());
                    round.multiply_panels(tasks[task].clone(), bytemuck::cast_slice_mut(widened));
                });
                on_progress();
            },
        );
    }
    ARRANGED.set(arranged);
    // SAFETY: the rounds cover every row, their tasks every panel's columns, and the rest was zeroed above.
    unsafe { values.set_len(start + inputs.tokens * stride) };
    Product { values, start, stride }
}

/// Tasks shrink towards the end, so that the threads finish together.
fn share_out(panels: usize, strip_panels: usize) -> Vec<Range<usize>> {
    let most = if strip_panels == MAX_STRIP_PANELS { MAX_WIDE_TASK_PANELS } else { MAX_TASK_PANELS };
    let mut tasks = Vec::new();
    let mut first = 0;
    while first < panels {
        let fair = (panels - first) / (2 * rayon::current_num_threads());
        let count = fair.clamp(1, most).next_multiple_of(strip_panels);
        tasks.push(first..first + count);
        first += count;
    }
    tasks
}

impl Round<'_> {
    fn multiply_panels(&self, panels: Range<usize>, widened: &mut [Line]) {
        let strips = panels.step_by(self.kernel.strip_panels);
        let blocks = 0..self.weights.shape().block_count();
        let mut steps = blocks.flat_map(|block| strips.clone().map(move |panel| (panel, block))).peekable();
        while let Some((panel, block)) = steps.next() {
            self.multiply_strip(panel, block, steps.peek().copied(), widened);
        }
    }

    /// Adds one block's share to the outputs of the strip that begins at `panel`. `next` is the pair that follows.
    fn multiply_strip(&self, panel: usize, block: usize, next: Option<(usize, usize)>, widened: &mut [Line]) {
        let strip_panels = self.kernel.strip_panels;
        let shape = self.weights.shape();
        let mut weights = &self.weights.panels_from(panel)[shape.lines(block).start..];
        let mut panel_stride = shape.panel_lines();
        if !shape.encoding.is_integer() {
            for (offset, wide) in widened.chunks_exact_mut(BLOCK_COLUMNS).take(strip_panels).enumerate() {
                let stored = self.weights.block(panel + offset, block);
                self.set.run(
                    #[inline(always)]
                    || widen(shape.encoding, stored, wide),
                );
            }
            weights = widened;
            panel_stride = BLOCK_COLUMNS;
        }

        let tiles = self.tokens.div_ceil(TILE_TOKENS);
        let groups = group_count(shape.encoding, shape.columns(block).len());
        // The next block arrives from memory a little with each tile.
        let ahead = next
            .map_or(&[][..], |(panel, block)| &self.weights.panels_from(panel)[shape.lines(block).start..]);
        let ahead_lines = next.map_or(0, |(_, block)| shape.lines(block).len());
        let lines_per_tile = ahead_lines.div_ceil(tiles);
        let stored_stride = shape.panel_lines();
        for tile in 0..tiles {
            let output = self.output.wrapping_add(tile * TILE_TOKENS * self.stride + panel * PANEL_ROWS);
            for offset in 0..strip_panels {
                for line in tile * lines_per_tile..ahead_lines.min((tile + 1) * lines_per_tile) {
                    prefetch(ahead.as_ptr().wrapping_add(offset * stored_stride + line));
                }
                // The rows of the output are too far apart for the processor to see the pattern.
                for token in TILE_TOKENS..2 * TILE_TOKENS {
                    prefetch(output.wrapping_add(token * self.stride + offset * PANEL_ROWS));
                }
            }
            let (inputs, scales) = self.inputs.tile(block, tile);
            let tile = Tile {
                weights,
                panel_stride,
                inputs: &inputs[..groups],
                scales,
                tokens: TILE_TOKENS.min(self.tokens - tile * TILE_TOKENS),
                output,
                output_stride: self.stride,
                is_first_block: block == 0,
            };
            // SAFETY: these rows and columns are inside the output and belong to this task alone. Blocks go in
            // order, so the first has written them before a later one reads them.
            unsafe { self.kernel.run(&tile) };
        }
    }
}
