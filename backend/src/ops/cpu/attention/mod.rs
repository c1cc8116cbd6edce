//! Attention over a piece's ancestors, a block of keys at a time, with a running softmax.
//!
//! Each lane is one query, so softmax needs no sum across lanes. Blocks are aligned to positions in the
//! prompt and a hidden key adds exactly zero, so a query's result is the same however its prompt was cut.

mod block;
mod queries;

use std::ops::Range;

use candle_core::{Result, Tensor, bail};
use gavel_kernels::{InstructionSet, for_each_task, prefetch_to_write};

use super::buffer::{Borrowed, Output, borrow_rows};
use super::lanes::{LANES, vectorize};
use crate::ops::{AttentionShape, History, Pass, Place};
use crate::progress::Progress;
use block::{Block, KEY_BLOCK, ROWS_AHEAD, Source, prefetch_all};
use queries::{Queries, attend_together};

/// Lines of queries that share one copy of a block.
const MAX_LINES: usize = 12;

pub fn attention(
    set: InstructionSet,
    pass: &Pass,
    shape: &AttentionShape,
    queries: &Tensor,
    history: &History,
    span: Range<usize>,
    progress: &Progress,
) -> Result<Tensor> {
    history.check(pass, shape, &span)?;
    let History { present, past } = history;
    borrow_rows!(queries = queries, keys = &present.keys, values = &present.values);
    let past_keys = Borrowed::each(past.iter().map(|past| past.as_ref().map(|past| &past.keys)))?;
    let past_values = Borrowed::each(past.iter().map(|past| past.as_ref().map(|past| &past.values)))?;
    let past_keys = Borrowed::rows_of_each(&past_keys)?;
    let past_values = Borrowed::rows_of_each(&past_values)?;

    let group = shape.heads / shape.kv_heads;
    let size = shape.head_size;
    // Every thread should get several tasks.
    let fair_lines = span.len() * shape.heads / LANES / (8 * rayon::current_num_threads());
    let task_queries = LANES * fair_lines.next_multiple_of(2).clamp(2, MAX_LINES);
    let mut sources = Vec::with_capacity(pass.pieces().len());
    let mut tasks = Vec::with_capacity(pass.pieces().len() * shape.kv_heads);
    for (index, piece) in pass.pieces().iter().enumerate() {
        let mut own_sources = Vec::new();
        for run in pass.runs(index, shape.visible(piece, piece.position).start) {
            let positions = run.positions;
            own_sources.push(match run.place {
                Place::Present { first } => Source { positions, first_row: first, keys, values },
                Place::Past { piece } => {
                    let (Some(keys), Some(values)) = (past_keys[piece], past_values[piece]) else {
                        bail!("a piece resumes a job that has no past")
                    };
                    Source { first_row: keys.height - positions.len(), positions, keys, values }
                }
            });
        }
        sources.push(own_sources);
        // A key head's queries are numbered by token, then by head within its group.
        let offsets = piece.offsets_in(&span);
        let numbers = offsets.start * group..offsets.end * group;
        for kv_head in 0..shape.kv_heads {
            let firsts = numbers.clone().step_by(task_queries).rev();
            tasks.extend(firsts.map(|first| (index, kv_head, first..numbers.end.min(first + task_queries))));
        }
    }

    let output = Output::padded(span.len(), shape.heads * size);
    let most_queries = tasks.iter().map(|(.., numbers)| numbers.len()).max().unwrap_or(0);
    let scratch = || {
        let lines: Vec<_> = (0..most_queries.div_ceil(LANES)).map(|_| Queries::new(size)).collect();
        (lines, Block::new(size))
    };
    for_each_task(tasks.len(), scratch, |(lines, block), task| {
        let (index, kv_head, numbers) = tasks[task].clone();
        let piece = &pass.pieces()[index];
        let place = |number: usize| (piece.span.start + number / group, kv_head * group + number % group);
        let visible = |number: usize| shape.visible(piece, piece.position + number / group);
        let lines = &mut lines[..numbers.len().div_ceil(LANES)];
        let of_lines = || numbers.clone().step_by(LANES).map(|first| first..numbers.end.min(first + LANES));
        vectorize!(set, |_| {
            for (line, own) in lines.iter_mut().zip(of_lines()) {
                line.clear();
                for number in own {
                    // Rows are too far apart for the processor to see the pattern.
                    let (later_row, later_head) = place((number + ROWS_AHEAD).min(numbers.end - 1));
                    prefetch_all(queries.head(later_row, later_head, size));
                    let (row, head) = place(number);
                    line.push(queries.head(row, head, size), visible(number));
                }
                line.start(set, shape.scale);
            }
        });

        let start = visible(numbers.start).start;
        let end = visible(numbers.end - 1).end;
        for first in (start - start % KEY_BLOCK..end).step_by(KEY_BLOCK) {
            let positions = first.max(start)..end.min(first + KEY_BLOCK);
            vectorize!(set, |_| block.fill(&sources[index], positions, kv_head, size));
            for neighbours in lines.chunks_mut(2) {
                vectorize!(set, |lanes| attend_together(lanes, neighbours, block));
            }
        }

        vectorize!(set, |_| {
            for (line, own) in lines.iter_mut().zip(of_lines()) {
                for (row, head) in own.clone().map(place) {
                    for column in (0..size).step_by(LANES) {
                        prefetch_to_write(output.address(row - span.start, head * size + column));
                    }
                }
                line.finish(set);
                for (lane, (row, head)) in own.map(place).enumerate() {
                    for column in (0..size).step_by(LANES) {
                        let values = line.result(lane, column);
                        // SAFETY: each head of each row belongs to one task.
                        unsafe { output.write(row - span.start, head * size + column, values) };
                    }
                }
            }
        });
        progress.tick();
    });
    // SAFETY: the pieces of a pass cover every row of the span, and their tasks every head.
    unsafe { output.finish() }
}
