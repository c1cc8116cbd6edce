//! How the rest of the front talks to the lifecycle task, and reads its state without waiting on it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use gavel_protocol::link::{Memory, Ready};
use gavel_protocol::{Code, Error};
use tokio::sync::{mpsc, oneshot, watch};

use super::{Answered, Failure, Job, State};
use crate::status::HistoryEntry;

pub(crate) struct Handle {
    /// The connections bound this channel, since each has at most one request under way.
    pub(super) commands: mpsc::UnboundedSender<Command>,
    pub(super) snapshot: watch::Receiver<Snapshot>,
    pub(super) last_job_id: AtomicU64,
}

pub(crate) enum Command {
    Submit(Job, oneshot::Sender<Result<Answered, Error>>),
    Abandon(u64),
    Restart(Vec<String>, oneshot::Sender<Result<String, String>>),
    Stop,
    StopNow,
    /// Some child has exited.
    Reap,
}

#[derive(Clone)]
pub(crate) struct Snapshot {
    pub state: State,
    pub phase: &'static str,
    pub pid: Option<u32>,
    pub spawned: Option<Instant>,
    /// From the last backend that got ready.
    pub ready: Option<Arc<Ready>>,
    pub last_start: Duration,
    pub memory: Memory,
    pub waiting: usize,
    pub running: usize,
    /// The tokens that admitted jobs have left. Those of jobs that the backend has not planned are estimates.
    pub backlog_tokens: u64,
    /// How long those will take. This and the rate are `None` until the backend has been busy.
    pub backlog: Option<Duration>,
    pub tokens_per_second: Option<f64>,
    /// When a backend that is missing is expected to be ready.
    pub(super) ready_at: Option<Instant>,
    pub restarts: u64,
    /// Newest first.
    pub history: Arc<[HistoryEntry]>,
}

impl Snapshot {
    /// Zero while a backend serves, and when the next one is overdue.
    pub fn time_until_ready(&self) -> Duration {
        self.ready_at.map_or(Duration::ZERO, |ready_at| ready_at.saturating_duration_since(Instant::now()))
    }
}

impl Handle {
    pub fn snapshot(&self) -> Snapshot {
        self.snapshot.borrow().clone()
    }

    pub fn new_job_id(&self) -> u64 {
        self.last_job_id.fetch_add(1, Ordering::Relaxed) + 1
    }

    pub async fn submit(&self, job: Job) -> Result<Answered, Failure> {
        Ok(self.run(job).await?)
    }

    /// Dropping this future cancels the job.
    pub async fn run(&self, job: Job) -> Result<Answered, Error> {
        let (reply, answer) = oneshot::channel();
        let mut guard = AbandonOnDrop { handle: self, id: Some(job.id) };
        self.send(Command::Submit(job, reply));
        let answer = answer.await;
        guard.id = None;
        answer.unwrap_or_else(|_| Err(Error::new(Code::EngineUnavailable, "the server is stopping")))
    }

    /// Gives the model now served, or why the restart failed.
    pub async fn restart(&self, models: Vec<String>) -> Result<String, String> {
        let (reply, answer) = oneshot::channel();
        self.send(Command::Restart(models, reply));
        answer.await.unwrap_or_else(|_| Err("the server is stopping".into()))
    }

    pub fn send(&self, command: Command) {
        // Once the task has ended, dropping the command is what tells its sender.
        let _ = self.commands.send(command);
    }
}

struct AbandonOnDrop<'a> {
    handle: &'a Handle,
    id: Option<u64>,
}

impl Drop for AbandonOnDrop<'_> {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.handle.send(Command::Abandon(id));
        }
    }
}
