//! One pass over a file's records. A thread of its own reads ahead, since a pipe may block for any time.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Error, Result, anyhow};
use crossbeam_channel::{Receiver, RecvTimeoutError};

use super::Record;

/// Two full batches.
const READ_AHEAD: usize = 128;
/// Records are handed over in groups of about this size at most, which bounds the memory that they take.
const MAX_GROUP_BYTES: usize = 256 << 10;
/// A caller that waits for records gets control back this often, to see whether it should stop.
const PATIENCE: Duration = Duration::from_millis(100);

/// Takes a record, and says whether more are wanted.
pub type Emit<'a> = &'a mut dyn FnMut(Record) -> bool;

pub struct Records {
    name: Arc<str>,
    messages: Receiver<Message>,
    /// How the file ended, once that is known and until it is told.
    end: Option<Result<()>>,
    is_over: bool,
}

enum Message {
    Record(Record),
    End(Result<()>),
}

impl Records {
    pub(super) fn spawn(name: Arc<str>, read: impl FnOnce(Emit) -> Result<()> + Send + 'static) -> Self {
        let (sender, messages) = crossbeam_channel::bounded(READ_AHEAD);
        std::thread::spawn(move || {
            let end = read(&mut |record| sender.send(Message::Record(record)).is_ok());
            // Sending fails only when nobody wants the rest.
            let _ = sender.send(Message::End(end));
        });
        Self { name, messages, end: None, is_over: false }
    }

    /// Gives up to `most` records that are ready, which may be none after a short wait, or `None` at the end.
    pub fn take_ready(&mut self, most: usize) -> Result<Option<Vec<Record>>> {
        let mut group = Vec::new();
        let mut bytes = 0;
        while !self.is_over && group.len() < most && bytes < MAX_GROUP_BYTES {
            let wait = if group.is_empty() { PATIENCE } else { Duration::ZERO };
            match self.messages.recv_timeout(wait) {
                Ok(Message::Record(record)) => {
                    bytes += record.bytes();
                    group.push(record);
                }
                Err(RecvTimeoutError::Timeout) => return Ok(Some(group)),
                Ok(Message::End(end)) => self.finish(end),
                // A library has panicked on the file, which must not pass for its end.
                Err(RecvTimeoutError::Disconnected) => self.finish(Err(anyhow!("it is damaged"))),
            }
        }
        if !group.is_empty() {
            return Ok(Some(group));
        }
        self.end.take().transpose().map(|_| None).map_err(|error| failure_of(&self.name, &error))
    }

    fn finish(&mut self, end: Result<()>) {
        self.end = Some(end);
        self.is_over = true;
    }
}

impl Iterator for Records {
    type Item = Result<Record>;

    fn next(&mut self) -> Option<Result<Record>> {
        loop {
            match self.take_ready(1).transpose()?.map(|mut group| group.pop()).transpose() {
                None => continue,
                found => return found,
            }
        }
    }
}

/// Puts the file's name before a problem, which may begin with its line.
pub(super) fn failure_of(name: &str, error: &Error) -> Error {
    let problem = format!("{error:#}");
    anyhow!("{name}{} {problem}", if problem.starts_with("line ") { "," } else { ":" })
}
