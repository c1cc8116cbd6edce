//! How many items to take on at once. Many save time, but a slow server should be given few.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use gavel_protocol::batch::MAX_STATES;

/// Between these, the cost of a request is small beside its work, and progress still shows and is kept.
const QUICK: Duration = Duration::from_millis(500);
const SLOW: Duration = Duration::from_secs(2);

pub struct Pace(AtomicUsize);

impl Pace {
    pub fn new() -> Self {
        Self(1.into())
    }

    pub fn size(&self) -> usize {
        self.0.load(Relaxed)
    }

    /// Takes note of how long so many items took. It grows by a quarter, so that a size that fails is seldom tried.
    pub fn observe(&self, count: usize, took: Duration) {
        if took > SLOW {
            self.back_off(count);
        } else if took < QUICK {
            self.0.fetch_max((count + count.div_ceil(4)).min(MAX_STATES), Relaxed);
        }
    }

    /// Takes note that so many items were too many.
    pub fn back_off(&self, count: usize) {
        self.0.fetch_min(count.div_ceil(2), Relaxed);
    }
}
