//! Reads rows of a stored tensor. A *stack* is a list of such rows that are joined, top to bottom, into one
//! matrix.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor, bail};
use gavel_kernels::fp8;

use super::fp8::Scales;
use super::raw::Raw;

/// Rows of a tensor on disk, its trailing dimensions flattened.
#[derive(Clone, Debug)]
pub struct Stored {
    raw: Arc<Raw>,
    /// Present if the weights are FP8, on disk or from the moment that they are read.
    scales: Option<Arc<Scales>>,
    rows: Range<usize>,
}

impl Stored {
    pub(super) fn new(raw: Raw, scales: Option<Scales>) -> Self {
        Self { rows: 0..raw.height, raw: Arc::new(raw), scales: scales.map(Arc::new) }
    }

    pub fn height(&self) -> usize {
        self.rows.len()
    }

    pub fn width(&self) -> usize {
        self.raw.width
    }

    pub fn is_fp8(&self) -> bool {
        self.scales.is_some()
    }

    /// Gives the narrowest float type that holds its values exactly.
    pub fn dtype(&self) -> DType {
        if self.is_computed() { DType::F32 } else { self.raw.dtype }
    }

    /// Gives the narrowest float type that holds every tensor of a stack exactly.
    pub fn common_dtype(stack: &[Self]) -> DType {
        let first = stack[0].dtype();
        if stack.iter().all(|stored| stored.dtype() == first) { first } else { DType::F32 }
    }

    /// Splits a stack wherever it changes between FP8 and floats.
    pub fn runs(stack: &[Self]) -> impl Iterator<Item = &[Self]> {
        stack.chunk_by(|above, below| above.is_fp8() == below.is_fp8())
    }

    /// Gives the pieces that make up these rows of a stack.
    pub fn slice(stack: &[Self], rows: Range<usize>) -> Vec<Self> {
        let mut pieces = Vec::new();
        let mut first = 0;
        for stored in stack {
            let inside =
                rows.start.saturating_sub(first)..rows.end.saturating_sub(first).min(stored.height());
            if !inside.is_empty() {
                pieces.push(stored.rows(inside));
            }
            first += stored.height();
        }
        pieces
    }

    pub fn rows(&self, rows: Range<usize>) -> Self {
        assert!(rows.end <= self.height());
        Self { rows: self.rows.start + rows.start..self.rows.start + rows.end, ..self.clone() }
    }

    /// Loads the rows as a tensor of `[height, width]`, in [`Self::dtype`].
    pub fn load(&self, device: &Device) -> Result<Tensor> {
        if self.is_computed() {
            return Tensor::from_vec(self.floats()?, (self.height(), self.width()), device);
        }
        self.raw.tensor(self.rows.clone(), device)
    }

    /// Fills `bytes` with the values in `dtype`, which is [`Self::dtype`] or f32.
    pub fn read_as(&self, dtype: DType, bytes: &mut [u8]) -> Result<()> {
        if dtype == self.raw.dtype && !self.is_computed() {
            return Ok(self.raw.read_into(self.rows.start, bytes)?);
        }
        bytes.copy_from_slice(bytemuck::cast_slice(&self.floats()?));
        Ok(())
    }

    /// Reads the codes and scales of a stack that is all FP8 and not empty.
    pub fn read_fp8(stack: &[Self]) -> Result<fp8::Rows> {
        let mut all = fp8::Rows { width: stack[0].width(), ..fp8::Rows::default() };
        for stored in stack {
            let Some(scales) = &stored.scales else { bail!("`{}` is not FP8", stored.raw.name) };
            let rows = scales.read(&stored.raw, stored.rows.clone())?;
            all.codes.extend(rows.codes);
            all.scales.extend(rows.scales);
        }
        Ok(all)
    }

    /// Whether its values are worked out from what is on disk.
    fn is_computed(&self) -> bool {
        self.is_fp8() || self.raw.update.is_some()
    }

    fn floats(&self) -> Result<Vec<f32>> {
        match &self.scales {
            Some(scales) => Ok(scales.read(&self.raw, self.rows.clone())?.weights()),
            None => self.raw.floats(self.rows.clone()),
        }
    }
}
