//! A matrix of weights, from the checkpoint's files to the form that the kernels multiply.

use std::ops::Range;

use candle_core::{Device, Result, Tensor, bail};
use gavel_kernels::{Encoding, Inputs, InstructionSet, Line, PANEL_ROWS, Product, Shape};
use memmap2::Mmap;
use rayon::prelude::*;

use super::buffer::{borrow_rows, by_rows};
use super::choice::float;
use super::store::{WeightStore, Writer};
use crate::progress::Progress;
use crate::weights::Stored;

/// Panels that are read, packed and written together.
const BATCH_PANELS: usize = 4;

pub struct Packed {
    shape: Shape,
    bytes: Mmap,
}

impl Packed {
    pub fn load(
        set: InstructionSet,
        stack: &[Stored],
        encoding: Encoding,
        store: &WeightStore,
    ) -> Result<Self> {
        let height = stack.iter().map(Stored::height).sum();
        let shape = Shape { height, width: stack[0].width(), encoding };
        let bytes = store.next(shape.bytes(), |writer| pack(set, stack, shape, writer))?;
        Ok(Self { shape, bytes })
    }

    /// `x · selfᵀ`.
    pub fn multiply(&self, set: InstructionSet, x: &Tensor, progress: &Progress) -> Result<Tensor> {
        let (tokens, width) = x.dims2()?;
        if width != self.shape.width {
            bail!("a product of {width} columns with a matrix of {}", self.shape.width);
        }
        borrow_rows!(x = x);
        let inputs = Inputs { values: x.values, stride: x.stride, tokens };
        let Product { values, start, stride } =
            gavel_kernels::multiply(set, inputs, self.weights(), &|| progress.tick());
        let padded = Tensor::from_vec(values, start + tokens * stride, &Device::Cpu)?;
        padded.narrow(0, start, tokens * stride)?.reshape((tokens, stride))?.narrow(1, 0, self.shape.height)
    }

    pub fn gather(&self, rows: &[u32]) -> Result<Tensor> {
        if let Some(row) = rows.iter().find(|&&row| row as usize >= self.shape.height) {
            bail!("row {row} is outside a matrix of {} rows", self.shape.height);
        }
        let weights = self.weights();
        by_rows(rows.len(), self.shape.width, |index, values| weights.read_row(rows[index] as usize, values))
    }

    fn weights(&self) -> gavel_kernels::Packed<'_> {
        gavel_kernels::Packed::new(self.shape, bytemuck::cast_slice(&self.bytes))
    }
}

/// Goes through small buffers, so that the file's pages never count as this process's memory.
fn pack(set: InstructionSet, stack: &[Stored], shape: Shape, writer: &Writer) -> Result<()> {
    let panel_lines = shape.panel_lines();
    (0..shape.panel_count()).into_par_iter().step_by(BATCH_PANELS).try_for_each_init(
        || (Vec::new(), vec![[0; PANEL_ROWS]; BATCH_PANELS * panel_lines]),
        |(buffer, lines), first| {
            let rows = first * PANEL_ROWS..(first + BATCH_PANELS) * PANEL_ROWS;
            let lines = &mut lines[..BATCH_PANELS.min(shape.panel_count() - first) * panel_lines];
            if shape.encoding == Encoding::Fp8 {
                shape.pack_fp8(&Stored::read_fp8(&Stored::slice(stack, rows))?, lines);
            } else {
                pack_floats(set, stack, rows, shape, buffer, lines)?;
            }
            let offset = first * size_of_val(&lines[..panel_lines]);
            Ok(writer.write_at(bytemuck::cast_slice(lines), offset)?)
        },
    )
}

/// Rows beyond the end of the stack are zeros.
fn pack_floats(
    set: InstructionSet,
    stack: &[Stored],
    rows: Range<usize>,
    shape: Shape,
    buffer: &mut Vec<u8>,
    lines: &mut [Line],
) -> Result<()> {
    let dtype = Stored::common_dtype(stack);
    let row_bytes = shape.width * dtype.size_in_bytes();
    buffer.resize(rows.len() * row_bytes, 0);
    let mut filled = 0;
    for piece in Stored::slice(stack, rows) {
        piece.read_as(dtype, &mut buffer[filled..][..piece.height() * row_bytes])?;
        filled += piece.height() * row_bytes;
    }
    buffer[filled..].fill(0);
    for (rows, panel) in buffer.chunks(PANEL_ROWS * row_bytes).zip(lines.chunks_mut(shape.panel_lines())) {
        shape.pack_panel(set, float(dtype), rows, panel);
    }
    Ok(())
}
