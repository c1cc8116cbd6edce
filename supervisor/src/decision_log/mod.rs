//! `--decision-log`: a line for each state that is answered.
//!
//! A request only puts its entry in a queue. Another thread writes the lines, and when that falls behind or the
//! disk is full, lines are dropped and counted.

mod file;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use axum::body::Bytes;
use gavel_protocol::Outcome;
use gavel_protocol::decisions::{self, Occasion};
use gavel_protocol::link::Work;
use gavel_protocol::status::DecisionLogStatus;

use crate::queue::Receipt;
use file::LogFile;

/// This holds the largest request that the default limits allow, or several seconds of small ones.
const MAX_QUEUED_BYTES: usize = 32 << 20;
/// The writer sleeps this long once its queue is empty, so that a request seldom has to wake it.
const PAUSE: Duration = Duration::from_millis(20);
/// A disk that hangs must not keep the server from stopping.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct DecisionLog {
    path: PathBuf,
    queue: mpsc::Sender<Message>,
    counts: Arc<Counts>,
}

/// An answered request.
pub(crate) struct Entry {
    pub time: SystemTime,
    pub id: String,
    pub key: Arc<str>,
    pub receipt: Receipt,
    /// Its [`Work`], as the backend read it.
    pub work: Bytes,
    /// By state. One that was refused has none.
    pub outcomes: Vec<Option<Outcome>>,
}

enum Message {
    Write(Entry),
    Switch(LogFile),
    /// The sender is dropped when all that came before it has been written.
    Flush(mpsc::Sender<()>),
}

#[derive(Default)]
struct Counts {
    queued_bytes: AtomicUsize,
    written: AtomicU64,
    dropped: AtomicU64,
}

struct Writer {
    file: LogFile,
    counts: Arc<Counts>,
    /// A failure is logged when it begins, and not for every line.
    is_failing: bool,
}

impl DecisionLog {
    pub fn start(path: &Path) -> Result<Self> {
        let (queue, messages) = mpsc::channel();
        let counts = Arc::new(Counts::default());
        let writer = Writer { file: LogFile::open(path)?, counts: counts.clone(), is_failing: false };
        std::thread::Builder::new().name("decision-log".into()).spawn(move || writer.run(&messages))?;
        Ok(Self { path: path.into(), queue, counts })
    }

    /// Queues the entry or drops it, and never waits.
    pub fn record(&self, entry: Entry) {
        let (bytes, lines) = (entry.bytes(), entry.lines());
        let fits = self.counts.queued_bytes.fetch_add(bytes, Relaxed) + bytes <= MAX_QUEUED_BYTES;
        if !fits || self.queue.send(Message::Write(entry)).is_err() {
            self.counts.queued_bytes.fetch_sub(bytes, Relaxed);
            self.counts.dropped.fetch_add(lines, Relaxed);
        }
    }

    /// Opens the path again, after the file has been moved away. On failure the old file stays in use.
    pub fn reopen(&self) -> Result<()> {
        let _ = self.queue.send(Message::Switch(LogFile::open(&self.path)?));
        self.flush();
        Ok(())
    }

    /// Waits until the queued lines are in the file.
    pub fn flush(&self) {
        let (done, waiting) = mpsc::channel();
        let _ = self.queue.send(Message::Flush(done));
        let _ = waiting.recv_timeout(FLUSH_TIMEOUT);
    }

    pub fn status(&self) -> DecisionLogStatus {
        let Counts { written, dropped, .. } = &*self.counts;
        DecisionLogStatus { written: written.load(Relaxed), dropped: dropped.load(Relaxed) }
    }
}

impl Entry {
    fn lines(&self) -> u64 {
        self.outcomes.iter().flatten().count() as u64
    }

    fn bytes(&self) -> usize {
        let distributions = self.outcomes.iter().flatten().flat_map(|outcome| &outcome.distributions);
        let answers = distributions.map(|each| size_of_val(each) + size_of_val(&each.probabilities[..]));
        size_of::<Self>() + self.work.len() + answers.sum::<usize>()
    }
}

impl Writer {
    fn run(mut self, messages: &mpsc::Receiver<Message>) {
        while let Ok(first) = messages.recv() {
            for message in std::iter::once(first).chain(messages.try_iter()) {
                match message {
                    Message::Write(entry) => self.take(&entry),
                    Message::Switch(file) => self.file = file,
                    Message::Flush(done) => drop(done),
                }
            }
            std::thread::sleep(PAUSE);
        }
    }

    fn take(&mut self, entry: &Entry) {
        let mut written = 0;
        let result = self.write(entry, &mut written);
        self.counts.written.fetch_add(written, Relaxed);
        self.counts.dropped.fetch_add(entry.lines() - written, Relaxed);
        self.counts.queued_bytes.fetch_sub(entry.bytes(), Relaxed);
        match (&result, self.is_failing) {
            (Err(error), false) => {
                tracing::error!(detail = %error, "the decision log cannot be written, so its lines are dropped");
            }
            (Ok(()), true) => tracing::info!("the decision log is written again"),
            _ => {}
        }
        self.is_failing = result.is_err();
    }

    fn write(&mut self, entry: &Entry, written: &mut u64) -> Result<()> {
        // The parser's own message could quote the request.
        let work: Work =
            serde_json::from_slice(&entry.work).map_err(|_| anyhow::anyhow!("a request is unreadable"))?;
        let time = humantime::format_rfc3339_millis(entry.time).to_string();
        let occasion =
            Occasion { time: &time, id: &entry.id, key: &entry.key, served: entry.receipt.served() };
        for line in decisions::lines(&occasion, &work, &entry.outcomes)? {
            self.file.append(&line?)?;
            *written += 1;
        }
        Ok(())
    }
}
