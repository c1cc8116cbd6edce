//! The pool that every tensor comes from, and the cap on it.
//!
//! The driver refuses an allocation that would take the pool over its size. The context, kernels and
//! cuBLAS's reserve lie outside it, so the size is the cap less what they hold, and less room for one more kernel.

use std::cell::RefCell;
use std::mem::MaybeUninit;
use std::rc::Rc;
use std::sync::Arc;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::result::{self, device, mem_pool};
use candle_core::cuda::cudarc::driver::sys::CUmemPool_attribute::{self, *};
use candle_core::cuda::cudarc::driver::{CudaContext, sys};
use candle_core::{DType, Device, Result, Tensor, bail};

use super::allocator::{self, GRANULE};
use super::reserve::{Card, RESERVE_BYTES, Reserve};
use crate::ops::synchronize;

/// The driver gives only the whole GPU's use. More than this is taken to be other processes'.
const LARGEST_CONTEXT: u64 = 1 << 30;
/// cuBLAS loads a kernel before anything can be given up for it, so this much of a cap is always left unused.
const KERNEL_BYTES: u64 = 32 << 20;

pub struct Pool {
    context: Arc<CudaContext>,
    /// What this process holds on the GPU besides the pool, and besides what cuBLAS takes beyond its reserve.
    outside: u64,
}

/// One for the process, whichever types its products have.
pub type SharedReserve = Rc<RefCell<Reserve<Arc<CudaContext>>>>;

/// Memory straight from the driver.
pub struct Allocation(sys::CUdeviceptr);

impl Card for Arc<CudaContext> {
    type Block = Allocation;

    fn free_bytes(&self) -> Option<u64> {
        self.mem_get_info().ok().map(|(free, _)| free as u64)
    }

    fn allocate(&self, bytes: u64) -> Option<Allocation> {
        self.bind_to_thread().ok()?;
        // SAFETY: the memory is never read.
        unsafe { result::malloc_sync(bytes as usize) }.ok().map(Allocation)
    }

    fn charge(&self, bytes: u64) {
        allocator::add_excess(bytes);
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: nothing else has this address. If the context is spoilt, the next pass or ping reports that.
        let _ = unsafe { result::free_sync(self.0) };
    }
}

impl Pool {
    pub fn empty_reserve(device: &Device) -> Result<SharedReserve> {
        let context = device.as_cuda_device()?.cuda_stream().context().clone();
        let reserve = Rc::new(RefCell::new(Reserve::new(context)));
        // Freeing it waits for the device, which after a fault may never answer.
        std::mem::forget(reserve.clone());
        Ok(reserve)
    }

    /// Call once the kernels have run, and before the weights are loaded.
    pub fn new(device: &Device, reserve: &SharedReserve) -> Result<Self> {
        synchronize(device)?;
        let mut pool = Self { context: device.as_cuda_device()?.cuda_stream().context().clone(), outside: 0 };
        // SAFETY: the pool is the device's own, and trimming frees only what no tensor uses.
        unsafe { mem_pool::trim_to(pool.handle()?, 0) }.w()?;
        let (free, total) = pool.context.mem_get_info().w()?;
        pool.outside = ((total - free) as u64).saturating_sub(pool.used_bytes()).min(LARGEST_CONTEXT);
        reserve.borrow_mut().hold()?;
        pool.outside += RESERVE_BYTES;
        Ok(pool)
    }

    /// Replaces the device's pool with one that keeps what it has taken, and stays under `cap`.
    pub fn limit(&mut self, cap: Option<u64>) -> Result<()> {
        self.outside += self.count(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT);
        let total = self.context.total_mem().w()? as u64;
        let share = cap.unwrap_or(total).min(total).saturating_sub(self.outside + KERNEL_BYTES);
        // To the driver a size of 0 is no limit.
        if share < GRANULE {
            bail!("it leaves no room beside the CUDA context");
        }
        let ordinal = self.context.ordinal() as i32;
        let size = (share / GRANULE * GRANULE) as usize;
        let mut properties = MaybeUninit::<sys::CUmemPoolProps>::zeroed();
        let mut keep_everything = u64::MAX;
        // SAFETY: zeros are the C struct's defaults, and its other fields vary with the toolkit. In all of
        // them a location is its type and then the ordinal. The threshold is a u64. The pool is never freed.
        unsafe {
            let properties = properties.as_mut_ptr();
            (&raw mut (*properties).allocType).write(sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED);
            let location = [sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32, ordinal];
            (&raw mut (*properties).location).cast::<[i32; 2]>().write(location);
            (&raw mut (*properties).maxSize).write(size);
            let pool = mem_pool::create(properties).w()?;
            let threshold = (&raw mut keep_everything).cast();
            mem_pool::set_attribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, threshold).w()?;
            if let Some(cap) = cap {
                allocator::enforce_cap(pool, cap, share);
            }
            device::set_mem_pool(self.context.cu_device(), pool).w()
        }
    }

    /// Grows the pool until `peak` is used. What it has taken, it keeps.
    pub fn reserve(&self, device: &Device, peak: u64) -> Result<()> {
        let missing = peak.saturating_sub(self.used_bytes()) / GRANULE * GRANULE;
        if missing > 0 {
            drop(Tensor::zeros(missing as usize, DType::U8, device)?);
        }
        synchronize(device)
    }

    pub fn used_bytes(&self) -> u64 {
        self.outside + allocator::excess_bytes() + self.count(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)
    }

    pub fn peak_bytes(&self) -> u64 {
        self.outside + allocator::excess_bytes() + self.count(CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)
    }

    /// What is used, and what [`Self::limit`] will hold back.
    pub fn committed_bytes(&self) -> u64 {
        self.used_bytes() + KERNEL_BYTES + GRANULE
    }

    pub fn free_bytes(&self) -> u64 {
        self.context.free_bytes().unwrap_or(0)
    }

    fn handle(&self) -> Result<sys::CUmemoryPool> {
        // SAFETY: the device is the context's.
        unsafe { device::get_mem_pool(self.context.cu_device()) }.w()
    }

    fn count(&self, attribute: CUmemPool_attribute) -> u64 {
        // SAFETY: the pool is the device's own, and only its counts are asked for.
        self.handle().map_or(0, |pool| unsafe { allocator::count(pool, attribute) })
    }
}
