//! A backend's stdout and stderr: logged within a rate limit, with the last lines kept.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::time::Instant;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe;

use super::log_relay::{RateLimit, printable};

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
    /// Nothing is logged before [`Output::release`].
    is_held: bool,
    rate_limit: RateLimit,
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
            rate_limit: RateLimit::new(Instant::now()),
        })
    }

    pub fn release(&mut self) {
        if std::mem::take(&mut self.is_held) {
            self.last_lines.iter().for_each(|line| log(line));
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
        if !self.is_held && self.rate_limit.take(Instant::now()) {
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
