//! The thread that writes frames, so that a busy device thread spends no time on answers.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, bounded};
use gavel_protocol::link::{FromBackend, JobResult};

use super::LINK_STACK_BYTES;
use super::compute::Running;
use super::pulse::Activity;
use crate::engine::Logits;
use crate::report::Reporter;

/// How often progress is reported, while there is any.
const INTERVAL: Duration = Duration::from_millis(100);
/// Beyond this many unwritten frames the front has stopped reading, and the backend may as well wait.
const CAPACITY: usize = 256;

#[derive(Clone)]
pub struct Outbox(Sender<Message>);

/// The socket's writing side, for whole frames at a time.
pub struct Writer {
    socket: Arc<UnixStream>,
    /// Frames that go out with the next write. Whoever writes holds this lock.
    held_back: Mutex<Vec<FromBackend>>,
}

pub enum Message {
    Frame(FromBackend),
    /// A job whose logits, by part, have yet to become probabilities.
    Computed(Box<Running>, Vec<Logits>),
}

impl Outbox {
    pub fn new() -> (Self, Receiver<Message>) {
        let (sender, messages) = bounded(CAPACITY);
        (Self(sender), messages)
    }

    pub fn send(&self, frame: FromBackend) {
        self.post(Message::Frame(frame));
    }

    pub fn done(&self, id: u64, result: JobResult) {
        self.send(FromBackend::Done { id, result });
    }

    pub fn post(&self, message: Message) {
        // The writer has gone only if the process is ending.
        let _ = self.0.send(message);
    }
}

impl Writer {
    pub fn new(socket: Arc<UnixStream>) -> Self {
        Self { socket, held_back: Mutex::default() }
    }

    /// The front gets the frame even if the process dies right after this. Ends the process if the front has gone.
    pub fn write(&self, frame: &FromBackend) {
        self.write_together(std::slice::from_ref(frame));
    }

    /// The same for several frames, which wake the front only once.
    pub fn write_together(&self, frames: &[FromBackend]) {
        let lines = lines_of(frames);
        self.flush(&mut self.held_back.lock().unwrap_or_else(PoisonError::into_inner), &lines);
    }

    /// Lets frames wait for the next write, if `can_wait` says so. It is shown those that wait already, and no other
    /// is written while it decides.
    pub fn write_soon(
        &self,
        frames: impl IntoIterator<Item = FromBackend>,
        can_wait: impl FnOnce(&[FromBackend]) -> bool,
    ) {
        let mut held_back = self.held_back.lock().unwrap_or_else(PoisonError::into_inner);
        let waits = can_wait(&held_back);
        held_back.extend(frames);
        if !waits {
            self.flush(&mut held_back, &[]);
        }
    }

    fn flush(&self, held_back: &mut Vec<FromBackend>, more_lines: &[u8]) {
        let mut lines = lines_of(held_back);
        held_back.clear();
        lines.extend_from_slice(more_lines);
        if (&*self.socket).write_all(&lines).is_err() {
            super::exit_at_once(0);
        }
    }
}

fn lines_of(frames: &[FromBackend]) -> Vec<u8> {
    frames.iter().map(FromBackend::to_line).collect::<Vec<_>>().concat()
}

/// The thread ends when it has written a `fatal` or a `checked` frame.
pub fn write_in_background(
    writer: Arc<Writer>,
    messages: Receiver<Message>,
    activity: Activity,
    reporter: Arc<Reporter>,
) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().name("outbox".into()).stack_size(LINK_STACK_BYTES).spawn(move || {
        let mut next_look = Instant::now() + INTERVAL;
        loop {
            match messages.recv_deadline(next_look) {
                Ok(Message::Frame(last @ (FromBackend::Fatal { .. } | FromBackend::Checked(_)))) => {
                    return writer.write(&last);
                }
                Ok(Message::Frame(frame)) => writer.write(&frame),
                Ok(Message::Computed(job, logits)) => writer.write(&job.done(logits)),
                Err(_) => {}
            }
            if Instant::now() >= next_look {
                if activity.has_moved() {
                    writer.write(&FromBackend::Progress(reporter.latest()));
                }
                next_look = Instant::now() + INTERVAL;
            }
        }
    })
}
