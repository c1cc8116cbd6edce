//! A matrix of weights, from the checkpoint's files to the form that the kernels multiply.

use std::ops::Range;

use candle_core::{Result, Tensor, bail};
use gavel_kernels::{Encoding, Inputs, InstructionSet, Line, Outputs, PANEL_ROWS, Shape, Sink};
use memmap2::Mmap;
use rayon::prelude::*;

use super::buffer::{Output, Rows, borrow_rows};
use super::choice::float;
use super::lanes::{prefetch_all, vectorize};
use super::rowwise::update;
use super::store::{WeightStore, Writer};
use crate::progress::Progress;
use crate::weights::Stored;

/// Panels that are read, packed and written together.
const BATCH_PANELS: usize = 4;

pub struct Packed {
    shape: Shape,
    bytes: Mmap,
}

/// What is added to a product.
#[derive(Clone, Copy, Default)]
pub struct Terms<'a> {
    /// It is added to each row before the matrices' outputs are combined.
    pub bias: Option<&'a [f32]>,
    /// It is added last.
    pub residual: Option<Rows<'a>>,
}

/// Makes one result of the matrices' outputs, in the place of the first's, and stores it.
struct Finishing<'a, F> {
    set: InstructionSet,
    terms: Terms<'a>,
    combine: F,
    output: Output,
    progress: &'a Progress,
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

    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// `x · matrixᵀ` for matrices of one shape. `combine` leaves the result in the first one's outputs.
    pub fn multiply<const MATRICES: usize>(
        set: InstructionSet,
        x: &Tensor,
        matrices: [&Self; MATRICES],
        terms: Terms,
        progress: &Progress,
        combine: impl Fn(&mut Outputs<MATRICES>) + Sync,
    ) -> Result<Tensor> {
        let (tokens, width) = x.dims2()?;
        let shape = matrices[0].shape;
        if width != shape.width {
            bail!("a product of {width} columns with a matrix of {}", shape.width);
        }
        borrow_rows!(x = x);
        let inputs = Inputs { values: x.values, stride: x.stride, tokens };
        let output = match terms.residual {
            None => Output::padded(tokens, shape.height),
            Some(rows) if (rows.height, rows.width) == (tokens, shape.height) => {
                Output::new(tokens, shape.height)
            }
            Some(rows) => {
                bail!("cannot add a product with {shape:?} to {} rows of {}", rows.height, rows.width)
            }
        };
        let sink = Finishing { set, terms, combine, output, progress };
        gavel_kernels::multiply(set, inputs, matrices.map(Self::weights), &sink);
        // SAFETY: a product gives its sink every output.
        unsafe { sink.output.finish() }
    }

    pub fn gather(&self, rows: &[u32]) -> Result<Tensor> {
        if let Some(row) = rows.iter().find(|&&row| row as usize >= self.shape.height) {
            bail!("row {row} is outside a matrix of {} rows", self.shape.height);
        }
        let weights = self.weights();
        Output::new(rows.len(), self.shape.width)
            .by_rows(|index, values| weights.read_row(rows[index] as usize, values))
    }

    fn weights(&self) -> gavel_kernels::Packed<'_> {
        gavel_kernels::Packed::new(self.shape, bytemuck::cast_slice(&self.bytes))
    }
}

impl<const MATRICES: usize, F: Fn(&mut Outputs<MATRICES>) + Sync> Sink<MATRICES> for Finishing<'_, F> {
    fn expect(&self, tokens: Range<usize>, columns: Range<usize>) {
        if let Some(bias) = self.terms.bias {
            prefetch_all(&bias[columns.clone()]);
        }
        for token in tokens {
            self.output.expect(token, columns.clone());
            if let Some(residual) = self.terms.residual {
                prefetch_all(&residual.row(token)[columns.clone()]);
            }
        }
    }

    fn take(&self, mut outputs: Outputs<MATRICES>) {
        let (tokens, columns, stride) = (outputs.tokens.clone(), outputs.columns.clone(), outputs.stride);
        let in_values = |token: usize| {
            let first = (token - tokens.start) * stride;
            first..first + columns.len()
        };
        vectorize!(self.set, |_| {
            if let Some(bias) = self.terms.bias {
                for token in tokens.clone() {
                    update(&mut outputs.values[0][in_values(token)], &bias[columns.start..], |sum, term| {
                        sum + term
                    });
                }
            }
            (self.combine)(&mut outputs);
            for token in tokens.clone() {
                let row = &mut outputs.values[0][in_values(token)];
                if let Some(residual) = self.terms.residual {
                    update(row, &residual.row(token)[columns.start..], |sum, term| sum + term);
                }
                // SAFETY: a product gives its sink each output once.
                unsafe { self.output.write(token, columns.start, row) };
            }
        });
    }

    fn tick(&self) {
        self.progress.tick();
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
