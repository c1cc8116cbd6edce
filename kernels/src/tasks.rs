//! Sharing work among the threads.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use rayon::prelude::*;

/// How long a thread that has no task left stays awake for the others. More work usually follows at once, and
/// waking takes a tenth of a short op's time.
const PATIENCE: Duration = Duration::from_micros(500);

/// Runs tasks `0..count` on all threads, each thread with a scratch value of its own.
pub fn for_each_task<S>(count: usize, scratch: impl Fn() -> S + Sync, task: impl Fn(&mut S, usize) + Sync) {
    share_tasks(count, |tasks| {
        let mut own = None;
        for index in tasks {
            task(own.get_or_insert_with(&scratch), index);
        }
    });
}

/// Gives every thread an iterator that claims the next of tasks `0..count`, so a slow core holds nobody up.
pub(crate) fn share_tasks(count: usize, work: impl Fn(&mut dyn Iterator<Item = usize>) + Sync) {
    let next = AtomicUsize::new(0);
    let claim = || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&index| index < count);
    let working = AtomicUsize::new(0);
    (0..count.min(rayon::current_num_threads())).into_par_iter().with_max_len(1).for_each(|_| {
        working.fetch_add(1, Ordering::Relaxed);
        work(&mut std::iter::from_fn(claim));
        working.fetch_sub(1, Ordering::Relaxed);
        let finished = Instant::now();
        while working.load(Ordering::Relaxed) > 0 && finished.elapsed() < PATIENCE {
            std::thread::yield_now();
        }
    });
}
