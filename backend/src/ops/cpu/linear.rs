//! `x · Wᵀ` for packed weights.
//!
//! A block of one panel is widened into the first-level cache, and every tile of `x` passes over it from
//! the second. So each weight is read from memory and widened once for a whole pass.

use std::ops::Range;

use candle_core::{Result, Tensor, bail};
use pulp::Simd;

use super::buffer::{Output, Rows, borrow_rows, by_rows};
use super::lanes::{LANES, Lanes, Line, prefetch, vectorize};
use super::packed::Packed;
use super::product::{Factors, accumulate};
use super::{for_each_task, task_size};
use crate::progress::Progress;

/// Columns of `x` in a block: 16 KiB of widened weights.
const DEPTH: usize = 256;
/// Rows of `x` in a block: about 256 KiB of inputs.
const HEIGHT: usize = 264;
/// Panels that share one fetch of a block of `x`.
const MAX_PANELS: usize = 8;

pub fn linear(x: &Tensor, weights: &Packed, progress: &Progress) -> Result<Tensor> {
    let (height, width) = x.dims2()?;
    if width != weights.width {
        bail!("a product of {width} columns with a matrix of {}", weights.width);
    }
    borrow_rows!(x = x);
    let output = Output::new(height, weights.height);
    let task_panels = task_size(weights.panel_count(), MAX_PANELS);
    for first_row in (0..height).step_by(HEIGHT) {
        let rows = first_row..height.min(first_row + HEIGHT);
        let tiles = vectorize!(|lanes| tiles(x, rows.clone(), lanes.tile_rows()))?;
        borrow_rows!(tiles = &tiles);
        for_each_task(
            weights.panel_count().div_ceil(task_panels),
            || (vec![Line::ZERO; DEPTH], vec![Line::ZERO; task_panels * rows.len()]),
            |(widened, sums), task| {
                let panels = task * task_panels..weights.panel_count().min((task + 1) * task_panels);
                let sums = &mut sums[..panels.len() * rows.len()];
                sums.fill(Line::ZERO);
                vectorize!(|lanes| multiply(lanes, tiles, weights, panels.clone(), widened, sums));
                for (offset, row) in rows.clone().enumerate() {
                    for (panel, sums) in panels.clone().zip(sums.chunks_exact(rows.len())) {
                        let column = panel * LANES;
                        // The rows are too far apart for the processor to see the pattern.
                        output.prefetch(row + 4, column);
                        // SAFETY: each panel's columns belong to one task.
                        unsafe {
                            match weights.height - column {
                                LANES.. => output.write(row, column, &sums[offset][..]),
                                rest => output.write(row, column, &sums[offset][..rest]),
                            }
                        }
                    }
                }
                progress.tick();
            },
        );
    }
    // SAFETY: the blocks cover every row, and the tasks every column.
    unsafe { output.finish() }
}

/// Interleaves each `tile_rows` rows, so that the kernel reads one stream.
fn tiles(x: Rows, rows: Range<usize>, tile_rows: usize) -> Result<Tensor> {
    by_rows(rows.len().div_ceil(tile_rows), tile_rows * x.width, |tile, values| {
        for (offset, row) in rows.clone().skip(tile * tile_rows).take(tile_rows).enumerate() {
            for (column, &value) in values.chunks_exact_mut(tile_rows).zip(x.row(row)) {
                column[offset] = value;
            }
        }
    })
}

#[inline(always)]
fn multiply<S: Simd, const N: usize>(
    lanes: Lanes<S, N>,
    tiles: Rows,
    weights: &Packed,
    panels: Range<usize>,
    widened: &mut [Line],
    sums: &mut [Line],
) {
    let height = sums.len() / panels.len();
    let tile_rows = lanes.tile_rows();
    for first in (0..weights.width).step_by(DEPTH) {
        let depth = DEPTH.min(weights.width - first);
        for (panel, sums) in panels.clone().zip(sums.chunks_exact_mut(height)) {
            weights.widen(weights.block(panel, first, depth), widened);
            let next = match panel + 1 {
                next if next < panels.end => weights.block(next, first, depth),
                _ if first + depth < weights.width => weights.block(panels.start, first + depth, DEPTH),
                _ => &[],
            };
            // The next block arrives from memory a little with each tile.
            let mut ahead = next.chunks(next.len().div_ceil(height.div_ceil(tile_rows)).max(1));
            for (tile, sums) in sums.chunks_mut(tile_rows).enumerate() {
                for words in ahead.next().unwrap_or_default() {
                    prefetch(words);
                }
                let values = &tiles.row(tile)[first * tile_rows..];
                accumulate(
                    lanes,
                    Factors { values, row_stride: 1, depth_stride: tile_rows },
                    &widened[..depth],
                    sums,
                );
            }
        }
    }
}
