//! How the rest of the front talks to the lifecycle task, and reads its state without waiting on it.

use std::sync::atomic::{AtomicU64, Ordering};

use gavel_protocol::{Code, Error};
use tokio::sync::{mpsc, oneshot, watch};

use super::machine::STOPPING;
use super::{Answered, Changes, Failure, Job, Snapshot};

pub(crate) struct Handle {
    /// The connections bound this channel, since each has at most one request under way.
    pub(super) commands: mpsc::UnboundedSender<Command>,
    pub(super) snapshot: watch::Receiver<Snapshot>,
    /// Jobs and restarts take their ids from one series.
    pub(super) last_job_id: AtomicU64,
}

pub(crate) enum Command {
    Submit(Job, oneshot::Sender<Result<Answered, Failure>>),
    Abandon(u64),
    Restart(u64, Changes, oneshot::Sender<Result<String, String>>),
    CallOff(u64),
    /// The reply is the number of quarantines that were lifted.
    Acquit(oneshot::Sender<usize>),
    Stop,
    StopNow,
    /// Some child has exited, stopped or continued.
    Reap,
}

impl Handle {
    pub fn snapshot(&self) -> Snapshot {
        self.snapshot.borrow().clone()
    }

    pub fn new_job_id(&self) -> u64 {
        self.last_job_id.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// Dropping this future cancels the job.
    pub async fn submit(&self, job: Job) -> Result<Answered, Failure> {
        let (reply, answer) = oneshot::channel();
        let abandon = Command::Abandon(job.id);
        let answer = self.wait_for(Command::Submit(job, reply), answer, abandon).await;
        answer.unwrap_or_else(|| Err(Error::new(Code::EngineUnavailable, STOPPING).into()))
    }

    /// Gives the model now served, or why the restart failed. Dropping this future before the swap calls it off.
    pub async fn restart(&self, changes: Changes) -> Result<String, String> {
        let (reply, answer) = oneshot::channel();
        let ticket = self.new_job_id();
        let answer =
            self.wait_for(Command::Restart(ticket, changes, reply), answer, Command::CallOff(ticket)).await;
        answer.unwrap_or_else(|| Err(STOPPING.into()))
    }

    /// Clears every strike, and gives the number of quarantines that this lifts.
    pub async fn acquit(&self) -> Result<usize, String> {
        let (reply, answer) = oneshot::channel();
        self.send(Command::Acquit(reply));
        answer.await.map_err(|_| STOPPING.into())
    }

    /// Sends `command`, and `withdrawal` if this future is dropped. `None` if the task has ended.
    async fn wait_for<T>(
        &self,
        command: Command,
        answer: oneshot::Receiver<T>,
        withdrawal: Command,
    ) -> Option<T> {
        let mut guard = SendOnDrop { handle: self, command: Some(withdrawal) };
        self.send(command);
        let answer = answer.await;
        guard.command = None;
        answer.ok()
    }

    pub fn send(&self, command: Command) {
        // Once the task has ended, dropping the command is what tells its sender.
        let _ = self.commands.send(command);
    }
}

struct SendOnDrop<'a> {
    handle: &'a Handle,
    command: Option<Command>,
}

impl Drop for SendOnDrop<'_> {
    fn drop(&mut self) {
        if let Some(command) = self.command.take() {
            self.handle.send(command);
        }
    }
}
