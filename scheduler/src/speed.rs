//! How fast each model computes while it is busy, and so how long work will take.

use std::time::{Duration, Instant};

/// A pass this long ago counts about a third as much as the latest. Shared cores change speed about that often.
pub const MEMORY: Duration = Duration::from_secs(5);
/// However slow passes are, this much of what came before the latest is kept, so that no single pass decides.
const MIN_WEIGHT_KEPT: f64 = 0.7;
/// The very first pass also pays for its page faults.
const PASSES_TO_KNOW: u32 = 2;
/// The first few are slowed by the burst that brought them, whose parsing and planning take the same cores.
const PASSES_TO_SETTLE: u32 = 8;
/// On two cores that burst costs up to a third of the speed.
const UNSETTLED_BENEFIT: f64 = 1.5;
/// A pass that is slower than expected by more than this was probably paused.
pub const MAX_SURPRISE: f64 = 3.0;
/// Whatever slowed the backend before so long a rest has probably gone.
const REST: Duration = Duration::from_secs(10);
/// Faster than any device, so that nothing is refused before a speed is known.
const UNKNOWN_TOKENS_PER_SECOND: f64 = 1e9;

#[derive(Clone, Default)]
pub struct Speed {
    /// Sums over passes, in which older ones fade.
    tokens: f64,
    seconds: f64,
    passes: u32,
    passes_since_rest: u32,
    latest_pass: Option<Instant>,
    /// The highest that [`Self::recent`] has been.
    best: Option<f64>,
}

/// Turns tokens into seconds, at the speeds of one moment.
pub struct Costs {
    /// By model.
    tokens_per_second: Vec<f64>,
    pub pass_tokens: usize,
}

impl Speed {
    pub fn record(&mut self, tokens: usize, took: Duration, now: Instant) {
        if tokens == 0 || took.is_zero() {
            return;
        }
        let longest = self.recent().map_or(f64::MAX, |speed| MAX_SURPRISE * tokens as f64 / speed);
        let seconds = took.as_secs_f64().min(longest);
        let kept = (-seconds / MEMORY.as_secs_f64()).exp().max(MIN_WEIGHT_KEPT);
        self.tokens = kept * self.tokens + tokens as f64;
        self.seconds = kept * self.seconds + seconds;
        if self.latest_pass.is_some_and(|latest| now - latest >= REST + took) {
            self.passes_since_rest = 0;
        }
        self.passes = self.passes.saturating_add(1);
        self.passes_since_rest = self.passes_since_rest.saturating_add(1);
        self.latest_pass = Some(now);
        self.best = self.recent().into_iter().chain(self.best).reduce(f64::max);
    }

    /// In tokens a second.
    pub fn recent(&self) -> Option<f64> {
        (self.passes >= PASSES_TO_KNOW).then(|| self.tokens / self.seconds)
    }

    pub fn is_settled(&self, now: Instant) -> bool {
        self.passes_since_rest >= PASSES_TO_SETTLE
            && self.latest_pass.is_some_and(|latest| now - latest < REST)
    }

    /// The speed to plan by. Until it has settled, it errs on the side of refusing nothing.
    pub fn expected(&self, now: Instant) -> f64 {
        self.recent().filter(|_| self.is_settled(now)).unwrap_or_else(|| self.at_best(now))
    }

    /// A job that is too slow at this speed is too slow for certain.
    pub fn at_best(&self, now: Instant) -> f64 {
        let benefit = if self.is_settled(now) { 1.0 } else { UNSETTLED_BENEFIT };
        self.best.map_or(UNKNOWN_TOKENS_PER_SECOND, |best| benefit * best)
    }
}

impl Costs {
    pub fn new(speeds: &[Speed], pass_tokens: usize, now: Instant) -> Self {
        Self { tokens_per_second: speeds.iter().map(|speed| speed.expected(now)).collect(), pass_tokens }
    }

    pub fn seconds(&self, model: usize, tokens: usize) -> f64 {
        tokens as f64 / self.tokens_per_second[model]
    }

    /// The seconds of a full pass.
    pub fn pass(&self, model: usize) -> f64 {
        self.seconds(model, self.pass_tokens)
    }

    /// The same for the slowest model.
    pub fn longest_pass(&self) -> f64 {
        (0..self.tokens_per_second.len()).map(|model| self.pass(model)).fold(0.0, f64::max)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after_passes(millis: impl IntoIterator<Item = u64>) -> (Speed, Instant) {
        let mut speed = Speed::default();
        let mut now = Instant::now();
        for took in millis.into_iter().map(Duration::from_millis) {
            now += took;
            speed.record(100, took, now);
        }
        (speed, now)
    }

    #[test]
    fn one_paused_pass_hardly_moves_the_speed() {
        let (speed, now) = after_passes([100; 50].into_iter().chain([20_000]));
        assert!((900.0..1000.0).contains(&speed.expected(now)));
    }

    #[test]
    fn a_lasting_slowdown_is_followed_and_is_forgotten_after_a_rest() {
        let (speed, now) = after_passes([100; 50].into_iter().chain([1000; 30]));
        assert!(speed.expected(now) < 110.0);
        assert!(speed.expected(now + REST) > 990.0);
    }
}
