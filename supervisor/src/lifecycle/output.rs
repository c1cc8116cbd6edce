//! A backend's stdout and stderr: always drained, logged within a ration, and the last lines kept.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe;
use tokio::task::JoinHandle;

const MAX_LINE: u64 = 1024;
const KEPT_LINES: usize = 12;
const LOGGED_LINES: usize = 50;
const LOG_PERIOD: Duration = Duration::from_secs(10);

pub(super) struct Output {
    words: Arc<Mutex<Words>>,
    reader: JoinHandle<()>,
}

struct Words {
    last: VecDeque<String>,
    /// Noted apart, since a backtrace may push the message out of `last`.
    allocation_failed: bool,
    held: bool,
    period_start: Instant,
    lines_in_period: usize,
}

impl Output {
    /// With `held`, nothing is logged before [`Output::release`].
    pub fn collect(pipe: OwnedFd, held: bool) -> io::Result<Self> {
        let mut pipe = BufReader::new(pipe::Receiver::from_owned_fd(pipe)?);
        let words = Arc::new(Mutex::new(Words {
            last: VecDeque::new(),
            allocation_failed: false,
            held,
            period_start: Instant::now(),
            lines_in_period: 0,
        }));
        let shared = words.clone();
        let reader = tokio::spawn(async move {
            let mut line = Vec::new();
            while let Ok(1..) = (&mut pipe).take(MAX_LINE).read_until(b'\n', &mut line).await {
                lock(&shared).add(&line);
                line.clear();
                tokio::task::coop::consume_budget().await;
            }
        });
        Ok(Self { words, reader })
    }

    pub fn release(&self) {
        let mut words = lock(&self.words);
        if std::mem::take(&mut words.held) {
            words.last.iter().for_each(|line| log(line));
        }
    }

    pub async fn ended(&mut self) {
        if !self.reader.is_finished() {
            let _ = (&mut self.reader).await;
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
        self.reader.abort();
    }
}

impl Words {
    fn add(&mut self, line: &[u8]) {
        // Control characters would reach an operator's terminal through `gavel status`.
        let line = String::from_utf8_lossy(line).trim_end().replace(char::is_control, " ");
        if line.is_empty() {
            return;
        }
        self.allocation_failed |= line.contains("memory allocation of ");
        if self.period_start.elapsed() >= LOG_PERIOD {
            (self.period_start, self.lines_in_period) = (Instant::now(), 0);
        }
        self.lines_in_period += 1;
        match self.lines_in_period {
            _ if self.held => {}
            ..LOGGED_LINES => log(&line),
            LOGGED_LINES => tracing::warn!("the backend prints too much; leaving some of it out of the log"),
            _ => {}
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
