//! Works on several items at once and hands the results over in the items' order.

use std::sync::{Mutex, mpsc};

use anyhow::Result;

/// How far the work may run ahead of the oldest unfinished item, which bounds the results held back.
const LOOKAHEAD: usize = 1024;

/// Runs `work` on `workers` threads, and `deliver` on the calling thread.
///
/// It stops at the first error of `deliver`. Work that has begun is finished, and no more is begun.
pub fn in_order<T: Sync, R: Send>(
    items: &[T],
    workers: usize,
    work: impl Fn(&T) -> R + Sync,
    mut deliver: impl FnMut(&T, R) -> Result<()>,
) -> Result<()> {
    debug_assert!(workers > 0);
    // Each item's result travels on a channel of its own, called its slot. The slots wait in this queue.
    let (slot_sender, slots) = mpsc::sync_channel(LOOKAHEAD.max(workers));
    let untaken = Mutex::new(items.iter());
    let take = || {
        // The lock is held until the slot is queued, so that the slots are in the items' order.
        let mut untaken = untaken.lock().ok()?;
        let item = untaken.next()?;
        let (result_sender, slot) = mpsc::channel();
        slot_sender.send(slot).ok()?;
        Some((item, result_sender))
    };
    std::thread::scope(|scope| {
        for _ in 0..workers.min(items.len()) {
            scope.spawn(|| {
                while let Some((item, result_sender)) = take() {
                    // Sending fails only when delivery has stopped, and then the result is not wanted.
                    let _ = result_sender.send(work(item));
                }
            });
        }
        // Leaving this loop drops the queue, which tells the workers to take no more.
        for (item, slot) in items.iter().zip(slots) {
            deliver(item, slot.recv()?)?;
        }
        Ok(())
    })
}
