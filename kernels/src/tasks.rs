//! Sharing numbered tasks among the threads.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::team::run_together;

/// Consecutive tasks, which any thread may claim in order. It has a cache line to itself.
#[repr(align(64))]
struct Share {
    next: AtomicUsize,
    end: usize,
}

/// Runs tasks `0..count` on all threads, each thread with a scratch value of its own.
///
/// Each thread begins with its own run of tasks. Number them by token, and a token stays in one core's cache from op
/// to op.
pub fn for_each_task<S>(count: usize, scratch: impl Fn() -> S + Sync, task: impl Fn(&mut S, usize) + Sync) {
    share_tasks(count, rayon::current_num_threads(), |tasks| {
        let mut own = None;
        for index in tasks {
            task(own.get_or_insert_with(&scratch), index);
        }
    });
}

/// Divides tasks `0..count` into `shares` equal runs, and gives every thread an iterator that claims tasks. A
/// thread that finishes its own run steals from the others, so a slow core delays nobody.
pub(crate) fn share_tasks(
    count: usize,
    shares: usize,
    work: impl Fn(&mut dyn Iterator<Item = usize>) + Sync,
) {
    if count <= 1 || rayon::current_num_threads() == 1 {
        return work(&mut (0..count));
    }
    let shares: Vec<_> = even_parts(count, shares).map(Share::of).collect();
    run_together(&|| {
        let (earlier, from_own) = shares.split_at(rayon::current_thread_index().unwrap_or(0) % shares.len());
        work(&mut from_own.iter().chain(earlier).flat_map(|share| std::iter::from_fn(|| share.claim())));
    });
}

/// Cuts `0..count` into consecutive parts whose lengths differ by at most one.
pub(crate) fn even_parts(count: usize, parts: usize) -> impl Iterator<Item = Range<usize>> {
    (0..parts).map(move |part| count * part / parts..count * (part + 1) / parts)
}

impl Share {
    fn of(tasks: Range<usize>) -> Self {
        Self { next: tasks.start.into(), end: tasks.end }
    }

    #[inline]
    fn claim(&self) -> Option<usize> {
        Some(self.next.fetch_add(1, Ordering::Relaxed)).filter(|&index| index < self.end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_has_run_once_when_the_call_returns() {
        for threads in [1, 2, 5] {
            rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(|| {
                for count in (0..2000).map(|round| round % 23) {
                    let runs: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
                    for_each_task(count, || (), |(), task| _ = runs[task].fetch_add(1, Ordering::Relaxed));
                    assert!(runs.into_iter().all(|runs| runs.into_inner() == 1));
                }
            });
        }
    }
}
