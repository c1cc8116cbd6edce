//! A matrix of weights, from the checkpoint's files to the form that the kernels multiply.

use candle_core::{DType, Device, Result, Tensor, bail};
use gavel_kernels::{Encoding, Float, Inputs, InstructionSet, PANEL_ROWS, Product, Shape};
use memmap2::Mmap;
use rayon::prelude::*;

use super::buffer::{borrow_rows, by_rows};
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
    /// `encoding` is given the type that holds the whole stack exactly.
    pub fn load(
        set: InstructionSet,
        stack: &[Stored],
        encoding: impl FnOnce(Float) -> Encoding,
        store: &WeightStore,
    ) -> Result<Self> {
        let dtype = Stored::common_dtype(stack);
        let height = stack.iter().map(Stored::height).sum();
        let shape = Shape { height, width: stack[0].width(), encoding: encoding(float(dtype)) };
        let bytes = store.next(shape.bytes(), |writer| pack(set, stack, dtype, shape, writer))?;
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

fn float(dtype: DType) -> Float {
    match dtype {
        DType::BF16 => Float::Bf16,
        DType::F16 => Float::F16,
        _ => Float::F32,
    }
}

/// Goes through small buffers, so that the file's pages never count as this process's memory.
fn pack(set: InstructionSet, stack: &[Stored], dtype: DType, shape: Shape, writer: &Writer) -> Result<()> {
    let panel_bytes = PANEL_ROWS * shape.width * dtype.size_in_bytes();
    let panel_lines = shape.panel_lines();
    (0..shape.panel_count()).into_par_iter().step_by(BATCH_PANELS).try_for_each_init(
        || (vec![0; BATCH_PANELS * panel_bytes], vec![[0; PANEL_ROWS]; BATCH_PANELS * panel_lines]),
        |(rows, lines), first| {
            read_rows(stack, first * PANEL_ROWS, dtype, rows)?;
            let lines = &mut lines[..BATCH_PANELS.min(shape.panel_count() - first) * panel_lines];
            for (rows, panel) in rows.chunks(panel_bytes).zip(lines.chunks_mut(panel_lines)) {
                shape.pack_panel(set, float(dtype), rows, panel);
            }
            let offset = first * size_of_val(&lines[..panel_lines]);
            Ok(writer.write_at(bytemuck::cast_slice(lines), offset)?)
        },
    )
}

/// Fills `bytes` with the stack's rows from `first` on, and then with zeros.
fn read_rows(stack: &[Stored], first: usize, dtype: DType, mut bytes: &mut [u8]) -> Result<()> {
    let mut skip = first;
    for stored in stack {
        let row_bytes = stored.width() * dtype.size_in_bytes();
        let count = stored.height().saturating_sub(skip).min(bytes.len() / row_bytes);
        if count > 0 {
            let (target, rest) = bytes.split_at_mut(count * row_bytes);
            stored.rows(skip..skip + count).read_as(dtype, target)?;
            bytes = rest;
        }
        skip = skip.saturating_sub(stored.height());
    }
    bytes.fill(0);
    Ok(())
}
