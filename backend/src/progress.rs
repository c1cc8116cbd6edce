//! A mark that a step of work has finished, which is the backend's only proof of life.
//!
//! A heartbeat on a timer would beat on through a stuck kernel. So whoever does the work sets the mark, and the
//! link reports it and clears it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// Clones share one mark.
#[derive(Clone, Debug, Default)]
pub struct Progress(Arc<AtomicBool>);

impl Progress {
    /// Cheap enough to call after every small step, from any thread. It never blocks.
    #[inline]
    pub fn tick(&self) {
        // A write would take the cache line away from every other core.
        if !self.0.load(Ordering::Relaxed) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    /// Tells whether there has been a tick since the last call.
    pub fn take(&self) -> bool {
        self.0.swap(false, Ordering::Relaxed)
    }
}
