//! Attention over a piece's ancestors, a block of keys at a time, with a running softmax.
//!
//! Each lane is one query, so softmax needs no sum across lanes. Blocks are aligned to positions in the
//! prompt and a hidden key adds exactly zero, so a query's result is the same however its prompt was cut.

use std::ops::Range;

use bytemuck::cast_slice;
use candle_core::{Result, Tensor, bail};
use gavel_kernels::{InstructionSet, for_each_task, prefetch, prefetch_to_write};
use pulp::Simd;

use super::buffer::{Borrowed, Output, Rows, borrow_rows};
use super::lanes::{LANES, Lanes, Line, exp, transpose, vectorize};
use super::product::{Factors, accumulate};
use crate::ops::{AttentionShape, History, Pass, Place};
use crate::progress::Progress;

/// A whole number of the product's tiles.
const KEY_BLOCK: usize = 48;
/// Lines of queries that share one copy of a block.
const MAX_LINES: usize = 12;
/// How far ahead of a copy its rows are asked for.
const ROWS_AHEAD: usize = 8;

/// Consecutive positions, and the rows from `first_row` on that hold them.
struct Source<'a> {
    positions: Range<usize>,
    first_row: usize,
    keys: Rows<'a>,
    values: Rows<'a>,
}

/// Up to sixteen queries and their running results. A column of their heads is one line.
struct Queries {
    head_size: usize,
    /// These two are padded to whole squares of sixteen lines.
    columns: Vec<Line>,
    sums: Vec<Line>,
    largest: Line,
    total: Line,
    visible: Vec<Range<usize>>,
}

/// One head's keys and values for a block. Rows are padded so that they do not share cache sets.
struct Block {
    keys: Vec<Line>,
    values: Vec<Line>,
    /// In lines.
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
    let task_queries = LANES * fair_lines.next_multiple_of(2).clamp(2, MAX_LINES);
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

    let output = Output::padded(span.len(), shape.heads * size);
    let scratch = || {
        let lines: Vec<_> = (0..task_queries / LANES).map(|_| Queries::new(size)).collect();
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
                        let values = &line.sums[column + lane][..LANES.min(size - column)];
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

#[inline(always)]
fn prefetch_all(values: &[f32]) {
    for line in values.chunks(LANES) {
        prefetch(line.as_ptr());
    }
}

#[inline(always)]
fn copy_lines<'a>(values: &[f32], lines: impl IntoIterator<Item = &'a mut Line>) {
    let (whole, rest) = values.as_chunks();
    let mut lines = lines.into_iter();
    for (&values, line) in whole.iter().zip(&mut lines) {
        *line = Line(values);
        // This keeps the compiler from calling `memcpy`, which costs more than a few lines do.
        std::hint::black_box(());
    }
    if let (false, Some(line)) = (rest.is_empty(), lines.next()) {
        line[..rest.len()].copy_from_slice(rest);
    }
}

impl Block {
    fn new(head_size: usize) -> Self {
        let stride = head_size.div_ceil(LANES) + 1;
        Self {
            keys: vec![Line::ZERO; KEY_BLOCK * stride],
            values: vec![Line::ZERO; KEY_BLOCK * stride],
            stride,
            positions: 0..0,
        }
    }

    #[inline(always)]
    fn fill(&mut self, sources: &[Source], positions: Range<usize>, head: usize, size: usize) {
        let earlier = sources.partition_point(|source| source.positions.end <= positions.start);
        for source in sources[earlier..].iter().take_while(|source| source.positions.start < positions.end) {
            for position in
                source.positions.start.max(positions.start)..source.positions.end.min(positions.end)
            {
                let row = source.first_row + position - source.positions.start;
                let later = (row + ROWS_AHEAD).min(source.keys.height - 1);
                prefetch_all(source.keys.head(later, head, size));
                prefetch_all(source.values.head(later, head, size));
                let at = (position - positions.start) * self.stride;
                copy_lines(source.keys.head(row, head, size), &mut self.keys[at..]);
                copy_lines(source.values.head(row, head, size), &mut self.values[at..]);
            }
        }
        self.positions = positions;
    }
}

impl Queries {
    fn new(head_size: usize) -> Self {
        let lines = vec![Line::ZERO; head_size.next_multiple_of(LANES)];
        Self {
            head_size,
            columns: lines.clone(),
            sums: lines,
            largest: Line::ZERO,
            total: Line::ZERO,
            visible: Vec::new(),
        }
    }

    #[inline(always)]
    fn clear(&mut self) {
        self.columns.fill(Line::ZERO);
        self.sums.fill(Line::ZERO);
        // Finite, so that a query which sees nothing of its first block does not subtract infinities.
        self.largest = Line([f32::MIN; LANES]);
        self.total = Line::ZERO;
        self.visible.clear();
    }

    /// Until `start`, a query is a line of each square.
    #[inline(always)]
    fn push(&mut self, query: &[f32], visible: Range<usize>) {
        copy_lines(query, self.columns[self.visible.len()..].iter_mut().step_by(LANES));
        self.visible.push(visible);
    }

    fn start(&mut self, set: InstructionSet, scale: f32) {
        scale_and_transpose(set, &mut self.columns, Line([scale; LANES]));
    }

    /// Leaves a query's result in `sums`, as a line of each square.
    fn finish(&mut self, set: InstructionSet) {
        scale_and_transpose(set, &mut self.sums, Line(self.total.map(f32::recip)));
    }

    /// Turns a block's scores into weights, and brings the running sums to the same scale.
    #[inline(always)]
    fn weigh<S: Simd, const N: usize>(
        &mut self,
        lanes: Lanes<S, N>,
        positions: &Range<usize>,
        scores: &mut [Line],
    ) {
        if positions.start < self.latest().start || positions.end > self.visible[0].end {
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
    }

    fn latest(&self) -> &Range<usize> {
        &self.visible[self.visible.len() - 1]
    }

    #[inline(always)]
    fn hide(&self, first_position: usize, scores: &mut [Line]) {
        let mut starts = [0; LANES];
        let mut ends = [KEY_BLOCK as u32; LANES];
        let offset = |position: usize| position.saturating_sub(first_position).min(KEY_BLOCK) as u32;
        for ((start, end), visible) in starts.iter_mut().zip(&mut ends).zip(&self.visible) {
            (*start, *end) = (offset(visible.start), offset(visible.end));
        }
        for (key, score) in (0..).zip(scores) {
            let mut line = *score;
            for lane in 0..LANES {
                line[lane] =
                    if (starts[lane] <= key) & (key < ends[lane]) { line[lane] } else { f32::NEG_INFINITY };
            }
            *score = line;
            // This keeps the compiler vectorising across lanes; across lines it would need gathers.
            std::hint::black_box(());
        }
    }
}

fn scale_and_transpose(set: InstructionSet, lines: &mut [Line], factors: Line) {
    vectorize!(set, |lanes| {
        for square in lines.as_chunks_mut::<LANES>().0 {
            for line in square.iter_mut() {
                *line = lanes.times(line, &factors);
            }
            transpose(set, square);
        }
    });
}

/// Where there are registers for two lines of queries, each key and value is loaded once for both.
#[inline(always)]
fn attend_together<S: Simd, const N: usize>(lanes: Lanes<S, N>, lines: &mut [Queries], block: &Block) {
    match lines {
        [first, second] if N == 1 => attend(lanes, [first, second], block),
        _ => {
            for line in lines {
                attend(lanes, [line], block);
            }
        }
    }
}

#[inline(always)]
fn attend<S: Simd, const N: usize, const LINES: usize>(
    lanes: Lanes<S, N>,
    mut lines: [&mut Queries; LINES],
    block: &Block,
) {
    let start = block.positions.start.max(lines[0].visible[0].start);
    let positions = start..block.positions.end.min(lines[LINES - 1].latest().end);
    if positions.is_empty() {
        return;
    }
    let count = positions.len();
    let size = lines[0].head_size;
    let skipped = (start - block.positions.start) * block.stride;
    let stride = block.stride * LANES;
    let mut scores = [[Line::ZERO; KEY_BLOCK]; LINES];
    let keys = Factors { values: cast_slice(&block.keys[skipped..]), row_stride: stride, depth_stride: 1 };
    let columns = lines.each_ref().map(|line| &line.columns[..size]);
    accumulate(lanes, keys, columns, scores.each_mut().map(|scores| &mut scores[..count]));
    for (line, scores) in lines.iter_mut().zip(&mut scores) {
        line.weigh(lanes, &positions, &mut scores[..count]);
    }
    let values =
        Factors { values: cast_slice(&block.values[skipped..]), row_stride: 1, depth_stride: stride };
    let weights = scores.each_ref().map(|scores| &scores[..count]);
    accumulate(lanes, values, weights, lines.map(|line| &mut line.sums[..size]));
}
