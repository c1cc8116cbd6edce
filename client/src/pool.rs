//! Works on several groups of items at once, and hands the results over in the items' order.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, mpsc};
use std::time::Instant;

use anyhow::Result;

use crate::pace::Pace;

/// How many groups the work may run ahead of the oldest unfinished one, which bounds the results held back.
const LOOKAHEAD: usize = 32;

/// Gives up to so many items, which may be none while it waits for more, or `None` at the end.
pub trait Feed<T>: FnMut(usize) -> Result<Option<Vec<T>>> + Send {}

impl<T, F: FnMut(usize) -> Result<Option<Vec<T>>> + Send> Feed<T> for F {}

pub fn feed_of<T: Clone + Sync>(mut items: &[T]) -> impl Feed<T> {
    move |most: usize| {
        Ok(items.split_off(..most.min(items.len())).filter(|group| !group.is_empty()).map(<[T]>::to_vec))
    }
}

/// Runs `work` on `workers` threads, and `deliver` on the calling thread.
///
/// `work` gives the results of the first items that it is given, and at least one. The first error of `deliver` or
/// of the feed ends the run, and no more work is begun. `deliver` must fail on a result that `is_final`.
pub fn in_order<T: Send, R: Send>(
    feed: impl Feed<T>,
    workers: usize,
    work: impl Fn(&[T]) -> Vec<R> + Sync,
    is_final: impl Fn(&R) -> bool + Sync,
    mut deliver: impl FnMut(T, R) -> Result<()>,
) -> Result<()> {
    // Each group's results travel on a channel of their own, called its slot. The slots wait in this queue.
    let (slot_sender, slots) = mpsc::sync_channel(LOOKAHEAD.max(2 * workers));
    let source = Mutex::new(Some((feed, slot_sender)));
    let (pace, is_over) = (Pace::new(), AtomicBool::new(false));
    let take = || {
        // The lock is held until the slot is queued, so that the slots are in the items' order.
        let mut source = source.lock().ok()?;
        let (mut feed, slot_sender) = source.take()?;
        let mut group = Ok(Vec::new());
        while group.as_ref().is_ok_and(Vec::is_empty) {
            group = feed(pace.size()).transpose().filter(|_| !is_over.load(Relaxed))?;
        }
        let (result_sender, slot) = mpsc::channel();
        slot_sender.send(group.as_ref().map(|_| slot).map_err(|error| anyhow::anyhow!("{error:#}"))).ok()?;
        let group = group.ok()?;
        *source = Some((feed, slot_sender));
        Some((group, result_sender))
    };
    let run_worker = || {
        while let Some((group, result_sender)) = take() {
            let started = Instant::now();
            let mut results = Vec::with_capacity(group.len());
            while results.len() < group.len()
                && !results.last().is_some_and(&is_final)
                && !is_over.load(Relaxed)
            {
                results.extend(work(&group[results.len()..]));
            }
            pace.observe(results.len(), started.elapsed());
            // Sending fails only when delivery has stopped, and then the results are not wanted.
            let _ = result_sender.send((group, results));
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..workers {
            scope.spawn(run_worker);
        }
        let finished = slots.into_iter().try_for_each(|slot| {
            let (group, results): (Vec<T>, Vec<R>) = slot?.recv()?;
            group.into_iter().zip(results).try_for_each(|(item, result)| deliver(item, result))
        });
        is_over.store(true, Relaxed);
        finished
    })
}
