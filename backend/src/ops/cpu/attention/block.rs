//! A copy of some keys and values, which stays in the cache while queries pass over it.

use std::ops::Range;

use crate::ops::cpu::buffer::Rows;
use crate::ops::cpu::lanes::{LANES, Line, prefetch_all};

/// A whole number of the product's tiles.
pub const KEY_BLOCK: usize = 48;
/// How far ahead of a copy its rows are asked for.
const ROWS_AHEAD: usize = 8;

/// Consecutive positions, and the rows from `first_row` on that hold them.
pub struct Source<'a> {
    pub positions: Range<usize>,
    pub first_row: usize,
    pub keys: Rows<'a>,
    pub values: Rows<'a>,
}

/// One head's keys and values for a block. Rows are padded so that they do not share cache sets.
pub struct Block {
    pub keys: Vec<Line>,
    pub values: Vec<Line>,
    /// In lines.
    pub stride: usize,
    pub positions: Range<usize>,
}

impl Block {
    /// No prompt that it is filled from may have more than `most_positions`.
    pub fn new(head_size: usize, most_positions: usize) -> Self {
        let rows = most_positions.min(KEY_BLOCK);
        let stride = head_size.div_ceil(LANES) + 1;
        Self {
            keys: vec![Line::ZERO; rows * stride],
            values: vec![Line::ZERO; rows * stride],
            stride,
            positions: 0..0,
        }
    }

    #[inline(always)]
    pub fn fill(&mut self, sources: &[Source], positions: Range<usize>, head: usize, size: usize) {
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

#[inline(always)]
pub fn copy_lines<'a>(values: &[f32], lines: impl IntoIterator<Item = &'a mut Line>) {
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
