//! Whether the backend has shown life since it was last asked.
//!
//! While the device has anything to do, only its own work counts. Otherwise busy planners would hide a stuck
//! kernel. While it has nothing, the planners' work counts, so that a long plan is no stall.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use crate::progress::Progress;

#[derive(Clone)]
pub struct Activity {
    device: Progress,
    pub planners: Progress,
    /// Jobs and pings that were handed to the device thread, and that it has not finished.
    owed: Arc<AtomicUsize>,
    is_waiting_for_planners: Arc<AtomicBool>,
}

impl Activity {
    pub fn new(device: Progress) -> Self {
        Self {
            device,
            planners: Progress::default(),
            owed: Arc::default(),
            is_waiting_for_planners: Arc::default(),
        }
    }

    /// Called by whoever hands the work over, since a stuck device thread could not count it.
    pub fn owe(&self) {
        self.owed.fetch_add(1, Ordering::Relaxed);
    }

    /// Counts the planners' work as life while the device thread waits for them.
    pub fn wait_for_planners<T>(&self, wait: impl FnOnce() -> T) -> T {
        self.is_waiting_for_planners.store(true, Ordering::Relaxed);
        let result = wait();
        self.is_waiting_for_planners.store(false, Ordering::Relaxed);
        result
    }

    pub fn is_device_idle(&self) -> bool {
        self.owed.load(Ordering::Relaxed) == 0
    }

    pub fn settle(&self) {
        let owed = self.owed.fetch_sub(1, Ordering::Relaxed);
        debug_assert!(owed > 0);
        self.device.tick();
    }

    /// Tells whether there has been life since the last call.
    pub fn has_moved(&self) -> bool {
        let device_has_moved = self.device.take();
        let planners_have_moved = self.planners.take();
        let planners_count = self.is_device_idle() || self.is_waiting_for_planners.load(Ordering::Relaxed);
        device_has_moved || planners_count && planners_have_moved
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn planners_count_only_while_the_device_owes_nothing() {
        let device = Progress::default();
        let activity = Activity::new(device.clone());
        assert!(!activity.has_moved());
        activity.planners.tick();
        assert!(activity.has_moved());

        activity.owe();
        activity.planners.tick();
        assert!(!activity.has_moved());
        device.tick();
        assert!(activity.has_moved());
        assert!(!activity.has_moved());
    }
}
