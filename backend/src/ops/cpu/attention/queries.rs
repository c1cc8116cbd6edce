//! Queries side by side in the lanes of a line, and their running softmax.

use std::ops::Range;

use bytemuck::cast_slice;
use gavel_kernels::InstructionSet;
use pulp::Simd;

use super::block::{Block, KEY_BLOCK, copy_lines};
use crate::ops::cpu::lanes::{LANES, Lanes, Line, exp, transpose, vectorize};
use crate::ops::cpu::product::{Factors, accumulate};

/// Up to sixteen queries and their running results. A column of their heads is one line.
pub struct Queries {
    head_size: usize,
    /// These two are padded to whole squares of sixteen lines.
    columns: Vec<Line>,
    sums: Vec<Line>,
    largest: Line,
    total: Line,
    visible: Vec<Range<usize>>,
}

impl Queries {
    pub fn new(head_size: usize) -> Self {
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
    pub fn clear(&mut self) {
        self.columns.fill(Line::ZERO);
        self.sums.fill(Line::ZERO);
        // Finite, so that a query which sees nothing of its first block does not subtract infinities.
        self.largest = Line([f32::MIN; LANES]);
        self.total = Line::ZERO;
        self.visible.clear();
    }

    /// Until `start`, a query is a line of each square.
    #[inline(always)]
    pub fn push(&mut self, query: &[f32], visible: Range<usize>) {
        copy_lines(query, self.columns[self.visible.len()..].iter_mut().step_by(LANES));
        self.visible.push(visible);
    }

    pub fn start(&mut self, set: InstructionSet, scale: f32) {
        scale_and_transpose(set, &mut self.columns, Line([scale; LANES]));
    }

    pub fn finish(&mut self, set: InstructionSet) {
        scale_and_transpose(set, &mut self.sums, Line(self.total.map(f32::recip)));
    }

    /// After `finish`, up to sixteen columns of a query's result, from a multiple of sixteen on.
    #[inline(always)]
    pub fn result(&self, query: usize, first_column: usize) -> &[f32] {
        &self.sums[first_column + query][..LANES.min(self.head_size - first_column)]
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
pub fn attend_together<S: Simd, const N: usize>(lanes: Lanes<S, N>, lines: &mut [Queries], block: &Block) {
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
