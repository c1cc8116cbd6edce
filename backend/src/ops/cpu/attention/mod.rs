//! Attention over a piece's ancestors, a block of keys at a time, with a running softmax.
//!
//! Each lane is one query, so softmax needs no sum across lanes. Blocks are aligned to positions in the
//! prompt and a hidden key adds exactly zero, so a query's result is the same however its prompt was cut.

mod block;
mod queries;

use std::ops::Range;

use candle_core::{Result, Tensor, bail};
use gavel_kernels::{InstructionSet, for_each_task};

use super::buffer::{Borrowed, Output, borrow_rows};
use super::lanes::{LANES, prefetch_all, vectorize};
use crate::ops::{AttentionShape, History, Pass, Place};
use crate::progress::Progress;
use block::{Block, KEY_BLOCK, Source};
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
    let most_positions =
        pass.pieces().iter().map(|piece| shape.visible(piece, piece.end() - 1).end).max().unwrap_or(0);
    let scratch = || {
        let lines: Vec<_> = (0..most_queries.div_ceil(LANES)).map(|_| Queries::new(size)).collect();
        (lines, Block::new(size, most_positions), Vec::with_capacity(most_queries))
    };
    for_each_task(tasks.len(), scratch, |(lines, block, places), task| {
        let (index, kv_head, numbers) = tasks[task].clone();
        let piece = &pass.pieces()[index];
        // Each query's row and head.
        places.clear();
        places.extend(
            numbers.map(|number| (piece.span.start + number / group, kv_head * group + number % group)),
        );
        let visible = |row: usize| shape.visible(piece, piece.position + row - piece.span.start);
        let lines = &mut lines[..places.len().div_ceil(LANES)];
        vectorize!(set, |_| {
            for (line, own) in lines.iter_mut().zip(places.chunks(LANES)) {
                // Rows are too far apart for the processor to see the pattern.
                for &(row, head) in own {
                    prefetch_all(queries.head(row, head, size));
                }
                line.clear();
                for &(row, head) in own {
                    line.push(queries.head(row, head, size), visible(row));
                }
                line.start(set, shape.scale);
            }
        });

        let start = visible(places[0].0).start;
        let end = visible(places[places.len() - 1].0).end;
        for first in (start - start % KEY_BLOCK..end).step_by(KEY_BLOCK) {
            let positions = first.max(start)..end.min(first + KEY_BLOCK);
            vectorize!(set, |_| block.fill(&sources[index], positions, kv_head, size));
            for neighbours in lines.chunks_mut(2) {
                vectorize!(set, |lanes| attend_together(lanes, neighbours, block));
            }
        }

        vectorize!(set, |_| {
            for (line, own) in lines.iter_mut().zip(places.chunks(LANES)) {
                for &(row, head) in own {
                    output.expect(row - span.start, head * size..(head + 1) * size);
                }
                line.finish(set);
                for (lane, &(row, head)) in own.iter().enumerate() {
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
