//! What becomes of the jobs in a backend that dies or is swapped.

use std::time::{Duration, Instant};

use gavel_protocol::{Code, Error};

use super::{Entry, Failure, Origin, Queue};

/// A job that keeps being alone at deaths from outside is failed at this one, in case it draws them.
const MAX_DEATHS: u32 = 3;
/// Tokens get slower as a prompt grows, and a replay shares the device.
const REPLAY_MARGIN: f64 = 1.5;

impl Queue {
    /// Blames the jobs that were in a planner or a pass. All are replayed, unless the only one is past that.
    pub fn backend_died(&mut self, origin: Origin, now: Instant) {
        let is_active =
            |entry: &Entry| entry.run.as_ref().is_some_and(|run| run.is_in_planner || run.is_in_pass);
        let active: Vec<_> =
            (0..self.entries.len()).filter(|&index| is_active(&self.entries[index])).collect();
        // A long job often has a pass to itself, so beside other jobs it gets one more try, as a suspect.
        let was_isolated = match active[..] {
            [only] => {
                self.entries.len() == 1 || self.entries[only].run.as_ref().is_some_and(|run| run.is_suspect)
            }
            _ => false,
        };
        let contents = active.iter().map(|&index| self.entries[index].job.content).collect();
        self.blame.on_death(contents, !was_isolated, origin, now);
        for &index in &active {
            self.entries[index].deaths += 1;
        }
        if let [only] = active[..]
            && self.entries[only].has_caller
            && (origin == Origin::Inside && was_isolated || self.entries[only].deaths >= MAX_DEATHS)
        {
            let message = "the backend died under this request and is being replaced; retry";
            let error = Error::new(Code::EngineUnavailable, message);
            self.fail(only, Failure { error, shed: None, killed_backend: true });
        }
        self.recall();
        self.refuse_hopeless_jobs(now);
    }

    /// Takes back the jobs of a backend that has gone. They keep their places and their deadlines.
    pub fn recall(&mut self) {
        self.entries.retain(|entry| entry.has_caller);
        for entry in &mut self.entries {
            entry.run = None;
        }
    }

    /// Whether the backend still holds a job that it was sent by `time`.
    pub fn holds_job_sent_by(&self, time: Instant) -> bool {
        self.entries
            .iter()
            .any(|entry| entry.has_caller && entry.run.as_ref().is_some_and(|run| run.sent <= time))
    }

    /// Whether a long job would miss its deadline if it began again after a start of `start_time`.
    pub fn cannot_afford_replay(&self, start_time: Duration, now: Instant) -> bool {
        self.entries.iter().filter(|entry| entry.has_caller).any(|entry| {
            let Some(first_pass) = entry.run.as_ref().and_then(|run| run.first_pass) else { return false };
            let spent = now - first_pass;
            let time_left =
                self.backlog.under_way.iter().find(|(id, _)| *id == entry.job.id).map(|&(_, time)| time);
            // Short jobs come and go all the time, and waiting for them would put the swap off for ever.
            let is_long = time_left.is_some() || spent > start_time;
            let replay = (start_time + spent).as_secs_f64() + time_left.unwrap_or_default().as_secs_f64();
            is_long
                && REPLAY_MARGIN * replay > self.timeout.saturating_sub(now - entry.admitted).as_secs_f64()
        })
    }
}
