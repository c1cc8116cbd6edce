//! Weights in the order in which products read them. It is the same for every instruction set.
//!
//! A matrix is a list of panels, and a panel is a list of blocks. A block is its lines and then, unless it is exact,
//! lines of f32 scales.

use std::ops::Range;

use crate::encoding::{BLOCK_COLUMNS, Encoding, Float, Line, PANEL_ROWS};
use crate::instruction_set::InstructionSet;
use crate::quantize::{self, COLUMN_STEP};
use crate::{fp8, int8};

/// Rows are padded to whole strips of the widest instruction set.
pub const MAX_STRIP_PANELS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub height: usize,
    pub width: usize,
    pub encoding: Encoding,
}

#[derive(Clone, Copy)]
pub struct Packed<'a> {
    shape: Shape,
    lines: &'a [Line],
}

impl Shape {
    pub fn panel_count(&self) -> usize {
        self.height.div_ceil(PANEL_ROWS).next_multiple_of(MAX_STRIP_PANELS)
    }

    #[inline]
    pub fn panel_lines(&self) -> usize {
        let scale_lines = self.block_count() * self.encoding.scale_lines();
        self.width.next_multiple_of(COLUMN_STEP) / self.encoding.columns_per_word() + scale_lines
    }

    pub fn bytes(&self) -> usize {
        self.panel_count() * self.panel_lines() * size_of::<Line>()
    }

    /// Writes a panel from the bytes of up to sixteen rows. An exact encoding must be `source` itself.
    pub fn pack_panel(&self, set: InstructionSet, source: Float, rows: &[u8], panel: &mut [Line]) {
        assert!(self.encoding.is_integer() || self.encoding == Encoding::Exact(source));
        for block in 0..self.block_count() {
            let columns = self.columns(block);
            let lines = &mut panel[self.lines(block)];
            lines.fill([0; PANEL_ROWS]);
            for (lane, row) in rows.chunks_exact(self.width * source.bytes()).enumerate() {
                let bytes = &row[columns.start * source.bytes()..columns.end * source.bytes()];
                let words = set.run(
                    #[inline(always)]
                    || self.encode(source, bytes),
                );
                for (line, word) in lines.iter_mut().zip(words) {
                    line[lane] = word;
                }
            }
        }
    }

    /// Writes as many panels as there are in `lines`. Rows that are not given are zeros.
    pub fn pack_fp8(&self, rows: &fp8::Rows, lines: &mut [Line]) {
        assert!(self.encoding == Encoding::Fp8 && rows.width == self.width);
        let scale_lines = self.encoding.scale_lines();
        lines.fill([0; PANEL_ROWS]);
        for (row, (codes, scales)) in rows.iter().enumerate() {
            let panel = &mut lines[row / PANEL_ROWS * self.panel_lines()..];
            let lane = row % PANEL_ROWS;
            for (block, (codes, scales)) in
                codes.chunks(BLOCK_COLUMNS).zip(scales.chunks(scale_lines)).enumerate()
            {
                let mut words = [0; BLOCK_COLUMNS / 4];
                bytemuck::cast_slice_mut(&mut words)[..codes.len()].copy_from_slice(codes);
                let lines = &mut panel[self.lines(block)];
                let (code_lines, scale_lines) = lines.split_at_mut(lines.len() - scale_lines);
                for (line, word) in code_lines.iter_mut().zip(words) {
                    line[lane] = word;
                }
                for (line, scale) in scale_lines.iter_mut().zip(scales) {
                    line[lane] = scale.to_bits();
                }
            }
        }
    }

    /// Encodes one row of a block as words, its scale among them.
    #[inline(always)]
    fn encode(&self, source: Float, bytes: &[u8]) -> [u32; BLOCK_COLUMNS] {
        let mut words = [0; BLOCK_COLUMNS];
        if !self.encoding.is_integer() {
            bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(bytes);
            return words;
        }
        let count = bytes.len() / source.bytes();
        let values = &mut [0.0; BLOCK_COLUMNS][..count.next_multiple_of(COLUMN_STEP)];
        source.decode(bytes, &mut values[..count]);
        let (integers, rest) = words.split_at_mut(values.len() / self.encoding.columns_per_word());
        if self.encoding == Encoding::Int16 {
            rest[0] = quantize::to_int16(values, bytemuck::cast_slice_mut(integers)).to_bits();
        } else {
            rest[0] = int8::encode_weights(values, integers).to_bits();
        }
        words
    }

    #[inline]
    pub(crate) fn block_count(&self) -> usize {
        self.width.div_ceil(BLOCK_COLUMNS)
    }

    #[inline]
    pub(crate) fn columns(&self, block: usize) -> Range<usize> {
        block * BLOCK_COLUMNS..self.width.min((block + 1) * BLOCK_COLUMNS)
    }

    /// Gives the lines that a block takes in a panel.
    #[inline]
    pub(crate) fn lines(&self, block: usize) -> Range<usize> {
        let whole = BLOCK_COLUMNS / self.encoding.columns_per_word() + self.encoding.scale_lines();
        block * whole..self.panel_lines().min((block + 1) * whole)
    }
}

impl<'a> Packed<'a> {
    pub fn new(shape: Shape, lines: &'a [Line]) -> Self {
        assert_eq!(size_of_val(lines), shape.bytes());
        Self { shape, lines }
    }

    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// Fills `values` with the row as it is held.
    pub fn read_row(&self, row: usize, values: &mut [f32]) {
        assert!(row < self.shape.height && values.len() == self.shape.width);
        for (block, values) in values.chunks_mut(BLOCK_COLUMNS).enumerate() {
            let lines = self.block(row / PANEL_ROWS, block);
            let words = &mut [0; BLOCK_COLUMNS][..lines.len()];
            for (word, line) in words.iter_mut().zip(lines) {
                *word = line[row % PANEL_ROWS];
            }
            let padded = &mut [0.0; BLOCK_COLUMNS][..values.len().next_multiple_of(COLUMN_STEP)];
            decode(self.shape.encoding, words, padded);
            values.copy_from_slice(&padded[..values.len()]);
        }
    }

    pub(crate) fn block(&self, panel: usize, block: usize) -> &'a [Line] {
        &self.panels_from(panel)[self.shape.lines(block)]
    }

    /// Gives the lines of this panel and all later ones.
    #[inline]
    pub(crate) fn panels_from(&self, panel: usize) -> &'a [Line] {
        &self.lines[panel * self.shape.panel_lines()..]
    }
}

fn decode(encoding: Encoding, words: &[u32], values: &mut [f32]) {
    let scale = f32::from_bits(words[words.len() - 1]);
    match encoding {
        Encoding::Exact(float) => float.decode(bytemuck::cast_slice(words), values),
        Encoding::Fp8 => {
            let (codes, scales) = words.split_at(words.len() - encoding.scale_lines());
            for (column, (value, &code)) in
                values.iter_mut().zip(bytemuck::cast_slice::<u32, u8>(codes)).enumerate()
            {
                *value = fp8::decode(code.into()) * f32::from_bits(scales[column / fp8::BLOCK]);
            }
        }
        Encoding::Int16 => {
            for (value, &integer) in values.iter_mut().zip(bytemuck::cast_slice::<u32, i16>(words)) {
                *value = f32::from(integer) * scale;
            }
        }
        Encoding::Int8 => int8::decode_weights(words, scale, values),
    }
}
