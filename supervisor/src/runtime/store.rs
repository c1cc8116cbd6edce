//! The weight store: a memory file that outlives a backend, so that its successor maps the packed weights
//! instead of reading them again. The front only holds it open. A backend on a CPU fills and seals it.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

pub(super) struct WeightStore(OwnedFd);

impl WeightStore {
    pub fn create() -> io::Result<Self> {
        Ok(Self(memfd_create("gavel-weights", MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?))
    }

    /// Its name in a process that has inherited it.
    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }

    /// Only a process that `spawn` starts inherits it. Any other would keep the weights in memory past a swap.
    pub fn inherited_by<T>(&self, spawn: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        fcntl(&self.0, FcntlArg::F_SETFD(FdFlag::empty()))?;
        let spawned = spawn();
        fcntl(&self.0, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
        spawned
    }
}
