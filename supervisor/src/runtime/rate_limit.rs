//! Keeps a backend from flooding the server's log.

use std::time::{Duration, Instant};

/// A whole backtrace gets through, and a print in a loop costs five lines a second.
const LINES_IN_PERIOD: usize = 50;
/// Long enough to hold one fault's whole burst of lines.
const PERIOD: Duration = Duration::from_secs(10);

/// How many lines of one kind have been offered to the log lately.
#[derive(Default)]
pub(super) struct RateLimit {
    period_end: Option<Instant>,
    lines: usize,
}

impl RateLimit {
    /// Whether one more line may be logged. The first that may not is replaced by a warning.
    pub fn take(&mut self, now: Instant) -> bool {
        if self.period_end.is_none_or(|end| end <= now) {
            *self = Self { period_end: Some(now + PERIOD), lines: 0 };
        }
        self.lines += 1;
        if self.lines == LINES_IN_PERIOD + 1 {
            tracing::warn!("the backend prints too much; leaving some of it out of the log");
        }
        self.lines <= LINES_IN_PERIOD
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_limit_is_renewed_each_period() {
        let start = Instant::now();
        let mut rate_limit = RateLimit::default();
        for now in [start, start + PERIOD] {
            for line in 0..2 * LINES_IN_PERIOD {
                assert_eq!(rate_limit.take(now), line < LINES_IN_PERIOD);
            }
        }
    }
}
