//! A backend's stdout and stderr: always drained, logged within a rate limit, and the last lines kept.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe;
use tokio::task::JoinHandle;

use super::log_relay::{RateLimit, printable};

/// A longer line is kept in pieces, so one without an end takes no memory.
const MAX_LINE: u64 = 1024;
/// A panic's message and the top of its backtrace.
const KEPT_LINES: usize = 12;

pub(super) struct Output {
    words: Arc<Mutex<Words>>,
    draining: JoinHandle<()>,
}

struct Words {
    last: VecDeque<String>,
    /// This is noted apart, since a backtrace may push the message out of `last`.
    allocation_failed: bool,
    held: bool,
    rate_limit: RateLimit,
}

impl Output {
    /// With `held`, nothing is logged before [`Output::release`].
    pub fn collect(pipe: OwnedFd, held: bool) -> io::Result<Self> {
        let mut pipe = BufReader::new(pipe::Receiver::from_owned_fd(pipe)?);
        let words = Arc::new(Mutex::new(Words {
            last: VecDeque::new(),
            allocation_failed: false,
            held,
            rate_limit: RateLimit::new(Instant::now()),
        }));
        let shared = words.clone();
        let draining = tokio::spawn(async move {
            let mut line = Vec::new();
            while let Ok(1..) = (&mut pipe).take(MAX_LINE).read_until(b'\n', &mut line).await {
                lock(&shared).add(&line);
                line.clear();
                tokio::task::coop::consume_budget().await;
            }
        });
        Ok(Self { words, draining })
    }

    pub fn release(&self) {
        let mut words = lock(&self.words);
        if words.held {
            words.held = false;
            for line in &words.last {
                log(line);
            }
        }
    }

    pub async fn ended(&mut self) {
        if !self.draining.is_finished() {
            let _ = (&mut self.draining).await;
        }
    }

    /// The last lines, and whether any line said that an allocation failed.
    pub fn last_words(&self) -> (Vec<String>, bool) {
        let words = lock(&self.words);
        (words.last.iter().cloned().collect(), words.allocation_failed)
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        self.draining.abort();
    }
}

impl Words {
    fn add(&mut self, line: &[u8]) {
        let line = printable(&String::from_utf8_lossy(line));
        if line.is_empty() {
            return;
        }
        self.allocation_failed |= line.contains("memory allocation of ");
        if !self.held && self.rate_limit.take(Instant::now()) {
            log(&line);
        }
        if self.last.len() == KEPT_LINES {
            self.last.pop_front();
        }
        self.last.push_back(line);
    }
}

fn log(line: &str) {
    tracing::info!(line, "the backend printed");
}

fn lock(words: &Mutex<Words>) -> MutexGuard<'_, Words> {
    words.lock().unwrap_or_else(PoisonError::into_inner)
}
