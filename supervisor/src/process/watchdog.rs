//! The stall clock of a serving backend.
//!
//! Only `progress` and `pong` are *signs of life*, because only they vouch for the thread that drives the
//! device. A backend owes one while it holds a job or has been pinged, and has stalled when it has owed one
//! for the whole stall timeout.
//!
//! A `done` is no such sign: planners go on refusing requests while the device is stuck. But a healthy
//! backend that gets nothing but bad requests sends nothing else, and must not be restarted for it. So a
//! backend whose jobs end without progress is pinged, as an idle one is.

use std::time::{Duration, Instant};

/// A frozen idle backend is then found soon after the stall timeout, and its memory figure stays fresh.
const MAX_PING_INTERVAL: Duration = Duration::from_secs(5);
/// Even a loaded machine runs a timer within this.
const MAX_LATENESS: Duration = Duration::from_secs(1);

pub(crate) struct Watchdog {
    stall_timeout: Duration,
    last_sign: Instant,
    /// Since when the backend has held at least one job.
    busy_since: Option<Instant>,
    /// When the ping that is still unanswered was sent.
    pinged_at: Option<Instant>,
    done_since_last_sign: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Health {
    Fine,
    NeedsPing,
    Stalled,
}

impl Watchdog {
    pub fn new(stall_timeout: Duration, now: Instant) -> Self {
        Self { stall_timeout, last_sign: now, busy_since: None, pinged_at: None, done_since_last_sign: false }
    }

    pub fn set_busy(&mut self, is_busy: bool, now: Instant) {
        if !is_busy {
            self.busy_since = None;
        } else if self.busy_since.is_none() {
            self.busy_since = Some(now);
        }
    }

    pub fn on_progress(&mut self, now: Instant) {
        self.last_sign = now;
        self.done_since_last_sign = false;
    }

    pub fn on_pong(&mut self, now: Instant) {
        self.pinged_at = None;
        self.on_progress(now);
    }

    pub fn on_done(&mut self) {
        self.done_since_last_sign = true;
    }

    pub fn deadline(&self) -> Instant {
        earlier(self.stall_due(), self.ping_due()).expect("a backend that owes no sign is due a ping")
    }

    pub fn on_timer(&mut self, now: Instant) -> Health {
        if let Some(due) = self.stall_due().filter(|&due| due <= now) {
            if !front_was_paused(due, now) {
                return Health::Stalled;
            }
            self.last_sign = now;
        }
        if self.ping_due().is_some_and(|due| due <= now) {
            self.pinged_at = Some(now);
            return Health::NeedsPing;
        }
        Health::Fine
    }

    fn stall_due(&self) -> Option<Instant> {
        let owed_since = earlier(self.busy_since, self.pinged_at)?;
        Some(owed_since.max(self.last_sign) + self.stall_timeout)
    }

    fn ping_due(&self) -> Option<Instant> {
        // A backend that holds jobs and ends none is not pinged, or its pongs could hide a job that is stuck.
        let must_progress = self.busy_since.is_some() && !self.done_since_last_sign;
        if must_progress || self.pinged_at.is_some() {
            return None;
        }
        Some(self.last_sign + MAX_PING_INTERVAL.min(self.stall_timeout / 2))
    }
}

/// A timer this late means that the front was paused, and the backend probably with it. The backend's
/// silence then proves nothing.
pub(crate) fn front_was_paused(due: Instant, now: Instant) -> bool {
    now - due > MAX_LATENESS
}

fn earlier(a: Option<Instant>, b: Option<Instant>) -> Option<Instant> {
    a.into_iter().chain(b).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    const STALL: Duration = Duration::from_secs(4);
    const TICK: Duration = Duration::from_millis(100);

    /// Runs a busy backend for a minute, and gives the time after which it was called stalled.
    fn stalls_after(answers_pings: bool, each_tick: impl Fn(&mut Watchdog, Instant)) -> Option<Duration> {
        let start = Instant::now();
        let mut watchdog = Watchdog::new(STALL, start);
        watchdog.set_busy(true, start);
        for tick in 1..600 {
            let now = start + tick * TICK;
            each_tick(&mut watchdog, now);
            match watchdog.on_timer(now) {
                Health::Stalled => return Some(now - start),
                Health::NeedsPing if answers_pings => watchdog.on_pong(now),
                Health::NeedsPing | Health::Fine => {}
            }
        }
        None
    }

    #[test]
    fn progress_alone_keeps_a_backend_alive() {
        assert_eq!(stalls_after(false, Watchdog::on_progress), None);
    }

    #[test]
    fn refusals_do_not_hide_a_stuck_device() {
        assert_eq!(stalls_after(false, |watchdog, _| watchdog.on_done()), Some(STALL));
    }

    #[test]
    fn refusals_do_not_condemn_a_device_that_answers_pings() {
        assert_eq!(stalls_after(true, |watchdog, _| watchdog.on_done()), None);
    }

    #[test]
    fn pongs_do_not_hide_a_job_that_never_moves() {
        assert_eq!(stalls_after(true, |_, _| {}), Some(STALL));
    }

    #[test]
    fn jobs_that_come_and_go_one_at_a_time_do_not_hide_a_stuck_device() {
        let replace_job = |watchdog: &mut Watchdog, now| {
            watchdog.on_done();
            watchdog.set_busy(false, now);
            watchdog.set_busy(true, now);
        };
        assert_eq!(stalls_after(false, replace_job), Some(STALL / 2 + STALL));
    }
}
