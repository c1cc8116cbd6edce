//! Attention over a piece's ancestors, a block of keys at a time, with a running softmax.
//!
//! Each lane is one query, so softmax needs no sum across lanes. Blocks are aligned to positions in the
//! prompt and a hidden key adds exactly zero, so a query's result is the same however its prompt was cut.

use std::ops::Range;

use candle_core::{Result, Tensor, bail};
use gavel_kernels::{InstructionSet, for_each_task};
use pulp::Simd;

use super::buffer::{Borrowed, Output, Rows, borrow_rows};
use super::lanes::{LANES, Lanes, Line, exp, vectorize};
use super::product::{Factors, accumulate};
use crate::ops::{AttentionShape, History, Pass, Place};
use crate::progress::Progress;

/// A whole number of the product's tiles.
const KEY_BLOCK: usize = 48;
/// Lines of queries that share one copy of a block.
const MAX_LINES: usize = 8;

/// Consecutive positions, and the rows from `first_row` on that hold them.
struct Source<'a> {
    positions: Range<usize>,
    first_row: usize,
    keys: Rows<'a>,
    values: Rows<'a>,
}

/// Up to sixteen queries and their running results. A column of their heads is one line.
struct Queries {
    columns: Vec<Line>,
    sums: Vec<Line>,
    largest: Line,
    total: Line,
    visible: Vec<Range<usize>>,
}

/// One head's keys and values for a block. Rows are padded so that they do not share cache sets.
struct Block {
    keys: Vec<f32>,
    values: Vec<f32>,
    stride: usize,
    positions: Range<usize>,
}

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
    let task_queries = LANES * fair_lines.clamp(1, MAX_LINES);
    let mut sources = Vec::new();
    let mut tasks = Vec::new();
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

    let output = Output::new(span.len(), shape.heads * size);
    let scratch = || {
        let lines: Vec<_> = (0..task_queries / LANES).map(|_| Queries::new(size)).collect();
        (lines, Block::new(size), vec![0.0; size])
    };
    for_each_task(tasks.len(), scratch, |(lines, block, result), task| {
        let (index, kv_head, numbers) = tasks[task].clone();
        let piece = &pass.pieces()[index];
        let place = |number: usize| (piece.span.start + number / group, kv_head * group + number % group);
        let visible = |number: usize| shape.visible(piece, piece.position + number / group);
        let lines = &mut lines[..numbers.len().div_ceil(LANES)];
        for line in lines.iter_mut() {
            line.clear();
        }
        for (slot, number) in numbers.clone().enumerate() {
            let (row, head) = place(number);
            lines[slot / LANES].push(queries.head(row, head, size), shape.scale, visible(number));
        }

        let start = visible(numbers.start).start;
        let end = visible(numbers.end - 1).end;
        for first in (start - start % KEY_BLOCK..end).step_by(KEY_BLOCK) {
            block.fill(&sources[index], first.max(start)..end.min(first + KEY_BLOCK), kv_head, size);
            for line in lines.iter_mut() {
                vectorize!(set, |lanes| line.attend(lanes, block));
            }
        }

        for (slot, number) in numbers.enumerate() {
            let line = &lines[slot / LANES];
            let lane = slot % LANES;
            let share = line.total[lane].recip();
            for (result, sum) in result.iter_mut().zip(&line.sums) {
                *result = sum[lane] * share;
            }
            let (row, head) = place(number);
            // SAFETY: each head of each row belongs to one task.
            unsafe { output.write(row - span.start, head * size, result) };
        }
        progress.tick();
    });
    // SAFETY: the pieces of a pass cover every row of the span, and their tasks every head.
    unsafe { output.finish() }
}

impl Block {
    fn new(head_size: usize) -> Self {
        let stride = head_size + LANES;
        Self {
            keys: vec![0.0; KEY_BLOCK * stride],
            values: vec![0.0; KEY_BLOCK * stride],
            stride,
            positions: 0..0,
        }
    }

    fn fill(&mut self, sources: &[Source], positions: Range<usize>, head: usize, size: usize) {
        let earlier = sources.partition_point(|source| source.positions.end <= positions.start);
        for source in sources[earlier..].iter().take_while(|source| source.positions.start < positions.end) {
            for position in
                source.positions.start.max(positions.start)..source.positions.end.min(positions.end)
            {
                let row = source.first_row + position - source.positions.start;
                let at = (position - positions.start) * self.stride;
                self.keys[at..at + size].copy_from_slice(source.keys.head(row, head, size));
                self.values[at..at + size].copy_from_slice(source.values.head(row, head, size));
            }
        }
        self.positions = positions;
    }
}

impl Queries {
    fn new(head_size: usize) -> Self {
        let lines = vec![Line::ZERO; head_size];
        Self {
            columns: lines.clone(),
            sums: lines,
            largest: Line::ZERO,
            total: Line::ZERO,
            visible: Vec::new(),
        }
    }

    fn clear(&mut self) {
        self.columns.fill(Line::ZERO);
        self.sums.fill(Line::ZERO);
        // Finite, so that a query which sees nothing of its first block does not subtract infinities.
        self.largest = Line([f32::MIN; LANES]);
        self.total = Line::ZERO;
        self.visible.clear();
    }

    fn push(&mut self, query: &[f32], scale: f32, visible: Range<usize>) {
        let lane = self.visible.len();
        for (column, x) in self.columns.iter_mut().zip(query) {
            column[lane] = x * scale;
        }
        self.visible.push(visible);
    }

    #[inline(always)]
    fn attend<S: Simd, const N: usize>(&mut self, lanes: Lanes<S, N>, block: &Block) {
        let earliest = &self.visible[0];
        let latest = &self.visible[self.visible.len() - 1];
        let positions = block.positions.start..block.positions.end.min(latest.end);
        if positions.is_empty() || positions.end <= earliest.start {
            return;
        }
        let scores = &mut [Line::ZERO; KEY_BLOCK][..positions.len()];
        let keys = Factors { values: &block.keys, row_stride: block.stride, depth_stride: 1 };
        accumulate(lanes, keys, &self.columns, scores);
        if positions.start < latest.start || positions.end > earliest.end {
            self.hide(positions.start, scores);
        }

        let mut largest = self.largest;
        for score in scores.iter() {
            largest = lanes.max(&largest, score);
        }
        let mut shrink = Line::ZERO;
        for lane in 0..LANES {
            shrink[lane] = exp(self.largest[lane] - largest[lane]);
        }
        let mut total = lanes.times(&self.total, &shrink);
        for score in scores.iter_mut() {
            *score = lanes.minus(score, &largest);
        }
        for score in bytemuck::cast_slice_mut::<Line, f32>(scores) {
            *score = exp(*score);
        }
        for weight in scores.iter() {
            total = lanes.plus(&total, weight);
        }
        if largest.0 != self.largest.0 {
            for sum in &mut self.sums {
                *sum = lanes.times(sum, &shrink);
            }
        }
        self.largest = largest;
        self.total = total;
        let values = Factors { values: &block.values, row_stride: 1, depth_stride: block.stride };
        accumulate(lanes, values, scores, &mut self.sums);
    }

    fn hide(&self, first_position: usize, scores: &mut [Line]) {
        for (lane, visible) in self.visible.iter().enumerate() {
            let [start, end] =
                [visible.start, visible.end].map(|at| at.saturating_sub(first_position).min(scores.len()));
            for key in (0..start).chain(end..scores.len()) {
                scores[key][lane] = f32::NEG_INFINITY;
            }
        }
    }
}
