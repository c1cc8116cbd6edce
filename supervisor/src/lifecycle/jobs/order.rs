//! Which waiting job goes to the backend next.
//!
//! The backend gets only a few passes' worth of tokens, so that the order is decided here. Two jobs can go:
//! - The *head*, which is the oldest, when the older jobs in the backend are nearly done. So nothing starves.
//! - The smallest, when the backend has little else that is as small. It *overtakes* larger jobs, in the front
//!   and in the backend, for as long as they have time to spare, and a little beyond.
//!
//! A job is *stale* when its caller will probably have hung up before it could finish. Stale jobs go after
//! all others, newest first.
//!
//! All of that is within one model's lane. Between lanes, the one with the fewest jobs in the backend goes first.

use std::time::{Duration, Instant};

use super::Jobs;
use super::entry::Entry;
use super::speed::Rate;

/// The pass under way, the next, and one for errors in the estimates.
const LOOKAHEAD_PASSES: usize = 3;
/// A job is stale once it has to wait for more than this share of what its caller's patience allows.
const FRESH_SHARE: f64 = 0.75;
/// A job in the backend is given up for lost when it needs this many times the time that it has.
const LOST_FACTOR: f64 = 1.15;
/// A waiting job may always be delayed by this share of its time, so that a full queue still lets a small one by.
const LEEWAY_SHARE: f64 = 0.05;
/// The same for a job in the backend that is far from done, as a share of its size.
const RUNNING_LEEWAY_SHARE: f64 = 0.25;
const FAR_FROM_DONE_PASSES: f64 = 8.0;

/// One model's work in the backend.
pub(super) struct Load {
    /// By job id.
    tokens_left: Vec<(u64, f64)>,
    pass_tokens: f64,
}

impl Load {
    /// The tokens that the backend computes until it has finished this job, if it has it or gets it now.
    pub fn tokens_until_done(&self, entry: &Entry) -> f64 {
        let own = entry.left().likely;
        let mut shorter = 0.0;
        let mut longer = 0.0;
        for &(_, left) in self.tokens_left.iter().filter(|(id, _)| *id != entry.job.id) {
            if left <= own {
                shorter += left;
            } else {
                longer += left;
            }
        }
        // Longer jobs have the pass under way, and then the oldest job's turns.
        own + shorter + f64::min(longer, self.pass_tokens + (own + shorter) / 4.0)
    }
}

impl Jobs {
    /// Gives an index into the entries.
    pub(super) fn next_to_send(&self, now: Instant) -> Option<usize> {
        if self.in_backend().any(|(_, run)| run.is_alone) {
            return None;
        }
        let waiting = || (0..self.entries.len()).filter(|&index| self.entries[index].is_waiting());
        let oldest = waiting().next()?;
        let mut others: Vec<_> = waiting().filter(|&index| !self.is_suspect(index, now)).collect();
        if self.is_suspect(oldest, now) {
            if !self.others_have_a_turn {
                // The suspect needs an empty backend. Short jobs may pass while a long one keeps it from that.
                let is_far_off = self.in_backend().any(|(entry, _)| entry.left().likely > self.lookahead());
                others.retain(|&index| is_far_off && self.entries[index].size.likely <= self.pass_tokens());
            }
            if self.running() == 0 {
                return self.choose(&others, now).or(Some(oldest));
            }
        }
        self.choose(&others, now).filter(|&index| self.has_room_for(&self.entries[index]))
    }

    pub(super) fn is_suspect(&self, index: usize, now: Instant) -> bool {
        self.blame.is_suspect(&self.entries[index].job.content, now)
    }

    /// `candidates` come oldest first.
    fn choose(&self, candidates: &[usize], now: Instant) -> Option<usize> {
        let mut lanes: Vec<_> = (0..self.lanes.len()).collect();
        lanes.sort_by_key(|&lane| self.in_backend().filter(|(entry, _)| entry.lane == lane).count());
        lanes.into_iter().find_map(|lane| {
            let own: Vec<_> =
                candidates.iter().copied().filter(|&index| self.entries[index].lane == lane).collect();
            self.choose_in(lane, &own, now)
        })
    }

    fn choose_in(&self, lane: usize, candidates: &[usize], now: Instant) -> Option<usize> {
        let oldest = *candidates.first()?;
        let load = self.load(lane);
        let is_stale = |index: usize| self.is_stale(&self.entries[index], &load, now);
        let mut line: Vec<_> = candidates.iter().copied().filter(|&index| !is_stale(index)).collect();
        if line.is_empty() {
            line.extend(candidates.iter().rev());
        }
        let may_go =
            |index: usize| self.may_delay(lane, self.older_than(index), self.entries[index].size.likely, now);
        // A long stale job is chosen at the last moment, since a fresher one may come.
        let is_wanted = |index: usize, rivals: f64| {
            let is_last_resort = self.entries[index].size.likely > self.pass_tokens() && is_stale(index);
            rivals < if is_last_resort { self.pass_tokens() } else { self.lookahead() }
        };

        let smallest = *line.iter().min_by_key(|&&index| self.entries[index].class())?;
        let as_small = self.in_lane(lane).filter(|entry| entry.class() <= self.entries[smallest].class());
        if is_wanted(smallest, running_tokens(as_small)) && may_go(smallest) {
            return Some(smallest);
        }
        let head = [line[0], oldest].into_iter().find(|&index| may_go(index))?;
        let rivals = if is_stale(head) {
            running_tokens(self.in_lane(lane))
        } else {
            running_tokens(self.older_than(head))
        };
        is_wanted(head, rivals).then_some(head)
    }

    /// Whether `tokens` more can go ahead of these `older` jobs, which come oldest first.
    pub(super) fn may_delay<'a>(
        &self,
        lane: usize,
        older: impl Iterator<Item = &'a Entry>,
        tokens: f64,
        now: Instant,
    ) -> bool {
        let Some(rate) = self.lanes[lane].speed.expected() else { return true };
        let mut in_line = running_tokens(self.in_lane(lane));
        older.filter(|entry| entry.has_caller).all(|entry| {
            if entry.is_waiting() {
                in_line += entry.size.likely;
                self.waiting_job_can_bear(entry, in_line, tokens, rate, now)
            } else {
                entry.left().likely <= tokens || self.running_job_can_bear(entry, tokens, rate, now)
            }
        })
    }

    /// A job that is late already is not protected, or it would hold everyone up for nothing.
    fn waiting_job_can_bear(
        &self,
        entry: &Entry,
        until_done: f64,
        delay: f64,
        rate: Rate,
        now: Instant,
    ) -> bool {
        let is_late = rate.seconds_for(until_done) > entry.seconds_until(self.timeout, now);
        let has_leeway =
            rate.seconds_for(entry.overtaken_by + delay) <= LEEWAY_SHARE * self.timeout.as_secs_f64();
        is_late || has_leeway || entry.is_in_time(rate.seconds_for(until_done + delay), self.timeout, now)
    }

    /// Work that has begun is wasted if it is late, so its caller's patience counts too.
    fn running_job_can_bear(&self, entry: &Entry, delay: f64, rate: Rate, now: Instant) -> bool {
        // Unless the server is overloaded, a few small jobs must not wait minutes for one that has no time to spare.
        let is_far_from_done = entry.left().likely > FAR_FROM_DONE_PASSES * self.pass_tokens();
        let has_leeway = entry.overtaken_by + delay <= RUNNING_LEEWAY_SHARE * entry.size.likely;
        if self.lanes[entry.lane].shedding.is_none() && is_far_from_done && has_leeway {
            return true;
        }
        let until_done = self.load(entry.lane).tokens_until_done(entry);
        let is_in_reach =
            |limit: &Duration| rate.seconds_for(until_done) <= LOST_FACTOR * entry.seconds_until(*limit, now);
        let limit =
            self.patience.likely(&entry.job.owner, now).into_iter().chain([self.timeout]).find(is_in_reach);
        // Its last pass is filled up with other jobs' tokens.
        let needed = rate.seconds_for(until_done + delay + self.pass_tokens() / 2.0);
        limit.is_none_or(|limit| entry.is_in_time(needed, limit, now))
    }

    pub(super) fn is_stale(&self, entry: &Entry, load: &Load, now: Instant) -> bool {
        let Some(patience) = self.patience.likely(&entry.job.owner, now) else { return false };
        let seconds_for =
            |tokens| self.lanes[entry.lane].speed.expected().map_or(0.0, |rate| rate.seconds_for(tokens));
        let own = entry.size.likely;
        let wait = seconds_for(load.tokens_until_done(entry) - own);
        wait > entry.wait_left(seconds_for(own), patience, FRESH_SHARE, now)
    }

    pub(super) fn load(&self, lane: usize) -> Load {
        let running = self.in_lane(lane).filter(|entry| !entry.is_waiting());
        let tokens_left = running.map(|entry| (entry.job.id, entry.left().likely)).collect();
        Load { tokens_left, pass_tokens: self.pass_tokens() }
    }

    fn has_room_for(&self, next: &Entry) -> bool {
        let Some(ready) = &self.ready else { return false };
        let held_bytes: u64 = self.in_backend().map(|(entry, _)| entry.job.bytes()).sum();
        self.running() < ready.window.max(1) && held_bytes + next.job.bytes() <= ready.window_bytes
    }

    pub(super) fn lookahead(&self) -> f64 {
        LOOKAHEAD_PASSES as f64 * self.pass_tokens()
    }
}

fn running_tokens<'a>(entries: impl Iterator<Item = &'a Entry>) -> f64 {
    entries.filter(|entry| !entry.is_waiting()).map(|entry| entry.left().likely).sum()
}
