//! What a kernel is given, and the little that running one asks of a GPU.
//!
//! Kernels trust their arguments, so every tensor's shape and type is checked as it becomes a [`View`].
//! There is one stream and memory is freed in its order: a tensor need only outlive the launch call.

use bytemuck::{Pod, Zeroable};
use candle_core::{DType, Device, Result, Tensor, bail};

use super::Cuda;

pub trait Gpu {
    fn device(&self) -> &Device;

    /// f16 or bf16: the type of weights and activations, which the kernels were compiled for.
    fn narrow(&self) -> DType;

    /// Where the storage of a tensor begins.
    fn storage_address(&self, tensor: &Tensor) -> Result<u64>;

    /// # Safety
    /// Nothing may use a value before it is written.
    unsafe fn allocate(&self, height: usize, width: usize, dtype: DType) -> Result<Tensor>;

    /// # Safety
    /// `arguments` must be the kernel's struct, and all that it leads the kernel to must be allocated.
    unsafe fn launch(&self, kernel: &'static str, launch: Launch, arguments: &[u8]) -> Result<()>;

    /// # Safety
    /// The views must be allocated, with shapes that agree, and only `out` may be f32.
    unsafe fn multiply(&self, product: &Product) -> Result<()>;
}

/// `out = scale · x · weightsᵀ`, summed in f32.
pub struct Product {
    pub out: View,
    pub x: View,
    pub weights: View,
    pub scale: f32,
    /// Whether it is added to what `out` holds.
    pub adds: bool,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Launch {
    pub grid: [u32; 3],
    pub threads: u32,
    pub shared_bytes: u32,
}

/// As in `common.cuh`. The default is an absent matrix.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct View {
    pub address: u64,
    pub stride: u32,
    pub height: u32,
    pub width: u32,
    pub is_f32: u32,
}

/// Values on the device. The default is a null pointer.
#[derive(Clone, Default)]
pub struct Table {
    pub address: u64,
    _storage: Option<Tensor>,
}

impl Launch {
    pub fn new(grid: [usize; 3], threads: usize) -> Self {
        Self { grid: grid.map(|blocks| blocks as u32), threads: threads as u32, shared_bytes: 0 }
    }

    /// For a kernel whose threads each have a `Seat` in one of `runs` runs of `size` columns. Also gives the
    /// number of threads that share a run.
    pub fn in_teams(runs: usize, size: usize) -> (Self, u32) {
        const THREADS: usize = 128;
        let team = size.div_ceil(8).next_power_of_two().min(32);
        (Self::new([runs.div_ceil(THREADS / team), 1, 1], THREADS), team as u32)
    }

    /// For a kernel whose threads each take a `Place` of `out`.
    pub fn covering(out: &View) -> Self {
        Self::new([out.width.div_ceil(256) as usize, out.height.div_ceil(8) as usize, 1], 256)
    }
}

impl Cuda {
    /// A tensor of the narrow type or f32 as a `[height, width]` matrix.
    pub(super) fn view(&self, tensor: &Tensor, height: usize, width: usize) -> Result<View> {
        let stride = match (tensor.dims(), tensor.stride()) {
            _ if tensor.is_contiguous() && tensor.elem_count() == height * width => width,
            (dims, &[stride, 1]) if dims == [height, width] => stride,
            _ => bail!("a kernel needs {height} rows of {width}, and was given {:?}", tensor.layout()),
        };
        let dtype = tensor.dtype();
        if dtype != self.gpu.narrow() && dtype != DType::F32 {
            bail!("a kernel was given {dtype:?}");
        }
        let offset = tensor.layout().start_offset() * dtype.size_in_bytes();
        Ok(View {
            address: self.gpu.storage_address(tensor)? + offset as u64,
            stride: stride as u32,
            height: height as u32,
            width: width as u32,
            is_f32: (dtype == DType::F32).into(),
        })
    }

    /// For what a kernel reads only in the narrow type.
    pub(super) fn narrow_view(&self, tensor: &Tensor, height: usize, width: usize) -> Result<View> {
        self.view(of_type(tensor, self.gpu.narrow())?, height, width)
    }

    /// For what a kernel reads only as f32.
    pub(super) fn wide_view(&self, tensor: &Tensor, height: usize, width: usize) -> Result<View> {
        self.view(of_type(tensor, DType::F32)?, height, width)
    }

    /// A matrix that the caller's kernel is about to fill.
    pub(super) fn output(&self, height: usize, width: usize, dtype: DType) -> Result<(Tensor, View)> {
        // SAFETY: each kernel writes all of its output. The shim checks that, by starting it as NaN.
        let tensor = unsafe { self.gpu.allocate(height, width, dtype) }?;
        let view = self.view(&tensor, height, width)?;
        Ok((tensor, view))
    }

    pub(super) fn upload<T: Pod>(&self, values: &[T]) -> Result<Table> {
        let tensor = Tensor::new(bytemuck::cast_slice::<T, u32>(values), self.gpu.device())?;
        Ok(Table { address: self.gpu.storage_address(&tensor)?, _storage: Some(tensor) })
    }

    /// A view of each item, or null if all are absent, as they are when every job fits in one pass.
    pub(super) fn upload_views<T>(
        &self,
        items: &[Option<T>],
        view: impl Fn(&T) -> Result<View>,
    ) -> Result<Table> {
        if items.iter().all(Option::is_none) {
            return Ok(Table::default());
        }
        let views = items.iter().map(|item| item.as_ref().map_or(Ok(View::default()), &view));
        self.upload(&views.collect::<Result<Vec<_>>>()?)
    }
}

fn of_type(tensor: &Tensor, dtype: DType) -> Result<&Tensor> {
    if tensor.dtype() != dtype {
        bail!("a kernel needs {dtype:?}, and was given {:?}", tensor.dtype());
    }
    Ok(tensor)
}
