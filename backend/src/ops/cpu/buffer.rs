//! Between candle's tensors and the slices that kernels work on.

use std::ops::Range;

use candle_core::{Device, Result, Storage, StorageRef, Tensor, bail};
use gavel_kernels::prefetch_to_write;

use super::lanes::{LANES, Line};

/// Keeps a tensor's storage borrowed while [`Rows`] of it are in use.
pub struct Borrowed<'a> {
    storage: StorageRef<'a>,
    start: usize,
    stride: usize,
    height: usize,
    width: usize,
}

/// An f32 matrix whose rows are each contiguous.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub values: &'a [f32],
    pub stride: usize,
    pub height: usize,
    pub width: usize,
}

/// A result that tasks fill in disjoint places. It is not zeroed first, which would cost a sweep of memory.
pub struct Output {
    values: Vec<f32>,
    /// Where the first row begins, as an index and as an address.
    offset: usize,
    start: *mut f32,
    height: usize,
    width: usize,
    stride: usize,
}

impl<'a> Borrowed<'a> {
    /// Takes a matrix, or a vector as a matrix of one row.
    pub fn new(tensor: &'a Tensor) -> Result<Self> {
        let (storage, layout) = tensor.storage_and_layout();
        let (height, width, stride) = match (layout.dims(), layout.stride()) {
            (&[width], &[1]) => (1, width, 0),
            (&[height, width], &[stride, 1]) => (height, width, stride),
            _ => bail!("the CPU ops need contiguous rows, not {layout:?}"),
        };
        Ok(Self { storage, start: layout.start_offset(), stride, height, width })
    }

    pub fn each(tensors: impl IntoIterator<Item = Option<&'a Tensor>>) -> Result<Vec<Option<Self>>> {
        tensors.into_iter().map(|tensor| tensor.map(Self::new).transpose()).collect()
    }

    pub fn rows(&self) -> Result<Rows<'_>> {
        let Storage::Cpu(storage) = &*self.storage else { bail!("the CPU ops were given a tensor on a GPU") };
        Ok(Rows {
            values: &storage.as_slice()?[self.start..],
            stride: self.stride,
            height: self.height,
            width: self.width,
        })
    }

    pub fn rows_of_each(tensors: &[Option<Self>]) -> Result<Vec<Option<Rows<'_>>>> {
        tensors.iter().map(|tensor| tensor.as_ref().map(Self::rows).transpose()).collect()
    }
}

/// Binds each name to the [`Rows`] of a tensor, for the rest of the block.
macro_rules! borrow_rows {
    ($($name:ident = $tensor:expr),+) => {
        $(
            let borrowed = $crate::ops::cpu::buffer::Borrowed::new($tensor)?;
            let $name = borrowed.rows()?;
        )+
    };
}
pub(super) use borrow_rows;

impl<'a> Rows<'a> {
    #[inline(always)]
    pub fn row(&self, row: usize) -> &'a [f32] {
        &self.values[row * self.stride..][..self.width]
    }

    #[inline(always)]
    pub fn head(&self, row: usize, head: usize, head_size: usize) -> &'a [f32] {
        &self.row(row)[head * head_size..][..head_size]
    }
}

// SAFETY: shared access only fills it, and each thread keeps to places of its own.
unsafe impl Sync for Output {}

impl Output {
    pub fn new(height: usize, width: usize) -> Self {
        Self::with_stride(height, width, width)
    }

    /// Its rows begin on cache lines, and do not share cache sets, which suits a product's inputs. Some of candle's
    /// own ops need a contiguous copy.
    pub fn padded(height: usize, width: usize) -> Self {
        Self::with_stride(height, width, width.next_multiple_of(LANES) + LANES)
    }

    fn with_stride(height: usize, width: usize, stride: usize) -> Self {
        let mut values = Vec::<f32>::with_capacity(LANES + height * stride);
        let offset = values.as_ptr().addr().wrapping_neg() % size_of::<Line>() / size_of::<f32>();
        values.resize(offset, 0.0);
        Self { start: values.spare_capacity_mut().as_mut_ptr().cast(), values, offset, height, width, stride }
    }

    /// Asks for the memory that a write to these columns will need. Another core may hold it.
    #[inline(always)]
    pub fn expect(&self, row: usize, columns: Range<usize>) {
        let end = if columns.end == self.width { self.stride } else { columns.end };
        for column in (columns.start..end).step_by(LANES) {
            prefetch_to_write(self.start.wrapping_add(row * self.stride + column));
        }
    }

    /// # Safety
    /// No other thread may write these columns of this row.
    #[inline(always)]
    pub unsafe fn write(&self, row: usize, column: usize, values: &[f32]) {
        assert!(row < self.height && !values.is_empty() && column + values.len() <= self.width);
        let (lines, rest) = values.as_chunks::<LANES>();
        // SAFETY: in bounds by the assertion, and exclusive by the caller's promise.
        unsafe {
            let first = self.start.add(row * self.stride + column).cast::<[f32; LANES]>();
            for (index, &line) in lines.iter().enumerate() {
                first.add(index).write(line);
                // This keeps the compiler from calling `memcpy`, which costs more than a few lines do.
                std::hint::black_box(());
            }
            if !rest.is_empty() {
                first.add(lines.len()).cast::<f32>().copy_from_nonoverlapping(rest.as_ptr(), rest.len());
            }
            if column + values.len() == self.width {
                self.pad(row);
            }
        }
    }

    /// Whoever ends a row does this, since one thread doing every row would keep the others waiting.
    ///
    /// # Safety
    /// The row must be inside the output, and no other thread may pad it.
    #[inline(always)]
    unsafe fn pad(&self, row: usize) {
        // SAFETY: by the caller's promise.
        unsafe { self.start.add(row * self.stride + self.width).write_bytes(0, self.stride - self.width) }
    }

    /// # Safety
    /// Every element must have been written.
    pub unsafe fn finish(mut self) -> Result<Tensor> {
        let Self { offset, height, width, stride, .. } = self;
        let count = height * stride;
        // SAFETY: within the capacity. The caller promises every row's end, with which its padding was zeroed.
        unsafe { self.values.set_len(offset + count) };
        // Each view costs three allocations, and one is enough if the padding has room for the offset.
        if offset + width <= stride {
            self.values.truncate(count);
            return Tensor::from_vec(self.values, (height, stride), &Device::Cpu)?.narrow(1, offset, width);
        }
        let all = Tensor::from_vec(self.values, offset + count, &Device::Cpu)?;
        all.narrow(0, offset, count)?.reshape((height, stride))?.narrow(1, 0, width)
    }

    /// Fills it on all threads. `fill` gets a row's number and the row, which is zeroed.
    pub fn by_rows(self, fill: impl Fn(usize, &mut [f32]) + Sync) -> Result<Tensor> {
        let zeros = vec![0.0; self.width];
        let source = Rows { values: &zeros, stride: 0, height: self.height, width: self.width };
        self.changed_copy(source, fill)
    }

    /// Copies each row of `source` on all threads, and lends the copy to `change` with the row's number.
    pub fn changed_copy(self, source: Rows, change: impl Fn(usize, &mut [f32]) + Sync) -> Result<Tensor> {
        // About a microsecond's work, which is what handing it to another thread costs.
        const TASK_VALUES: usize = 2 << 10;
        assert_eq!((source.height, source.width), (self.height, self.width));
        let task_rows = TASK_VALUES.div_ceil(self.width);
        let output = &self;
        gavel_kernels::for_each_task(
            self.height.div_ceil(task_rows),
            || (),
            |(), task| {
                for row in (task * task_rows..output.height).take(task_rows) {
                    // SAFETY: the row is inside the output, belongs to this task, and is written before it is lent.
                    let values = unsafe {
                        let first = output.start.add(row * output.stride);
                        first.copy_from_nonoverlapping(source.row(row).as_ptr(), output.width);
                        output.pad(row);
                        std::slice::from_raw_parts_mut(first, output.width)
                    };
                    change(row, values);
                }
            },
        );
        // SAFETY: the tasks cover every row, whole.
        unsafe { self.finish() }
    }
}
