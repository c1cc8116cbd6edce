//! How a job ends, as its caller is told.

use std::sync::Arc;
use std::time::Duration;

use gavel_protocol::link::{Extras, Ready, Served};
use gavel_protocol::{Error, Outcome};

#[derive(Debug)]
pub(crate) struct Answered {
    pub outcome: Outcome,
    pub extras: Extras,
    /// The backend that answered. It may have been swapped in while the job waited.
    pub by: Arc<Ready>,
    pub timing: Timing,
    pub computed_tokens: usize,
    pub saved_tokens: usize,
    /// Tokens that came from the prefix cache.
    pub cached_tokens: usize,
}

impl Answered {
    /// `None` if the backend named a model that it does not have.
    pub fn served(&self) -> Option<&Served> {
        self.by.models.get(self.extras.model)
    }
}

/// Together these are the time from admission to the answer.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Timing {
    /// All waiting: in the front, in the backend, for other jobs' passes, and through a restart.
    pub queue: Duration,
    pub plan: Duration,
    /// The passes that held any of the job's tokens.
    pub compute: Duration,
}

#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub error: Error,
    /// When a retry is likely to be admitted, if a busy server turned the job away.
    pub retry_after: Option<Duration>,
    pub shed: Option<Shed>,
}

/// Why a busy server turned a job away without working on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shed {
    /// It could not have finished within `--request-timeout`.
    Deadline,
    /// It could not have finished before callers with its key have lately hung up.
    HangUps,
    QueueFull,
}

impl Shed {
    pub const ALL: [Self; 3] = [Self::Deadline, Self::HangUps, Self::QueueFull];

    pub fn name(self) -> &'static str {
        match self {
            Self::Deadline => "deadline",
            Self::HangUps => "hang_ups",
            Self::QueueFull => "queue_full",
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, retry_after: None, shed: None }
    }
}
