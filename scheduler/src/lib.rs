//! Decides which jobs go into each forward pass, and which are refused because they cannot finish in time.
//!
//! Keys share the device equally: the one that has been served least goes next. Within a key, each model and
//! size of job is a *flow*, and flows share equally too. docs/load.md describes what callers see.
//!
//! This crate has no I/O, no clock and no tensors. The backend runs it, and so does the front's simulation.

mod admission;
mod fair_share;
mod key;
mod pass;
mod speed;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use gavel_protocol::link::{Backlog, JobHeader, Owner};

pub use fair_share::FairShare;
use key::{Key, Line};
pub use pass::Pass;
use speed::{Costs, MAX_SURPRISE, Speed};

pub struct Scheduler {
    pass_tokens: usize,
    /// The memory for all the jobs that span passes, together.
    jobs_bytes: u64,
    /// By model.
    speeds: Vec<Speed>,
    shares: FairShare<Owner>,
    keys: BTreeMap<Owner, Key>,
    /// The jobs that were found to fit. They keep their places, whatever comes after them.
    admitted: HashSet<u64>,
}

/// The terms on which a job is run. They stay the same for its whole life.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub id: u64,
    pub owner: Owner,
    /// When the front took the request.
    pub arrived: Instant,
    pub timeout: Duration,
    /// A backend has died under it, so it gets passes of its own.
    pub is_suspect: bool,
}

/// All that the scheduler knows of a job. It is given these anew for each decision, oldest first.
#[derive(Clone, Copy, Debug)]
pub struct Job {
    pub terms: Terms,
    /// The checkpoint that it needs next. A pass runs only one.
    pub model: usize,
    pub tokens_done: usize,
    /// All that it has yet to compute. What the prefix cache holds, or soon will, is not counted.
    pub tokens_left: usize,
    /// Those that it could compute now. There are none while it waits for another job to cache their prefix.
    pub tokens_ready: usize,
    /// The memory that it holds from its first pass to its last, if those differ.
    pub bytes: u64,
    pub holds_memory: bool,
}

impl Scheduler {
    pub fn new(pass_tokens: usize, jobs_bytes: u64, models: usize) -> Self {
        Self {
            pass_tokens,
            jobs_bytes,
            speeds: vec![Speed::default(); models],
            shares: FairShare::default(),
            keys: BTreeMap::new(),
            admitted: HashSet::new(),
        }
    }

    /// Chooses the next pass. There is one whenever any job has tokens ready.
    pub fn next_pass(&mut self, jobs: &[Job], now: Instant) -> Option<Pass> {
        let costs = self.costs(now);
        let lines = self.lines(jobs, &costs, now);
        pass::fill(lines, jobs, &costs, self.jobs_bytes)
    }

    /// Charges a pass to its keys, and learns the speed from it.
    ///
    /// `jobs` are as they were before the pass, and `done` has the tokens that it computed for each.
    pub fn finish_pass(&mut self, jobs: &[Job], done: &Pass, took: Duration, now: Instant) {
        let tokens: usize = done.tokens.iter().sum();
        let left_waiting = done.tokens.contains(&0);
        // A pass that is small for want of work says little about a busy backend.
        if left_waiting || 2 * tokens >= self.pass_tokens {
            self.speeds[done.model].record(tokens, took, now);
        }
        let costs = self.costs(now);
        let slowness = (took.as_secs_f64() / costs.seconds(done.model, tokens)).min(MAX_SURPRISE);
        for key in self.keys.values_mut() {
            key.let_use_fade(took);
        }
        for (job, &tokens) in jobs.iter().zip(&done.tokens).filter(|(_, tokens)| **tokens > 0) {
            let seconds = costs.seconds(job.model, tokens);
            self.shares.charge(job.terms.owner, seconds);
            self.keys.entry(job.terms.owner).or_default().charge(job, seconds, slowness, now);
        }
    }

    /// Learns that a caller gave up after `waited`. Callers' own timeouts show in no other way.
    pub fn note_hang_up(&mut self, owner: Owner, waited: Duration, now: Instant) {
        self.keys.entry(owner).or_default().note_hang_up(waited, now);
    }

    /// Sums up what these jobs have left to do.
    pub fn backlog(&self, jobs: &[Job]) -> Backlog {
        let time_left = |job: &Job| {
            let tokens_per_second = self.speeds[job.model].recent()?;
            Some(Duration::from_secs_f64(job.tokens_left as f64 / tokens_per_second))
        };
        let under_way = jobs.iter().filter(|job| job.has_begun());
        Backlog {
            tokens: jobs.iter().map(|job| job.tokens_left as u64).sum(),
            time: jobs.iter().filter_map(time_left).reduce(|sum, time| sum + time),
            tokens_per_second: self.speeds.iter().map(Speed::recent).collect(),
            under_way: under_way.filter_map(|job| Some((job.terms.id, time_left(job)?))).collect(),
        }
    }

    fn costs(&self, now: Instant) -> Costs {
        Costs::new(&self.speeds, self.pass_tokens, now)
    }

    /// Puts each key's jobs in the order in which they would run.
    fn lines(&mut self, jobs: &[Job], costs: &Costs, now: Instant) -> Vec<Line> {
        let mut by_owner = BTreeMap::<Owner, Vec<usize>>::new();
        for (index, job) in jobs.iter().enumerate() {
            by_owner.entry(job.terms.owner).or_default().push(index);
            self.keys.entry(job.terms.owner).or_default();
        }
        self.keys.retain(|owner, key| by_owner.contains_key(owner) || key.is_worth_remembering(now));
        // A key that was idle starts a pass ahead of the busy ones, so a quiet key's request goes next.
        self.shares.set_backlogged(by_owner.keys().copied(), |_| costs.longest_pass());

        let key_count = self.keys.len();
        let all_use: f64 = self.keys.values().map(Key::recent_use).sum();
        let line = |(owner, indices)| {
            let key = self.keys.get_mut(&owner).expect("every job's key was entered");
            // The other keys make its work take this many times as long, but never more than equal shares would.
            let slowdown = (all_use / key.recent_use()).min(key_count as f64);
            Line {
                owner,
                served: self.shares.served(&owner),
                slots: key.order(indices, jobs, costs, slowdown, now),
                slowdown,
                is_overloaded: key.is_overloaded(now),
                has_hang_ups: key.patience(now).is_some(),
            }
        };
        by_owner.into_iter().map(line).collect()
    }
}

impl Terms {
    /// The terms of a job whose header arrives `now`.
    pub fn new(JobHeader { id, owner, age, timeout, is_suspect }: JobHeader, now: Instant) -> Self {
        Self { id, owner, arrived: now - age, timeout, is_suspect }
    }
}

impl Job {
    fn has_begun(&self) -> bool {
        self.tokens_done > 0 || self.holds_memory
    }

    /// The seconds until `limit` has passed since it arrived. They are negative after that.
    fn seconds_until(&self, limit: Duration, now: Instant) -> f64 {
        limit.as_secs_f64() - (now - self.terms.arrived).as_secs_f64()
    }
}
