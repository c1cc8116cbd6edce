//! Passes a backend's words on to the server's log, so that they can neither flood it nor reach a terminal raw.

use std::time::{Duration, Instant};

use gavel_protocol::link::Level;

/// The longest message that Gavel writes, with a few long paths in it, is shorter.
const MAX_CHARS: usize = 2048;
/// A whole backtrace gets through, and a print in a loop costs five lines a second.
const LINES_IN_PERIOD: usize = 50;
/// Long enough to hold one fault's whole burst of lines.
const PERIOD: Duration = Duration::from_secs(10);

/// Logs one process's `log` frames. Each level has its own limit, so that chatter cannot hide a warning.
pub(super) struct LogRelay {
    infos: RateLimit,
    warnings: RateLimit,
}

/// How many lines of one kind have been offered to the log lately.
pub(super) struct RateLimit {
    period_start: Instant,
    lines: usize,
}

impl LogRelay {
    pub fn new(now: Instant) -> Self {
        Self { infos: RateLimit::new(now), warnings: RateLimit::new(now) }
    }

    pub fn log(&mut self, level: Level, message: &str, now: Instant) {
        let rate_limit = match level {
            Level::Info => &mut self.infos,
            Level::Warn => &mut self.warnings,
        };
        if !rate_limit.take(now) {
            return;
        }
        match level {
            Level::Info => tracing::info!("{}", printable(message)),
            Level::Warn => tracing::warn!("{}", printable(message)),
        }
    }
}

impl RateLimit {
    pub fn new(now: Instant) -> Self {
        Self { period_start: now, lines: 0 }
    }

    /// Whether one more line may be logged. The first that may not is replaced by a warning.
    pub fn take(&mut self, now: Instant) -> bool {
        if now - self.period_start >= PERIOD {
            *self = Self::new(now);
        }
        self.lines += 1;
        if self.lines == LINES_IN_PERIOD + 1 {
            tracing::warn!("the backend prints too much; leaving some of it out of the log");
        }
        self.lines <= LINES_IN_PERIOD
    }
}

/// One line of bounded length, without the control characters that could forge a log line or drive a terminal.
pub(super) fn printable(text: &str) -> String {
    text.trim_end().chars().take(MAX_CHARS).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_limit_is_renewed_each_period() {
        let start = Instant::now();
        let mut rate_limit = RateLimit::new(start);
        for now in [start, start + PERIOD] {
            for line in 0..2 * LINES_IN_PERIOD {
                assert_eq!(rate_limit.take(now), line < LINES_IN_PERIOD);
            }
        }
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        assert_eq!(printable(&"é".repeat(2 * MAX_CHARS)), "é".repeat(MAX_CHARS));
    }
}
