//! What becomes of the jobs in a backend that dies or is swapped.

use std::time::{Duration, Instant};

use gavel_protocol::{Code, Error};

use super::Jobs;
use super::entry::Entry;
use crate::lifecycle::Action;
use crate::lifecycle::blame::Origin;

/// A job that keeps being alone at deaths from outside is failed at this one, in case it draws them.
const MAX_DEATHS: u32 = 3;
/// Tokens get slower as a prompt grows, and a replay shares the device.
const REPLAY_MARGIN: f64 = 1.5;

impl Jobs {
    /// Blames the jobs that had begun. All are replayed, unless the only one that had begun is past that.
    pub fn backend_died(&mut self, origin: Origin, now: Instant, out: &mut Vec<Action>) {
        let begun: Vec<_> =
            (0..self.entries.len()).filter(|&index| self.entries[index].has_begun()).collect();
        self.blame.on_death(
            begun.iter().map(|&index| self.entries[index].job.content).collect(),
            origin,
            now,
        );
        for &index in &begun {
            self.entries[index].deaths += 1;
        }
        if let [alone] = begun[..]
            && self.entries[alone].has_caller
            && self.is_past_replay(&self.entries[alone], origin)
        {
            let message = "the backend died under this request and is being replaced; retry";
            self.fail(alone, Error::new(Code::EngineUnavailable, message).into(), out);
        }
        self.recall();
        self.refuse_waiting(now, out);
    }

    /// A long job often has the backend to itself, so among other jobs it gets one more try, as a suspect.
    fn is_past_replay(&self, entry: &Entry, origin: Origin) -> bool {
        let was_isolated = self.entries.len() == 1 || entry.run.as_ref().is_some_and(|run| run.is_alone);
        origin == Origin::Inside && was_isolated || entry.deaths >= MAX_DEATHS
    }

    /// Takes back the jobs of a backend that has gone. They keep their places in the order.
    pub fn recall(&mut self) {
        self.entries.retain(|entry| entry.has_caller);
        for entry in &mut self.entries {
            entry.run = None;
        }
        self.others_have_a_turn = false;
    }

    pub fn has_running_since(&self, time: Instant) -> bool {
        self.in_backend().any(|(entry, run)| entry.has_caller && run.since <= time)
    }

    /// Whether a long job in the backend would miss its deadline if it began again after a start of `start_time`.
    pub fn cannot_afford_replay(&self, start_time: Duration, now: Instant) -> bool {
        self.in_backend().any(|(entry, run)| {
            let rate = self.lanes[entry.lane].speed.expected();
            let seconds_for = |tokens| rate.map_or(0.0, |rate| rate.seconds_for(tokens));
            let spent = now - run.since;
            let replay = (start_time + spent).as_secs_f64() + seconds_for(entry.left().likely);
            // Short jobs come and go all the time, and waiting for them would put the swap off for ever.
            let is_long = entry.size.likely > self.pass_tokens() || spent > start_time;
            entry.has_caller && is_long && REPLAY_MARGIN * replay > entry.seconds_until(self.timeout, now)
        })
    }
}
