//! Sharing work among the threads.

use std::sync::atomic::{AtomicUsize, Ordering};

use rayon::prelude::*;

/// Runs tasks `0..count` on all threads, each thread with a scratch value of its own.
///
/// Threads take the next task as they come free, so a slow core holds nobody up.
pub fn for_each_task<S>(count: usize, scratch: impl Fn() -> S + Sync, task: impl Fn(&mut S, usize) + Sync) {
    let next = AtomicUsize::new(0);
    (0..count.min(rayon::current_num_threads())).into_par_iter().with_max_len(1).for_each(|_| {
        let mut own = None;
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            if index >= count {
                return;
            }
            task(own.get_or_insert_with(&scratch), index);
        }
    });
}
