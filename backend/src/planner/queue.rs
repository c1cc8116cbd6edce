//! The jobs that wait for a planner, and the memory that planned ones hold. Keys share both equally.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use gavel_protocol::link::Owner;
use gavel_scheduler::{FairShare, Terms};

/// A key that was idle starts this far ahead of the busy ones, which is enough for a burst of small requests.
const CREDIT_SECONDS: f64 = 0.01;

/// The front's window bounds how many jobs it holds.
pub struct Queue {
    state: Mutex<State>,
    changed: Condvar,
    /// No job is begun while planned ones hold more than this.
    max_held_bytes: u64,
}

#[derive(Default)]
struct State {
    waiting: BTreeMap<Owner, VecDeque<Unplanned>>,
    /// Of the planners' time.
    shares: FairShare<Owner>,
    held_bytes: BTreeMap<Owner, u64>,
}

pub struct Unplanned {
    pub ticket: Ticket,
    pub line: String,
}

/// A job's terms, and whether its caller still wants it. Whoever holds the job looks, and sends its `done`.
#[derive(Clone, Debug)]
pub struct Ticket {
    pub terms: Terms,
    pub cancelled: Arc<AtomicBool>,
    pub planning_time: Duration,
}

/// A planned job's claim on its planners' memory, until it is dropped.
pub struct Lease {
    queue: Arc<Queue>,
    owner: Owner,
    bytes: u64,
}

impl Queue {
    pub fn new(max_held_bytes: u64) -> Arc<Self> {
        Arc::new(Self { state: Mutex::default(), changed: Condvar::new(), max_held_bytes })
    }

    pub fn push(&self, job: Unplanned) {
        self.lock().waiting.entry(job.ticket.terms.owner).or_default().push_back(job);
        self.changed.notify_one();
    }

    /// Waits for the oldest job of the key that has had least of the planners' time.
    pub fn pop(&self) -> Unplanned {
        let mut state = self.lock();
        loop {
            if let Some(job) = state.pop(self.max_held_bytes) {
                return job;
            }
            state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
    }

    pub fn charge(&self, owner: Owner, took: Duration) {
        self.lock().shares.charge(owner, took.as_secs_f64());
    }

    pub fn lease(self: &Arc<Self>, owner: Owner, bytes: u64) -> Lease {
        *self.lock().held_bytes.entry(owner).or_default() += bytes;
        Lease { queue: self.clone(), owner, bytes }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn pop(&mut self, max_held_bytes: u64) -> Option<Unplanned> {
        self.shares.set_backlogged(self.waiting.keys().copied(), |_| CREDIT_SECONDS);
        let free = max_held_bytes.checked_sub(self.held_bytes.values().sum())?;
        // No key may hold more than it leaves free, so there is always room for one that holds nothing.
        let may_go = |owner: &Owner| self.held_bytes.get(owner).is_none_or(|&held| held <= free);
        let candidates = self.waiting.keys().copied().filter(may_go);
        let owner = candidates.min_by(|a, b| self.shares.served(a).total_cmp(&self.shares.served(b)))?;
        let job = self.waiting.get_mut(&owner)?.pop_front();
        self.waiting.retain(|_, jobs| !jobs.is_empty());
        job
    }
}

impl Ticket {
    pub fn new(terms: Terms) -> Self {
        Self { terms, cancelled: Arc::default(), planning_time: Duration::ZERO }
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancelled.load(Ordering::Relaxed)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut state = self.queue.lock();
        *state.held_bytes.entry(self.owner).or_default() -= self.bytes;
        state.held_bytes.retain(|_, held| *held > 0);
        if !state.waiting.is_empty() {
            self.queue.changed.notify_all();
        }
    }
}
