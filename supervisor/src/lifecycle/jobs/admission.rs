//! Turns away the jobs that cannot finish in time, as early as that can be told.
//!
//! A job that must wait is judged at the door, by the work ahead of it. While its size or the rate is a guess,
//! it gets the benefit of the doubt and is judged again. A job with little ahead of it is judged by the
//! backend's own count. Nothing is refused before a rate has been measured.

use std::time::{Duration, Instant};

use gavel_protocol::{Code, Error};

use super::Jobs;
use super::entry::Entry;
use super::lane::Lane;
use super::speed::Rate;
use crate::lifecycle::{Action, Failure, Shed};

/// While jobs are being shed, a new one may wait only this share of what it could.
const SHEDDING_SHARE: f64 = 0.8;
/// The same for callers that hang up. It leaves every admitted job fresh.
const PATIENCE_SHARE: f64 = 0.65;
/// A retry is advised for when its wait would be this share of what is allowed, so that it is not a near miss.
const RETRY_SHARE: f64 = 0.85;
/// How much faster than it seems the backend may be, until its rate has settled.
const DOUBT: f64 = 1.5;

/// The largest job that was lately refused for want of room.
#[derive(Clone, Copy)]
pub(super) struct Shedding {
    tokens: f64,
    until: Instant,
}

/// The time that a job may take, and the share of the possible wait that admission gives out.
#[derive(Clone, Copy)]
struct Limit {
    time: Duration,
    share: f64,
    reason: Shed,
}

impl Jobs {
    /// Refuses each waiting job that has no promise yet and cannot be given one.
    pub(super) fn judge_waiting(&mut self, lane: usize, now: Instant, out: &mut Vec<Action>) {
        let Lane { speed, shedding, .. } = &mut self.lanes[lane];
        let Some(mut rate) = speed.expected() else { return };
        let is_settled = speed.is_settled();
        if !is_settled {
            rate.0 *= DOUBT;
        }
        *shedding = shedding.filter(|shedding| now < shedding.until);
        let running = self.in_lane(lane).filter(|entry| !entry.is_waiting());
        let mut ahead: f64 = running.map(|entry| entry.left().least).sum();
        let mut index = 0;
        while let Some(entry) = self.entries.get(index) {
            let Entry { size, is_promised, .. } = *entry;
            if entry.is_waiting() && entry.lane == lane {
                if !is_promised && let Some(failure) = self.judge(index, ahead, rate, now) {
                    self.note_shedding(lane, size.least, now);
                    self.fail(index, failure, out);
                    continue;
                }
                self.entries[index].is_promised |= size.is_measured && is_settled;
                ahead += size.least;
            }
            index += 1;
        }
    }

    /// Gives up the jobs in the backend that could not finish even alone and at its best rate.
    pub(super) fn judge_running(&mut self, now: Instant, out: &mut Vec<Action>) {
        for index in 0..self.entries.len() {
            let entry = &self.entries[index];
            let speed = &self.lanes[entry.lane].speed;
            let Some(mut rate) = speed.best() else { continue };
            if !speed.is_settled() {
                rate.0 *= DOUBT;
            }
            let Some(tokens) = entry.counted_tokens_left().filter(|_| entry.has_caller) else { continue };
            if rate.seconds_for(tokens as f64) > entry.seconds_until(self.timeout, now) {
                let failure = self.out_of_time(entry, tokens as f64);
                self.fail(index, failure, out);
            }
        }
    }

    /// Why a job whose turn has come is not worth beginning.
    pub(super) fn too_late_to_begin(&self, entry: &Entry, now: Instant) -> Option<Failure> {
        let speed = &self.lanes[entry.lane].speed;
        let rate = speed.expected().filter(|_| speed.is_settled())?;
        let other_tokens = self.backlog_of(entry.lane) - entry.size.likely;
        if !entry.size.is_measured || self.can_spare_a_count(entry.lane, other_tokens, rate) {
            return None;
        }
        let tokens = self.load(entry.lane).tokens_until_done(entry);
        let needed = rate.seconds_for(tokens);
        if needed > entry.seconds_until(self.timeout, now) {
            return Some(self.out_of_time(entry, tokens));
        }
        let patience =
            self.longest_patience(entry, now).filter(|&patience| !entry.is_in_time(needed, patience, now))?;
        let limit = Limit { time: patience, share: PATIENCE_SHARE, reason: Shed::HangUps };
        Some(busy(limit, tokens - entry.size.likely, entry.size.likely, 0.0, rate))
    }

    pub(super) fn queue_full(&self) -> Failure {
        let message = format!("the queue is full ({} requests); retry, or raise --max-queue", self.max_queue);
        let seconds_left = self.in_backend().filter_map(|(entry, _)| {
            Some(self.lanes[entry.lane].speed.expected()?.seconds_for(entry.left().likely))
        });
        let retry_after = seconds_left.min_by(f64::total_cmp);
        shed(Code::Overloaded, message, Shed::QueueFull, retry_after.unwrap_or(0.0))
    }

    /// `ahead` is the tokens in the backend and in older waiting jobs.
    fn judge(&self, index: usize, ahead: f64, rate: Rate, now: Instant) -> Option<Failure> {
        let entry = &self.entries[index];
        if self.can_spare_a_count(entry.lane, ahead, rate) {
            return None;
        }
        let share = if self.lanes[entry.lane].shedding.is_some() { SHEDDING_SHARE } else { 1.0 };
        let deadline = Limit { time: self.timeout, share, reason: Shed::Deadline };
        if let Some(failure) = self.judge_by(deadline, index, ahead, rate, now) {
            return Some(failure);
        }

        // A job that has been let in is judged by its caller's patience only when its turn comes.
        let time = self.longest_patience(entry, now).filter(|_| entry.admitted == now)?;
        let load = self.load(entry.lane);
        let stale =
            self.older_than(index).filter(|other| other.is_waiting() && self.is_stale(other, &load, now));
        let fresh_ahead = ahead - stale.map(|other| other.size.least).sum::<f64>();
        let patience = Limit { time, share: PATIENCE_SHARE, reason: Shed::HangUps };
        self.judge_by(patience, index, fresh_ahead, rate, now)
    }

    fn judge_by(&self, limit: Limit, index: usize, ahead: f64, rate: Rate, now: Instant) -> Option<Failure> {
        let entry = &self.entries[index];
        let Lane { speed, shedding, .. } = &self.lanes[entry.lane];
        let own = entry.size.least;
        let room_for =
            |tokens| rate.tokens_in(entry.wait_left(rate.seconds_for(tokens), limit.time, limit.share, now));
        // Small jobs leave room for a large one that was refused, or they would keep the queue too full for any.
        let kept_free = shedding.map_or(0.0, |shedding| shedding.tokens.min(room_for(0.0) / 2.0));
        let room = room_for(own.max(kept_free));
        if ahead <= room {
            return None;
        }

        let older = || self.older_than(index);
        let as_small = older().filter(|other| other.is_waiting() && other.class() <= entry.class());
        let waiting: f64 = as_small.map(|other| other.size.least).sum();
        let larger = older().filter(|other| other.class() > entry.class());
        let ahead_if_it_overtakes =
            waiting + self.load(entry.lane).tokens_until_done(entry) - entry.size.likely;
        if ahead_if_it_overtakes <= room && self.may_delay(entry.lane, larger, waiting + own, now) {
            return None;
        }

        if limit.reason == Shed::Deadline && rate.seconds_for(own) > limit.time.as_secs_f64() {
            return Some(self.out_of_time(entry, own));
        }
        Some(busy(limit, ahead, own, room, speed.expected()?))
    }

    /// With so little else to do, the backend may as well count a job, in case its estimate is wrong.
    fn can_spare_a_count(&self, lane: usize, other_tokens: f64, rate: Rate) -> bool {
        let little = f64::min(2.0 * self.lookahead(), rate.tokens_in(self.timeout.as_secs_f64()) / 4.0);
        self.lanes[lane].shedding.is_none() && other_tokens <= little
    }

    fn longest_patience(&self, entry: &Entry, now: Instant) -> Option<Duration> {
        let oldest =
            self.entries.iter().find(|other| other.has_caller && other.job.owner == entry.job.owner)?;
        self.patience.at_most(&entry.job.owner, now - oldest.admitted, now)
    }

    fn note_shedding(&mut self, lane: usize, tokens: f64, now: Instant) {
        let shedding = &mut self.lanes[lane].shedding;
        if shedding.is_none_or(|shedding| tokens >= shedding.tokens) {
            *shedding = Some(Shedding { tokens, until: now + self.timeout });
        }
    }

    fn out_of_time(&self, entry: &Entry, tokens: f64) -> Failure {
        let rate = self.lanes[entry.lane]
            .speed
            .expected()
            .expect("nothing is refused before a rate has been measured");
        let message = format!(
            "no answer is possible within {}: this request needs about {} more, for {tokens:.0} tokens at {:.0} a \
             second; retry, send less, or raise --request-timeout",
            humantime::format_duration(self.timeout),
            in_words(rate.seconds_for(tokens)),
            rate.0
        );
        let others = self.backlog_of(entry.lane) - entry.left().likely;
        let excess = rate.seconds_for(others + entry.size.likely)
            - SHEDDING_SHARE * RETRY_SHARE * self.timeout.as_secs_f64();
        shed(Code::DeadlineExceeded, message, Shed::Deadline, excess.min(rate.seconds_for(others)))
    }
}

/// `room` is the most tokens that the job could have had ahead of it.
fn busy(limit: Limit, ahead: f64, own: f64, room: f64, rate: Rate) -> Failure {
    let time = in_words(limit.time.as_secs_f64());
    let too_long = match limit.reason {
        Shed::HangUps => format!("and callers with this key have been hanging up after {time}"),
        _ => format!("which leaves too little of --request-timeout ({time})"),
    };
    let message = format!(
        "the server is busy: this request would take about {}, behind {ahead:.0} tokens at {:.0} a second, \
         {too_long}; retry later",
        in_words(rate.seconds_for(ahead + own)),
        rate.0
    );
    shed(Code::Overloaded, message, limit.reason, rate.seconds_for(ahead - RETRY_SHARE * room.max(0.0)))
}

fn shed(code: Code, message: String, reason: Shed, retry_seconds: f64) -> Failure {
    let retry_after = Duration::try_from_secs_f64(retry_seconds).unwrap_or_default();
    Failure { error: Error::new(code, message), retry_after: Some(retry_after), shed: Some(reason) }
}

fn in_words(seconds: f64) -> String {
    if seconds < 10.0 { format!("{seconds:.1}s") } else { format!("{seconds:.0}s") }
}
