//! A job on the link: what the front sends of it, and what comes back.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::count::Count;
use crate::{Error, Outcome, Request};

/// The digest of a caller's API key. What a backend keeps for one owner is never used for another.
pub type Owner = [u8; 32];

/// What is written anew each time that a job is sent to a backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobHeader {
    pub id: u64,
    pub owner: Owner,
    /// How much of its `timeout` has passed.
    pub age: Duration,
    pub timeout: Duration,
    /// A backend has died under it. No other job may be planned or computed at the same time as this one.
    pub is_suspect: bool,
}

/// The rest of a job. The front writes this line once, and the backend keeps it as text until a planner is free.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Work {
    pub wanted: Wanted,
    pub request: Request,
    /// For a batch, each state's JSON. They take the place of the request's own.
    pub states: Option<Vec<String>>,
}

/// What a job's caller wants of its request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Wanted {
    Answers,
    /// The model's own answers, whatever heads are served.
    UnfittedAnswers,
    Features,
    Count,
    UnfittedCount,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobResult {
    Answered {
        outcome: Outcome,
        effort: Effort,
        extras: Extras,
    },
    /// The request is at fault, and the message is for its caller.
    Refused(Error),
    Shed(Shed),
    /// The backend is at fault. The detail may name a file, so it is for the log alone.
    Failed {
        detail: String,
    },
    Cancelled {},
}

/// A busy server's refusal of a job that is otherwise sound.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shed {
    pub reason: ShedReason,
    pub error: Error,
    /// When a retry is likely to be admitted.
    pub retry_after: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ShedReason {
    /// It could not have finished within `--request-timeout`.
    Deadline,
    /// The same, while newer jobs went first because callers with its key were hanging up.
    HangUps,
    QueueFull,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Extras {
    /// The index of the model that answered.
    pub model: usize,
    /// By question, and finite. These, or one of the next two, come in place of the outcome's distributions.
    pub features: Vec<Vec<f32>>,
    /// By state: its outcome, or why it was refused.
    pub batch: Vec<Result<Outcome, Error>>,
    pub count: Option<Count>,
}

/// What an answer took.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Effort {
    /// Tokens that went through the model.
    pub computed_tokens: usize,
    /// Tokens of the request's prompts that the prefix tree did not compute again.
    pub saved_tokens: usize,
    /// Tokens that came from the prefix cache.
    pub cached_tokens: usize,
    pub plan: Duration,
    /// The passes that held any of the job's tokens.
    pub compute: Duration,
}

impl Extras {
    /// Gives the outcome of each state that was answered: those of a batch, or else `sole`.
    pub fn answered<'a>(&'a self, sole: &'a Outcome) -> impl Iterator<Item = &'a Outcome> {
        self.batch.iter().flatten().chain([sole]).filter(|outcome| !outcome.distributions.is_empty())
    }
}

impl Work {
    pub fn to_line(&self) -> Vec<u8> {
        super::to_line(self)
    }
}

impl ShedReason {
    pub const ALL: [Self; 3] = [Self::Deadline, Self::HangUps, Self::QueueFull];

    pub fn name(self) -> &'static str {
        match self {
            Self::Deadline => "deadline",
            Self::HangUps => "hang_ups",
            Self::QueueFull => "queue_full",
        }
    }
}
