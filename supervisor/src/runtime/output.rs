//! What a backend prints or asks to have logged. It can neither flood the log nor reach a terminal raw.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::time::Instant;

use gavel_protocol::link::Level;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe;

use super::rate_limit::RateLimit;

/// The longest message that Gavel writes, with a few long paths in it, is shorter.
const MAX_CHARS: usize = 2048;
/// A longer line is kept in pieces, so one without an end takes no memory.
const MAX_LINE: usize = 1024;
/// A panic's message and the top of its backtrace.
const KEPT_LINES: usize = 12;

pub(super) struct Output {
    pipe: BufReader<pipe::Receiver>,
    line: Vec<u8>,
    pub has_ended: bool,
    pub last_lines: VecDeque<String>,
    /// This is noted apart, since a backtrace may push the message out of the last lines.
    pub allocation_failed: bool,
    /// No print is logged before [`Output::release`].
    is_held: bool,
    limits: Limits,
}

/// Each kind of line has its own, so that chatter cannot hide a warning.
#[derive(Default)]
struct Limits {
    prints: RateLimit,
    infos: RateLimit,
    warnings: RateLimit,
}

impl Output {
    pub fn new(pipe: OwnedFd, is_held: bool) -> io::Result<Self> {
        Ok(Self {
            pipe: BufReader::new(pipe::Receiver::from_owned_fd(pipe)?),
            line: Vec::new(),
            has_ended: false,
            last_lines: VecDeque::new(),
            allocation_failed: false,
            is_held,
            limits: Limits::default(),
        })
    }

    pub fn release(&mut self) {
        if std::mem::take(&mut self.is_held) {
            self.last_lines.iter().for_each(|line| log(line));
        }
    }

    pub fn relay(&mut self, level: Level, message: &str) {
        let now = Instant::now();
        match level {
            Level::Info if self.limits.infos.take(now) => tracing::info!("{}", printable(message)),
            Level::Warn if self.limits.warnings.take(now) => tracing::warn!("{}", printable(message)),
            _ => {}
        }
    }

    /// Takes in the next line, or the end. Cancelling it loses nothing.
    pub async fn read_line(&mut self) {
        let room = MAX_LINE - self.line.len();
        let _ = (&mut self.pipe).take(room as u64).read_until(b'\n', &mut self.line).await;
        self.has_ended = self.line.is_empty();
        let line = printable(&String::from_utf8_lossy(&std::mem::take(&mut self.line)));
        if line.is_empty() {
            return;
        }
        self.allocation_failed |= line.contains("memory allocation of ");
        if !self.is_held && self.limits.prints.take(Instant::now()) {
            log(&line);
        }
        if self.last_lines.len() == KEPT_LINES {
            self.last_lines.pop_front();
        }
        self.last_lines.push_back(line);
    }
}

fn log(line: &str) {
    tracing::info!(line, "the backend printed");
}

/// One line of bounded length, without the control characters that could forge a log line or drive a terminal.
pub(super) fn printable(text: &str) -> String {
    text.trim_end().chars().take(MAX_CHARS).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

#[test]
fn a_long_message_is_cut_between_characters() {
    assert_eq!(printable(&"é".repeat(2 * MAX_CHARS)), "é".repeat(MAX_CHARS));
}
