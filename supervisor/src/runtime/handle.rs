//! How the rest of the front talks to the driver, and reads its state without waiting on it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use gavel_protocol::link::Ready;
use gavel_protocol::{Code, Error};
use scopeguard::{ScopeGuard, defer, guard};
use tokio::sync::{mpsc, oneshot, watch};

use super::Snapshot;
use crate::machine::{Changes, Event, STOPPING};
use crate::queue::{Answered, Failure, Job};

pub(crate) struct Handle {
    /// The connections bound this channel, since each has at most one request under way.
    pub(super) commands: mpsc::UnboundedSender<Command>,
    pub(super) snapshot: watch::Receiver<Snapshot>,
    /// Jobs and restarts take their ids from one series.
    pub(super) last_job_id: AtomicU64,
}

pub(crate) enum Command {
    Submit(Job, oneshot::Sender<Result<Answered, Failure>>),
    Restart(u64, Changes, oneshot::Sender<Result<String, String>>),
    /// An event that gets no reply.
    Tell(Event),
    /// The reply is the number of quarantines that were lifted.
    ClearBlame(oneshot::Sender<usize>),
    /// Some child has exited, stopped or continued.
    Reap,
}

impl Handle {
    pub fn snapshot(&self) -> Snapshot {
        self.snapshot.borrow().clone()
    }

    /// What the last backend that got ready serves.
    pub fn ready(&self) -> Option<Arc<Ready>> {
        self.snapshot.borrow().ready.clone()
    }

    pub fn new_job_id(&self) -> u64 {
        self.last_job_id.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// Waits for a job's outcome, unless it is `evicted` first. Dropping this future counts as a hang-up.
    pub async fn submit(&self, job: Job, evicted: impl Future<Output = Error>) -> Result<Answered, Failure> {
        let (reply, answer) = oneshot::channel();
        let id = job.id;
        self.send(Command::Submit(job, reply));
        let hang_up = guard((), |()| self.tell(Event::Withdraw { id, hung_up: true }));
        let outcome = tokio::select! {
            biased;
            answer = answer => answer.unwrap_or_else(|_| Err(Error::new(Code::EngineUnavailable, STOPPING).into())),
            refusal = evicted => {
                self.tell(Event::Withdraw { id, hung_up: false });
                Err(refusal.into())
            }
        };
        ScopeGuard::into_inner(hang_up);
        outcome
    }

    /// Gives the model now served, or why the restart failed. Dropping this future before the swap calls it off.
    pub async fn restart(&self, changes: Changes) -> Result<String, String> {
        let (reply, answer) = oneshot::channel();
        let ticket = self.new_job_id();
        self.send(Command::Restart(ticket, changes, reply));
        // Calling off a restart that has been answered does nothing.
        defer!(self.tell(Event::CallOff(ticket)));
        answer.await.unwrap_or_else(|_| Err(STOPPING.into()))
    }

    /// Clears every strike, and gives the number of quarantines that this lifts.
    pub async fn clear_blame(&self) -> Result<usize, String> {
        let (reply, answer) = oneshot::channel();
        self.send(Command::ClearBlame(reply));
        answer.await.map_err(|_| STOPPING.into())
    }

    pub fn tell(&self, event: Event) {
        self.send(Command::Tell(event));
    }

    pub fn send(&self, command: Command) {
        // Once the task has ended, dropping the command is what tells its sender.
        let _ = self.commands.send(command);
    }
}
