//! Refuses the jobs that cannot finish in time, before any work is spent on them.
//!
//! A new job is judged by its own key's work ahead of it, so one key's queue never costs another a refusal. Once
//! it has been admitted, it is given up only when its own work no longer fits.

use std::time::{Duration, Instant};

use gavel_protocol::link::{Shed, ShedReason};
use gavel_protocol::{Code, Error};

use crate::key::{Line, with_margin};
use crate::speed::Costs;
use crate::{Job, Scheduler};

impl Scheduler {
    /// Gives the id of each job that cannot finish in time, with what its caller is told. Drop them.
    pub fn shed_late_jobs(&mut self, jobs: &[Job], now: Instant) -> Vec<(u64, Shed)> {
        let costs = self.costs(now);
        let was_admitted = std::mem::take(&mut self.admitted);
        let mut refusals = Vec::new();
        for line in self.lines(jobs, &costs, now) {
            let mut ahead = 0.0;
            for (place, slot) in line.slots.iter().enumerate() {
                let job = &jobs[slot.index];
                let id = job.terms.id;
                let speed = &self.speeds[job.model];
                let wait = if was_admitted.contains(&id) { 0.0 } else { ahead };
                // If the key has nothing else left, a job that may be late takes no other's place.
                let is_last_resort = ahead == 0.0 && place + 1 == line.slots.len();
                let needed = if job.has_begun() {
                    job.tokens_left as f64 / speed.at_best(now)
                } else if line.is_overloaded && !is_last_resort {
                    with_margin(wait + slot.seconds, job, &costs, line.slowdown)
                } else {
                    wait + slot.seconds
                };
                if needed <= job.seconds_until(job.terms.timeout, now) {
                    ahead += slot.seconds;
                    if speed.is_settled(now) || was_admitted.contains(&id) {
                        self.admitted.insert(id);
                    }
                    continue;
                }
                // A job that would be too slow on an idle server is no sign of overload.
                if costs.seconds(job.model, job.tokens_done + job.tokens_left)
                    < job.terms.timeout.as_secs_f64()
                {
                    self.keys.entry(line.owner).or_default().note_overload(now + job.terms.timeout);
                }
                refusals.push((id, refusal(job, ahead, &line, &costs, now)));
            }
        }
        refusals
    }
}

/// `ahead` is the seconds of its key's work that would go before the job.
fn refusal(job: &Job, ahead: f64, line: &Line, costs: &Costs, now: Instant) -> Shed {
    let own = costs.seconds(job.model, job.tokens_left);
    let timeout = humantime::format_duration(job.terms.timeout);
    let error = if job.has_begun() || own > job.seconds_until(job.terms.timeout, now) {
        let message = format!(
            "no answer is possible within {timeout}: this request needs about {own:.1}s more, for {} tokens; \
             retry, send less, or raise --request-timeout",
            job.tokens_left
        );
        Error::new(Code::DeadlineExceeded, message)
    } else {
        let message = format!(
            "the server is busy: this request would take about {:.1}s, which leaves too little of \
             --request-timeout ({timeout}); retry later",
            line.slowdown * (ahead + own)
        );
        Error::new(Code::Overloaded, message)
    };
    // A retry fits once the work ahead has shrunk by the excess. Waiting beyond that work gains nothing.
    let excess = with_margin(ahead + own, job, costs, line.slowdown) - job.terms.timeout.as_secs_f64();
    let retry_after = Duration::from_secs_f64(excess.clamp(0.0, line.slowdown * ahead));
    let reason = if line.has_hang_ups { ShedReason::HangUps } else { ShedReason::Deadline };
    Shed { reason, error, retry_after }
}
