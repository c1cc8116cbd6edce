//! The bytes of a tensor on disk.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor};

use super::adapter::Update;
use crate::progress::Progress;

/// The place of a tensor in its file. Its trailing dimensions are flattened into `width`.
#[derive(Debug)]
pub struct Raw {
    pub name: String,
    pub file: Arc<File>,
    pub offset: u64,
    /// `U8` for FP8 codes.
    pub dtype: DType,
    pub height: usize,
    pub width: usize,
    /// What an adapter adds. Only [`Self::floats`] includes it.
    pub update: Option<Arc<Update>>,
    pub progress: Progress,
}

impl Raw {
    /// Fills `bytes` with the rows from `first` on.
    pub fn read_into(&self, first: usize, bytes: &mut [u8]) -> io::Result<()> {
        const CHUNK_BYTES: usize = 16 << 20;
        let start = self.offset + (first * self.row_bytes()) as u64;
        for (chunk, offset) in bytes.chunks_mut(CHUNK_BYTES).zip((start..).step_by(CHUNK_BYTES)) {
            self.file.read_exact_at(chunk, offset)?;
            self.progress.tick();
        }
        Ok(())
    }

    pub fn bytes(&self, rows: Range<usize>) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; rows.len() * self.row_bytes()];
        self.read_into(rows.start, &mut bytes)?;
        Ok(bytes)
    }

    pub fn tensor(&self, rows: Range<usize>, device: &Device) -> Result<Tensor> {
        Tensor::from_raw_buffer(&self.bytes(rows.clone())?, self.dtype, &[rows.len(), self.width], device)
    }

    pub fn floats(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        let mut values =
            self.tensor(rows.clone(), &Device::Cpu)?.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?;
        if let Some(update) = &self.update {
            update.add_to(&mut values, rows)?;
        }
        Ok(values)
    }

    fn row_bytes(&self) -> usize {
        self.width * self.dtype.size_in_bytes()
    }
}
