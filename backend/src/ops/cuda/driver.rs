//! A real GPU: the only place that launches kernels or calls cuBLAS.

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::{Context, anyhow, ensure};
use candle_core::cuda::cudarc::cublas::result::CublasError;
use candle_core::cuda::cudarc::cublas::{self, sys as blas};
use candle_core::cuda::cudarc::driver::sys::{CUfunction_attribute, CUresult, cuDriverGetVersion};
use candle_core::cuda::cudarc::driver::{CudaContext, CudaFunction, DevicePtr, DriverError, result};
use candle_core::cuda::{CudaDevice, CudaError, CudaStorageSlice, WrapErr};
use candle_core::{DType, Device, Result, Storage, Tensor, bail};

use super::reserve::Failure;
use super::{Gpu, Launch, Product, SharedReserve, View};
use crate::ops::{Fault, synchronize};

const F16_PTX: &str = include_str!(concat!(env!("OUT_DIR"), "/f16.ptx"));
const BF16_PTX: &str = include_str!(concat!(env!("OUT_DIR"), "/bf16.ptx"));

pub struct Driver {
    device: Device,
    cuda: CudaDevice,
    narrow: DType,
    module: &'static str,
    kernels: RefCell<HashMap<&'static str, CudaFunction>>,
    reserve: SharedReserve,
}

impl Driver {
    /// Gives a GPU and its name. Its stream belongs to the calling thread.
    pub fn open(ordinal: usize) -> anyhow::Result<(Device, String)> {
        let count = CudaContext::device_count().map_err(explain)?;
        check_version()?;
        ensure!(
            ordinal < count as usize,
            "there is no GPU {ordinal}: the driver shows {count}, counted from 0"
        );
        let context = CudaContext::new(ordinal).map_err(explain)?;
        let name = context.name()?;
        let (major, minor) = context.compute_capability()?;
        ensure!(major >= 8, "{name} has compute capability {major}.{minor}, and Gavel needs 8.0 or later");
        ensure!(context.has_async_alloc(), "the driver has no memory pools on {name}, and Gavel needs one");

        let device = Device::new_cuda(ordinal)?;
        // After a fault cuBLAS cannot be closed, and cudarc panics over that before the fault is reported.
        std::mem::forget(device.clone());
        let cuda = device.as_cuda_device()?;
        // SAFETY: all work goes to the one stream, which orders it. Tracking costs two events a tensor.
        unsafe { cuda.disable_event_tracking() };
        // Otherwise cuBLAS may add up the shares of a split product in 16 bits.
        let mode = blas::cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
        // SAFETY: the device keeps the handle alive.
        unsafe { blas::cublasSetMathMode(*cuda.cublas_handle().handle(), mode) }.result().w()?;
        // These were compiled for whichever GPU the build named.
        load_candles_kernels(&device)
            .context("this build's kernels do not load; a build with CUDA_COMPUTE_CAP=80 suits every GPU")?;
        Ok((device, name))
    }

    pub fn new(device: &Device, narrow: DType, reserve: SharedReserve) -> Result<Self> {
        let module = match narrow {
            DType::F16 => F16_PTX,
            DType::BF16 => BF16_PTX,
            _ => bail!("there are no kernels for {narrow:?}"),
        };
        let cuda = device.as_cuda_device()?.clone();
        // The driver compiles the whole module for its first kernel, which must not happen in a pass.
        cuda.get_or_load_custom_func("gather", narrow.as_str(), module)?;
        Ok(Self { device: device.clone(), cuda, narrow, module, kernels: RefCell::default(), reserve })
    }

    /// # Safety
    /// As for [`Gpu::multiply`].
    unsafe fn call_cublas(&self, product: &Product) -> std::result::Result<(), CublasError> {
        let Product { out, x, weights, scale, adds } = product;
        let kind = |view: &View| match self.narrow {
            _ if view.is_f32 == 1 => blas::cudaDataType::CUDA_R_32F,
            DType::BF16 => blas::cudaDataType::CUDA_R_16BF,
            _ => blas::cudaDataType::CUDA_R_16F,
        };
        let kept = f32::from(*adds);
        // cuBLAS reads each matrix by columns, and so as its transpose: this is outᵀ = weights · xᵀ.
        // SAFETY: the caller's. The factors are read from the host before it returns.
        unsafe {
            cublas::result::gemm_ex(
                *self.cuda.cublas_handle().handle(),
                blas::cublasOperation_t::CUBLAS_OP_T,
                blas::cublasOperation_t::CUBLAS_OP_N,
                out.width as i32,
                out.height as i32,
                x.width as i32,
                std::ptr::from_ref(scale).cast(),
                weights.address as *const _,
                kind(weights),
                weights.stride as i32,
                x.address as *const _,
                kind(x),
                x.stride as i32,
                (&raw const kept).cast(),
                out.address as *mut _,
                kind(out),
                out.stride as i32,
                blas::cublasComputeType_t::CUBLAS_COMPUTE_32F,
                blas::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        }
    }

    fn diagnose(&self, error: CublasError) -> Failure {
        use blas::cublasStatus_t::*;
        // After a kernel's fault every product fails, and only the driver says why.
        if let Err(fault) = synchronize(&self.device) {
            return Failure { error: fault, may_lack_memory: false };
        }
        // A kernel that cuBLAS has no room to load is reported as one of these.
        let may_lack_memory =
            matches!(error.0, CUBLAS_STATUS_INTERNAL_ERROR | CUBLAS_STATUS_EXECUTION_FAILED);
        Failure { error: CudaError::Cublas(error).into(), may_lack_memory }
    }
}

/// The driver takes seconds to compile each of candle's modules, when one is first used. This uses each that Gavel
/// needs, while the front expects the wait.
fn load_candles_kernels(device: &Device) -> Result<()> {
    let x = Tensor::new(&[[1f32, 2.0], [3.0, 4.0]], device)?;
    let affine = (&x * 2.0)?;
    let binary = (affine + &x)?;
    let unary = binary.cos()?;
    let indexing = unary.index_select(&Tensor::new(&[1u32, 0], device)?, 0)?;
    let reduce = indexing.sum_keepdim(1)?;
    let cast = reduce.to_dtype(DType::F16)?;
    let fill = Tensor::ones((2, 1), DType::F16, device)?;
    Tensor::cat(&[cast, fill], 1)?;
    synchronize(device)
}

/// What an error of the driver's or cuBLAS's amounts to.
pub fn fault_of(error: &(dyn std::error::Error + 'static)) -> Option<Fault> {
    match error.downcast_ref()? {
        CudaError::Cuda(cuda) | CudaError::Load { cuda, .. } => match cuda.0 {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Some(Fault::OutOfDeviceMemory),
            CUresult::CUDA_ERROR_ILLEGAL_ADDRESS
            | CUresult::CUDA_ERROR_MISALIGNED_ADDRESS
            | CUresult::CUDA_ERROR_ILLEGAL_INSTRUCTION
            | CUresult::CUDA_ERROR_ASSERT
            | CUresult::CUDA_ERROR_LAUNCH_FAILED
            | CUresult::CUDA_ERROR_LAUNCH_TIMEOUT
            | CUresult::CUDA_ERROR_ECC_UNCORRECTABLE => Some(Fault::DeviceStopped),
            _ => None,
        },
        CudaError::Cublas(CublasError(blas::cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED)) => {
            Some(Fault::OutOfDeviceMemory)
        }
        _ => None,
    }
}

/// A driver cannot compile the kernels of a later toolkit, and cuBLAS would fail first with no word of why.
fn check_version() -> anyhow::Result<()> {
    let needed: i32 = env!("TOOLKIT_VERSION").parse()?;
    let mut found = 0;
    // SAFETY: it writes the one integer.
    unsafe { cuDriverGetVersion(&raw mut found) }.result().map_err(explain)?;
    let name = |version: i32| format!("{}.{}", version / 1000, version % 1000 / 10);
    ensure!(
        found >= needed,
        "the NVIDIA driver supports CUDA {}, and this build needs {}; upgrade the driver, or build with a toolkit \
         that it supports (12.2 or later)",
        name(found),
        name(needed)
    );
    Ok(())
}

fn explain(DriverError(code): DriverError) -> anyhow::Error {
    let cause = match code {
        CUresult::CUDA_ERROR_STUB_LIBRARY => {
            "libcuda.so.1 is the toolkit's stub, not a driver; install the NVIDIA driver, and take `stubs` \
             out of LD_LIBRARY_PATH"
        }
        CUresult::CUDA_ERROR_NO_DEVICE => {
            "the driver shows no GPU; check nvidia-smi, CUDA_VISIBLE_DEVICES and a container's --gpus"
        }
        CUresult::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH => {
            "the NVIDIA driver's library and kernel module differ; reboot to finish its upgrade"
        }
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => "other processes have filled the GPU's memory",
        _ => "the NVIDIA driver does not start; check nvidia-smi",
    };
    anyhow!("{cause} ({code:?})")
}

impl Gpu for Driver {
    fn device(&self) -> &Device {
        &self.device
    }

    fn narrow(&self) -> DType {
        self.narrow
    }

    fn storage_address(&self, tensor: &Tensor) -> Result<u64> {
        let (storage, _) = tensor.storage_and_layout();
        let Storage::Cuda(storage) = &*storage else { bail!("a kernel was given a tensor on the host") };
        Ok(match &storage.slice {
            CudaStorageSlice::F16(slice) => slice.device_ptr(slice.stream()).0,
            CudaStorageSlice::BF16(slice) => slice.device_ptr(slice.stream()).0,
            CudaStorageSlice::F32(slice) => slice.device_ptr(slice.stream()).0,
            CudaStorageSlice::U8(slice) => slice.device_ptr(slice.stream()).0,
            CudaStorageSlice::U32(slice) => slice.device_ptr(slice.stream()).0,
            _ => bail!("no kernel reads {:?}", tensor.dtype()),
        })
    }

    unsafe fn allocate(&self, height: usize, width: usize, dtype: DType) -> Result<Tensor> {
        // SAFETY: the caller's.
        unsafe { Tensor::empty((height, width), dtype, &self.device) }
    }

    unsafe fn launch(&self, kernel: &'static str, launch: Launch, arguments: &[u8]) -> Result<()> {
        let function = match self.kernels.borrow_mut().entry(kernel) {
            Entry::Occupied(known) => known.get().cu_function(),
            Entry::Vacant(place) => {
                let function = self
                    .cuda
                    .get_or_load_custom_func(kernel, self.narrow.as_str(), self.module)?
                    .into_cuda_function();
                // A kernel must ask for more than 48 KiB. Each is always launched with the same amount.
                let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                function.set_attribute(limit, launch.shared_bytes as i32).w()?;
                place.insert(function).cu_function()
            }
        };
        let stream = self.cuda.cuda_stream().cu_stream();
        let block = (launch.threads, 1, 1);
        let parameters = &mut [arguments.as_ptr().cast_mut().cast()];
        // SAFETY: the caller's. The driver copies the one parameter before it returns.
        unsafe {
            result::launch_kernel(
                function,
                launch.grid.into(),
                block,
                launch.shared_bytes,
                stream,
                parameters,
            )
        }
        .w()
    }

    unsafe fn multiply(&self, product: &Product) -> Result<()> {
        // SAFETY: the caller's.
        let cublas = || unsafe { self.call_cublas(product) }.map_err(|error| self.diagnose(error));
        self.reserve.borrow_mut().call(product, self.narrow, cublas)
    }
}
