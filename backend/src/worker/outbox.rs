//! The thread that writes every frame, so that no other can block on the socket.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, bounded};
use gavel_protocol::link::{FromBackend, JobResult};

use super::LINK_STACK_BYTES;
use super::compute::Running;
use super::pulse::{Activity, Pulse};
use crate::engine::Logits;
use crate::report::Reporter;

/// How often progress is reported, while there is any.
const INTERVAL: Duration = Duration::from_millis(100);
/// Beyond this many unwritten frames the front has stopped reading, and the backend may as well wait.
const CAPACITY: usize = 256;

#[derive(Clone)]
pub struct Outbox(Sender<Message>);

pub enum Message {
    Frame(FromBackend),
    /// A job whose logits, by part, have yet to become probabilities.
    Computed(Running, Vec<Logits>),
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

/// The thread ends when it has written a `fatal` frame. It ends the process if the front has gone.
pub fn write_in_background(
    socket: Arc<UnixStream>,
    messages: Receiver<Message>,
    activity: Activity,
    reporter: Arc<Reporter>,
) -> io::Result<JoinHandle<()>> {
    let write = move |frame: &FromBackend| {
        if (&*socket).write_all(&frame.to_line()).is_err() {
            std::process::exit(0);
        }
    };
    thread::Builder::new().name("outbox".into()).stack_size(LINK_STACK_BYTES).spawn(move || {
        let mut pulse = Pulse::new(activity);
        let mut next_look = Instant::now() + INTERVAL;
        loop {
            match messages.recv_deadline(next_look) {
                Ok(Message::Frame(last @ FromBackend::Fatal { .. })) => return write(&last),
                Ok(Message::Frame(frame)) => write(&frame),
                Ok(Message::Computed(job, logits)) => {
                    write(&FromBackend::Done { id: job.ticket.id, result: job.key.result(&logits) });
                }
                Err(_) => {}
            }
            if Instant::now() >= next_look {
                if pulse.has_moved() {
                    write(&FromBackend::Progress(reporter.latest()));
                }
                next_look = Instant::now() + INTERVAL;
            }
        }
    })
}
