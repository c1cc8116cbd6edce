//! Fills one pass from the keys' lines, always from the key that has been served least.

use std::cmp::Ordering;

use crate::Job;
use crate::key::{Line, Priority, Slot};
use crate::speed::Costs;

/// One run of a model over the tokens of several jobs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pass {
    pub model: usize,
    /// For each job, in the order that they were given.
    pub tokens: Vec<usize>,
}

struct Filling<'a> {
    jobs: &'a [Job],
    pass_tokens: usize,
    tokens: Vec<usize>,
    /// The job that was taken first. It decides the model.
    first: Option<&'a Job>,
    room: usize,
    /// Whether a job is in it from start to end.
    has_short_job: bool,
    /// What is left for jobs that would begin to span passes. `None` if one of them is waiting for more.
    free_bytes: Option<u64>,
    is_memory_unused: bool,
}

/// A job that cannot join the pass is passed over, but only by about a pass of other work. Without that bound,
/// jobs that ride along in others' passes would get more than their share.
pub fn fill(lines: Vec<Line>, jobs: &[Job], costs: &Costs, jobs_bytes: u64) -> Option<Pass> {
    let held: u64 = jobs.iter().filter(|job| job.holds_memory).map(|job| job.bytes).sum();
    let mut filling = Filling {
        jobs,
        pass_tokens: costs.pass_tokens,
        tokens: vec![0; jobs.len()],
        first: None,
        room: costs.pass_tokens,
        has_short_job: false,
        free_bytes: Some(jobs_bytes.saturating_sub(held)),
        is_memory_unused: held == 0,
    };
    // Each line, with the place beyond which its jobs may not pass one that was passed over.
    let mut lines: Vec<(Line, Option<(Priority, f64)>)> =
        lines.into_iter().map(|line| (line, None)).collect();
    let mut most_served = f64::INFINITY;
    while filling.room > 0 {
        let waiting =
            lines.iter_mut().filter(|(line, _)| !line.slots.is_empty() && line.served <= most_served);
        let Some((line, horizon)) = waiting.min_by(|(a, _), (b, _)| turn_order(a, b)) else { break };
        let Slot { index, priority, finish_tag, .. } = line.slots.pop_front().expect("the line has a job");
        let job = &jobs[index];
        if horizon.is_some_and(|horizon| (priority, finish_tag) > horizon) {
            line.slots.clear();
            continue;
        }
        let tokens = filling.add(index, horizon.is_none());
        line.served += costs.seconds(job.model, tokens);
        if let Some(first) = filling.first.filter(|_| tokens == 0 && job.tokens_ready > 0) {
            most_served = most_served.min(line.served + costs.pass(first.model));
            horizon.get_or_insert((priority, finish_tag + costs.pass(first.model)));
        }
    }
    Some(Pass { model: filling.first?.model, tokens: filling.tokens })
}

/// Of two keys that have been served alike, the one with the shorter job goes first.
fn turn_order(a: &Line, b: &Line) -> Ordering {
    a.served.total_cmp(&b.served).then(a.slots[0].seconds.total_cmp(&b.slots[0].seconds))
}

impl Filling<'_> {
    /// Adds what can be added of a job, and gives its tokens. Only a job that `is_next` in its line may be cut.
    fn add(&mut self, index: usize, is_next: bool) -> usize {
        let job = &self.jobs[index];
        let suits =
            |first: &Job| first.model == job.model && !first.terms.is_suspect && !job.terms.is_suspect;
        if job.tokens_ready == 0 || !self.first.is_none_or(suits) {
            return 0;
        }
        if job.tokens_ready <= self.room {
            self.has_short_job |= !job.holds_memory;
        } else {
            let is_long = job.holds_memory || job.tokens_ready > self.pass_tokens;
            // A short job would have to wait for the long one's tokens.
            if !is_long || !is_next || self.has_short_job || !self.claim_memory(job) {
                return 0;
            }
        }
        self.first.get_or_insert(job);
        self.tokens[index] = job.tokens_ready.min(self.room);
        self.room -= self.tokens[index];
        self.tokens[index]
    }

    fn claim_memory(&mut self, job: &Job) -> bool {
        // A job alone is always tried, since the start checked that the largest one fits.
        if job.holds_memory || self.is_memory_unused {
            return true;
        }
        // Once one has to wait, none may begin after it, or it could wait for ever.
        self.free_bytes = self.free_bytes.and_then(|free| free.checked_sub(job.bytes));
        self.free_bytes.is_some()
    }
}
