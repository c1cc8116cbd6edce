//! The backend's tokens a second while it is busy.

use std::time::{Duration, Instant};

use gavel_protocol::link::PassReport;

/// A pass this long ago counts about a third as much as the latest.
const MEMORY: Duration = Duration::from_secs(5);
/// However slow passes are, this much of what came before the latest is kept.
const LEAST_KEPT: f64 = 0.7;
const PASSES_TO_KNOW: u32 = 2;
const PASSES_TO_SETTLE: u32 = 8;
/// A pass that is slower than expected by more than this was probably paused.
const MOST_SURPRISE: f64 = 3.0;
/// What slowed the backend before this long a rest has probably gone.
const REST: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Speed {
    /// Sums over passes, in which older ones fade.
    tokens: f64,
    seconds: f64,
    passes: u32,
    best: f64,
    latest_pass: Option<Instant>,
    has_rested: bool,
}

/// Tokens a second. It is above zero.
#[derive(Clone, Copy)]
pub(super) struct Rate(pub f64);

impl Speed {
    pub fn on_pass(&mut self, pass: &PassReport, now: Instant) {
        if pass.tokens == 0 || pass.took.is_zero() {
            return;
        }
        let mut seconds = pass.took.as_secs_f64();
        if let Some(rate) = self.recent() {
            seconds = seconds.min(MOST_SURPRISE * rate.seconds_for(pass.tokens as f64));
        }
        let kept = (-seconds / MEMORY.as_secs_f64()).exp().max(LEAST_KEPT);
        self.tokens = kept * self.tokens + pass.tokens as f64;
        self.seconds = kept * self.seconds + seconds;
        self.passes = self.passes.saturating_add(1);
        self.latest_pass = Some(now);
        self.has_rested = false;
        if let Some(rate) = self.recent() {
            self.best = self.best.max(rate.0);
        }
    }

    /// Call when an idle backend gets work.
    pub fn on_waking(&mut self, now: Instant) {
        self.has_rested |= self.latest_pass.is_some_and(|latest| now - latest >= REST);
    }

    pub fn expected(&self) -> Option<Rate> {
        if self.has_rested { self.best() } else { self.recent() }
    }

    /// A job that is too slow at this rate is too slow for certain.
    pub fn best(&self) -> Option<Rate> {
        self.recent().map(|_| Rate(self.best))
    }

    /// The first passes are few, and are often slowed by the burst that brought them.
    pub fn is_settled(&self) -> bool {
        self.passes >= PASSES_TO_SETTLE
    }

    fn recent(&self) -> Option<Rate> {
        (self.passes >= PASSES_TO_KNOW).then(|| Rate(self.tokens / self.seconds))
    }
}

impl Rate {
    pub fn seconds_for(self, tokens: f64) -> f64 {
        tokens / self.0
    }

    pub fn tokens_in(self, seconds: f64) -> f64 {
        seconds * self.0
    }
}

#[cfg(test)]
mod tests {
    use gavel_protocol::link::Memory;

    use super::*;

    fn after_passes(millis: impl IntoIterator<Item = u64>) -> (Speed, Instant) {
        let mut speed = Speed::default();
        let mut now = Instant::now();
        for took in millis.into_iter().map(Duration::from_millis) {
            now += took;
            speed.on_pass(
                &PassReport { model: 0, tokens: 100, jobs: 1, took, memory: Memory::default() },
                now,
            );
        }
        (speed, now)
    }

    #[test]
    fn one_paused_pass_hardly_moves_the_rate() {
        let (speed, _) = after_passes([100; 50].into_iter().chain([20_000]));
        assert!(speed.expected().unwrap().0 > 900.0);
    }

    #[test]
    fn a_lasting_slowdown_is_followed_and_is_forgotten_after_a_rest() {
        let (mut speed, now) = after_passes([100; 50].into_iter().chain([1000; 30]));
        assert!(speed.expected().unwrap().0 < 110.0);
        speed.on_waking(now + REST);
        assert!(speed.expected().unwrap().0 > 990.0);
    }
}
