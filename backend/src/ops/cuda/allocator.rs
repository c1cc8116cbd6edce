//! The one way into the pool, and why it last refused.
//!
//! candle allocates inside each of its ops and has no hook for that. So this program defines the driver's
//! `cuMemAllocAsync` itself, which the linker prefers, and calls the driver's from there.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{LazyLock, OnceLock};

use candle_core::cuda::cudarc::driver::result::{self, mem_pool};
use candle_core::cuda::cudarc::driver::sys::CUmemPool_attribute::{self, *};
use candle_core::cuda::cudarc::driver::sys::{self, CUdeviceptr, CUmemoryPool, CUresult, CUstream};
use nix::libc;

use super::reserve::RESERVE_BYTES;
use crate::ops::Shortage;

/// Pools grow by this much at a time.
pub const GRANULE: u64 = 32 << 20;

type Allocate = unsafe extern "C" fn(*mut CUdeviceptr, usize, CUstream) -> CUresult;

static DRIVERS_OWN: LazyLock<Allocate> = LazyLock::new(|| {
    // SAFETY: the driver's function of this name has this type.
    let found = unsafe {
        let symbol = libc::dlsym(libc::RTLD_NEXT, c"cuMemAllocAsync".as_ptr());
        std::mem::transmute::<*mut c_void, Option<Allocate>>(symbol)
    };
    found.expect("a driver that has memory pools can allocate from them")
});
static CAPPED: OnceLock<CappedPool> = OnceLock::new();
/// What cuBLAS has taken beyond its reserve.
static EXCESS_BYTES: AtomicU64 = AtomicU64::new(0);
/// The size of the last allocation that was refused for good.
static REFUSED_BYTES: AtomicU64 = AtomicU64::new(0);

struct CappedPool {
    handle: usize,
    cap: u64,
    /// What the cap left for the pool when that was made.
    share: u64,
}

/// # Safety
/// As for the driver's function.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemAllocAsync(address: *mut CUdeviceptr, bytes: usize, stream: CUstream) -> CUresult {
    let attempt = || match CAPPED.get() {
        Some(pool) if !pool.make_room(bytes as u64) => CUresult::CUDA_ERROR_OUT_OF_MEMORY,
        // SAFETY: the caller's.
        _ => unsafe { DRIVERS_OWN(address, bytes, stream) },
    };
    let mut outcome = attempt();
    if outcome == CUresult::CUDA_ERROR_OUT_OF_MEMORY {
        // The pool can join and move freed blocks only once the work that used them is done.
        // SAFETY: the caller's.
        outcome = match unsafe { sys::cuStreamSynchronize(stream) } {
            CUresult::CUDA_SUCCESS => attempt(),
            fault => fault,
        };
    }
    if outcome == CUresult::CUDA_ERROR_OUT_OF_MEMORY {
        REFUSED_BYTES.store(bytes as u64, Ordering::Relaxed);
    }
    outcome
}

/// From now on, what cuBLAS takes beyond its reserve comes out of the pool's `share` of the `cap`.
///
/// # Safety
/// The pool must never be destroyed.
pub unsafe fn enforce_cap(pool: CUmemoryPool, cap: u64, share: u64) {
    CAPPED.get_or_init(|| CappedPool { handle: pool as usize, cap, share });
}

pub fn add_excess(bytes: u64) {
    EXCESS_BYTES.fetch_add(bytes, Ordering::Relaxed);
}

pub fn excess_bytes() -> u64 {
    EXCESS_BYTES.load(Ordering::Relaxed)
}

/// Says why device memory has just run out. Call it on the thread that drives the device.
pub fn shortage() -> Option<Shortage> {
    let free = result::mem_get_info().ok()?.0 as u64;
    let (wanted, full_pool) = match REFUSED_BYTES.load(Ordering::Relaxed) {
        // It was cuBLAS or a kernel, which live outside the pool.
        0 => (RESERVE_BYTES, None),
        bytes => {
            let wanted = bytes.next_multiple_of(GRANULE);
            let is_full =
                |pool: &&CappedPool| pool.count(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT) + wanted > pool.size();
            (wanted, CAPPED.get().filter(is_full))
        }
    };
    Some(match full_pool {
        _ if free < wanted => Shortage::Card { free },
        Some(pool) => Shortage::Cap { cap: pool.cap },
        None => Shortage::Driver { free },
    })
}

impl CappedPool {
    fn size(&self) -> u64 {
        self.share.saturating_sub(excess_bytes()) / GRANULE * GRANULE
    }

    /// Whether the cap allows `bytes` more. The driver knows only the size that the pool was made with.
    fn make_room(&self, bytes: u64) -> bool {
        if excess_bytes() == 0 {
            return true;
        }
        let size = self.size();
        let fits = || self.count(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT) <= size;
        if !fits() {
            // SAFETY: the pool lasts, and trimming frees only what no tensor uses. The next line sees a failure.
            let _ = unsafe { mem_pool::trim_to(self.handle as CUmemoryPool, size as usize) };
        }
        fits() && self.count(CU_MEMPOOL_ATTR_USED_MEM_CURRENT) + bytes <= size
    }

    fn count(&self, attribute: CUmemPool_attribute) -> u64 {
        // SAFETY: the pool lasts.
        unsafe { count(self.handle as CUmemoryPool, attribute) }
    }
}

/// Gives 0 if the context is spoilt, which the next pass or ping reports.
///
/// # Safety
/// The pool must exist, and the attribute must be one of its counts of bytes.
pub unsafe fn count(pool: CUmemoryPool, attribute: CUmemPool_attribute) -> u64 {
    let mut bytes = 0u64;
    // SAFETY: the caller's. Each count is a u64.
    unsafe { mem_pool::get_attribute(pool, attribute, (&raw mut bytes).cast()) }.map_or(0, |()| bytes)
}
