//! One tensor on disk, and how its values are read.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use candle_core::{DType, Device, Tensor};

use crate::progress::Progress;

/// Rows of a tensor on disk, its trailing dimensions flattened.
#[derive(Clone, Debug)]
pub struct Stored {
    pub(super) file: Arc<File>,
    pub(super) offset: u64,
    pub(super) dtype: DType,
    pub(super) height: usize,
    pub(super) width: usize,
    pub(super) progress: Progress,
}

impl Stored {
    pub fn height(&self) -> usize {
        self.height
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The narrowest type that holds every tensor of a stack exactly.
    pub fn common_dtype(stack: &[Self]) -> DType {
        if stack.iter().all(|stored| stored.dtype == stack[0].dtype) { stack[0].dtype } else { DType::F32 }
    }

    pub fn rows(&self, rows: Range<usize>) -> Self {
        assert!(rows.end <= self.height);
        let offset = self.offset + (rows.start * self.width * self.dtype.size_in_bytes()) as u64;
        Self { offset, height: rows.len(), ..self.clone() }
    }

    /// `[height, width]`, in the stored type.
    pub fn load(&self, device: &Device) -> candle_core::Result<Tensor> {
        let mut bytes = vec![0; self.height * self.width * self.dtype.size_in_bytes()];
        self.read_as(self.dtype, &mut bytes)?;
        Tensor::from_raw_buffer(&bytes, self.dtype, &[self.height, self.width], device)
    }

    /// Fills `bytes` with the values in `dtype`, which is the stored type or f32.
    pub fn read_as(&self, dtype: DType, bytes: &mut [u8]) -> candle_core::Result<()> {
        const CHUNK_BYTES: usize = 16 << 20;
        if dtype != self.dtype {
            let wide = self.load(&Device::Cpu)?.to_dtype(dtype)?.flatten_all()?.to_vec1::<f32>()?;
            bytes.copy_from_slice(bytemuck::cast_slice(&wide));
            return Ok(());
        }
        for (chunk, offset) in bytes.chunks_mut(CHUNK_BYTES).zip((self.offset..).step_by(CHUNK_BYTES)) {
            self.file.read_exact_at(chunk, offset)?;
            self.progress.tick();
        }
        Ok(())
    }
}
