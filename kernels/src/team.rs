//! Runs one closure on several threads at once, with less delay than rayon's own `join`.
//!
//! A short pass is some sixty ops of a few microseconds each, and waking a thread takes longer than that. So a thread
//! that has work to share, the *leader*, borrows rayon's threads as *helpers*. They spin between its ops, and go back
//! to rayon when it has had none for a while.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::time::{Duration, Instant};

/// How long a thread stays awake for more work. It covers the gap between one caller's requests, since waking an idle
/// core of a virtual machine takes ten times as long as switching threads on a busy one.
const SPIN_TIME: Duration = Duration::from_micros(1500);
/// This many spins take about a microsecond. A waiting thread then yields, in case another needs its core.
const SPINS_BETWEEN_YIELDS: usize = 48;

type Work<'a> = &'a (dyn Fn() + Sync);

#[derive(Default)]
struct Team {
    /// Points to the leader's [`Work`] while helpers may begin on it, and is otherwise null.
    work: AtomicPtr<()>,
    /// How many ops the leader has offered.
    offers: AtomicUsize,
    /// How many helpers may be using `work`.
    busy: AtomicUsize,
    /// How many helpers have been requested from rayon and have not gone back to it.
    helpers: AtomicUsize,
}

/// Keeps the leader from returning, or unwinding, while a helper uses its work.
struct Offer<'a>(&'a Team);

thread_local! {
    static TEAM: Arc<Team> = Arc::default();
}

/// Calls `work` on this thread, and on every helper that is free before that call returns. Then it waits for those.
///
/// `work` must not share work of its own. If it panics on a helper, the process aborts.
pub fn run_together(work: Work) {
    TEAM.with(|team| {
        let _offer = Offer(team);
        team.work.store(ptr::from_ref(&work).cast_mut().cast(), SeqCst);
        team.offers.fetch_add(1, SeqCst);
        for _ in team.helpers.load(SeqCst)..rayon::current_num_threads() - 1 {
            team.helpers.fetch_add(1, SeqCst);
            let team = team.clone();
            rayon::spawn(move || team.help());
        }
        work();
    });
}

impl Team {
    fn help(&self) {
        loop {
            let seen = self.offers.load(SeqCst);
            self.busy.fetch_add(1, SeqCst);
            // SAFETY: the leader clears the pointer, and then waits until no helper is busy. This one was busy before
            // it read the pointer, so the work outlives this call.
            if let Some(work) = unsafe { self.work.load(SeqCst).cast::<Work>().as_ref() } {
                work();
            }
            self.busy.fetch_sub(1, SeqCst);
            if !stay_awake_until(|| self.offers.load(SeqCst) != seen) {
                self.helpers.fetch_sub(1, SeqCst);
                return;
            }
        }
    }
}

impl Drop for Offer<'_> {
    fn drop(&mut self) {
        self.0.work.store(ptr::null_mut(), SeqCst);
        while !spin_until(|| self.0.busy.load(SeqCst) == 0) {
            std::thread::yield_now();
        }
    }
}

/// Waits without sleeping, and gives false if the condition has not come true within a millisecond or two.
pub fn stay_awake_until(condition: impl Fn() -> bool) -> bool {
    let began = Instant::now();
    while !spin_until(&condition) {
        if began.elapsed() > SPIN_TIME {
            return false;
        }
        std::thread::yield_now();
    }
    true
}

/// Gives false if the condition has not come true after a short spin.
fn spin_until(condition: impl Fn() -> bool) -> bool {
    for _ in 0..SPINS_BETWEEN_YIELDS {
        if condition() {
            return true;
        }
        std::hint::spin_loop();
    }
    false
}
