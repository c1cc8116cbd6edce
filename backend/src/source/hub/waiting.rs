//! Reports progress during a wait for the hub, so that the supervisor does not take the wait for a stall.
//!
//! This is the one place where progress comes from a timer. That is safe because each such wait has its own limit.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{io, thread};

use crate::progress::Progress;

const INTERVAL: Duration = Duration::from_millis(100);
/// The thread's stack is small because it counts against `--memory-cap`.
const STACK_BYTES: usize = 64 << 10;

pub struct Waiting(Arc<AtomicBool>);

impl Waiting {
    /// Starts the thread that reports progress. It ends soon after this value is dropped.
    pub fn new(progress: Progress) -> io::Result<Self> {
        let is_waiting = Arc::new(AtomicBool::new(false));
        let watched = Arc::downgrade(&is_waiting);
        thread::Builder::new().stack_size(STACK_BYTES).spawn(move || {
            while let Some(is_waiting) = watched.upgrade() {
                if is_waiting.load(Ordering::Relaxed) {
                    progress.tick();
                }
                thread::sleep(INTERVAL);
            }
        })?;
        Ok(Self(is_waiting))
    }

    /// Reports progress while `wait` runs. `wait` must end by itself.
    pub fn during<T>(&self, wait: impl FnOnce() -> T) -> T {
        self.0.store(true, Ordering::Relaxed);
        let result = wait();
        self.0.store(false, Ordering::Relaxed);
        result
    }
}
