//! One admitted job, from the door to its end.

use std::time::{Duration, Instant};

use super::Job;
use super::sizes::{Estimate, Look};

/// Jobs are planned to finish within this share of their time. The rest is for errors in the estimates.
const PROMISED_SHARE: f64 = 0.9;
/// Jobs up to twice this size count as equally small.
const SMALLEST_CLASS_TOKENS: f64 = 64.0;

pub(super) struct Entry {
    pub job: Job,
    /// The index of its model.
    pub lane: usize,
    pub admitted: Instant,
    /// False once cancelled. The job then keeps its place in the window until its `done`.
    pub has_caller: bool,
    pub look: Look,
    /// Of the whole job.
    pub size: Estimate,
    /// Whether it has been found to fit, by a settled rate and a measured size.
    pub is_promised: bool,
    /// The tokens of younger jobs that have gone ahead of it.
    pub overtaken_by: f64,
    /// How many backends have died after beginning it.
    pub deaths: u32,
    /// `None` while it waits in the front.
    pub run: Option<Run>,
}

/// A job's stay in one backend.
pub(super) struct Run {
    pub since: Instant,
    pub is_alone: bool,
    pub has_begun: bool,
    /// `None` until the backend has planned it.
    pub tokens_left: Option<usize>,
}

impl Entry {
    pub fn new(job: Job, lane: usize, look: Look, size: Estimate, now: Instant) -> Self {
        Self {
            job,
            lane,
            admitted: now,
            has_caller: true,
            look,
            size,
            is_promised: false,
            overtaken_by: 0.0,
            deaths: 0,
            run: None,
        }
    }

    pub fn is_waiting(&self) -> bool {
        self.run.is_none()
    }

    pub fn has_begun(&self) -> bool {
        self.run.as_ref().is_some_and(|run| run.has_begun)
    }

    pub fn counted_tokens_left(&self) -> Option<usize> {
        self.run.as_ref()?.tokens_left
    }

    pub fn left(&self) -> Estimate {
        if !self.has_caller {
            return Estimate::exactly(0.0);
        }
        self.counted_tokens_left().map_or(self.size, |tokens| Estimate::exactly(tokens as f64))
    }

    /// The order of magnitude of its size. Jobs of one class keep their order of arrival.
    pub fn class(&self) -> u32 {
        (self.size.likely.max(SMALLEST_CLASS_TOKENS) as u64).ilog2()
    }

    pub fn is_in_time(&self, seconds_needed: f64, limit: Duration, now: Instant) -> bool {
        self.wait_left(seconds_needed, limit, 1.0, now) >= 0.0
    }

    /// The seconds that it can still wait, if waiting may take `share` of what its own work leaves of `limit`.
    pub fn wait_left(&self, own_seconds: f64, limit: Duration, share: f64, now: Instant) -> f64 {
        share * (PROMISED_SHARE * limit.as_secs_f64() - own_seconds) - (now - self.admitted).as_secs_f64()
    }

    /// The seconds until it has been here for `limit`. They are negative after that.
    pub fn seconds_until(&self, limit: Duration, now: Instant) -> f64 {
        limit.as_secs_f64() - (now - self.admitted).as_secs_f64()
    }
}
