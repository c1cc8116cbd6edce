//! Works on several items at once and hands the results over in the items' order.

use std::sync::{Mutex, mpsc};

use anyhow::Result;

/// How far the work may run ahead of the oldest unfinished item, which bounds the results held back.
const LOOKAHEAD: usize = 1024;

/// Stops at the first error of `deliver`. Work that has begun is finished, and no more is begun.
pub fn in_order<T: Sync, R: Send>(
    items: &[T],
    workers: usize,
    work: impl Fn(&T) -> R + Sync,
    mut deliver: impl FnMut(&T, R) -> Result<()>,
) -> Result<()> {
    let (slots, results) = mpsc::sync_channel(LOOKAHEAD.max(workers));
    let next = Mutex::new((items.iter(), slots));
    // Taking an item and queueing the slot for its result is one step, so the slots are in order.
    let take = || {
        let (items, slots) = &mut *next.lock().ok()?;
        let item = items.next()?;
        let (result, slot) = mpsc::channel();
        slots.send(slot).ok().map(|()| (item, result))
    };
    std::thread::scope(|scope| {
        for _ in 0..workers.min(items.len()) {
            scope.spawn(|| {
                while let Some((item, result)) = take() {
                    let _ = result.send(work(item));
                }
            });
        }
        items.iter().zip(results).try_for_each(|(item, slot)| deliver(item, slot.recv()?))
    })
}
