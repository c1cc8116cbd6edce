//! A count of finished steps of work, which is the backend's only proof of life.
//!
//! A heartbeat on a timer would beat on through a stuck kernel. So whoever does the work counts it, and the
//! link reports only that the count has moved.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// Clones share one count.
#[derive(Clone, Debug, Default)]
pub struct Progress(Arc<AtomicU64>);

impl Progress {
    /// Cheap enough to call after every small step, from any thread. It never blocks.
    pub fn tick(&self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }

    pub fn count(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}
