//! The body of `GET /status`, which `gavel status` also reads. Counters only rise, so rates are differences.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::link::Memory;

/// The backend, the queue and the counters.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Status {
    pub version: String,
    /// The front's process.
    pub pid: u32,
    pub uptime_seconds: f64,
    pub backend: Backend,
    /// How many backends have been replaced, for any cause.
    pub restarts: u64,
    /// The latest of those, newest first.
    pub history: Vec<HistoryEntry>,
    pub queue: Queue,
    pub requests: Requests,
    pub tokens: Tokens,
    /// By the name of the caller's key.
    pub by_key: BTreeMap<String, Account>,
    /// By a named model's name, or the main one's `name@revision`.
    pub by_model: BTreeMap<String, Account>,
    /// The main model, and then the named ones.
    pub models: Vec<ModelStatus>,
    /// The fitted heads that are served. Only an operator sees them, since they count every key's answers.
    pub heads: Vec<HeadStatus>,
    /// Null without `--decision-log`, and for a key that is not an operator's.
    pub decision_log: Option<DecisionLogStatus>,
}

/// What a fitted head has answered since it was first served.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct HeadStatus {
    /// The name and hash of its file, as in `x_fitted`.
    pub head: String,
    /// The id that its question was fitted under.
    pub question: String,
    /// The name of its model. The main one has none.
    pub model: Option<String>,
    pub answers: u64,
    pub options: Vec<OptionStatus>,
    /// Null before its first answer.
    pub mean_confidence: Option<f64>,
    /// Its answers with an `x_familiarity` under 0.05.
    pub unfamiliar: u64,
    /// Their share while traffic is like the labels. This and the next are null for a fitted file of version 1.
    pub expected_unfamiliar_share: Option<f64>,
    pub held_out_accuracy: Option<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct OptionStatus {
    pub option: String,
    pub answers: u64,
    /// How many of the head's labels it had. Null for a fitted file of version 1.
    pub labels: Option<usize>,
}

/// Counts of lines.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub struct DecisionLogStatus {
    pub written: u64,
    /// The disk was full or too slow.
    pub dropped: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ModelStatus {
    /// What requests call it. The main model has none.
    pub name: Option<String>,
    pub model: String,
    pub fingerprint: String,
    pub waiting: usize,
    pub running: usize,
    /// Its speed on the device, once it has been busy.
    pub tokens_per_second: Option<f64>,
    #[serde(flatten)]
    pub account: Account,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Backend {
    pub state: State,
    /// What a start is doing; otherwise the state.
    pub phase: String,
    pub pid: Option<u32>,
    pub uptime_seconds: Option<f64>,
    /// This and the device are null until the first start is ready.
    pub model: Option<String>,
    pub device: Option<String>,
    pub device_name: Option<String>,
    pub last_start_seconds: f64,
    pub memory: Memory,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct HistoryEntry {
    #[serde(flatten)]
    pub incident: Incident,
    /// RFC 3339, in UTC.
    pub time: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Queue {
    /// In the front, until the backend is ready and has room.
    pub waiting: usize,
    /// In the backend.
    pub running: usize,
    pub limit: usize,
    /// The tokens that admitted requests have left.
    pub backlog_tokens: u64,
    /// How long those will take. This and the speed are null until the backend has been busy.
    pub backlog_seconds: Option<f64>,
    pub tokens_per_second: Option<f64>,
    /// The sum of the answered requests' waits.
    pub waited_seconds: f64,
    /// Requests turned away because the server was busy, by reason. They also count as failed.
    pub shed: BTreeMap<String, u64>,
}

/// Requests for decisions, by how they ended.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Requests {
    pub total: u64,
    pub answered: u64,
    /// With a 4xx.
    pub refused: u64,
    /// With a 5xx.
    pub failed: u64,
    /// The caller hung up.
    pub abandoned: u64,
    /// The sum of the answered requests' latencies.
    pub answered_seconds: f64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Tokens {
    pub computed: u64,
    /// Shared between a request's prompts, and so not computed again.
    pub saved: u64,
    /// Kept from an earlier request, and so not computed again.
    pub cached: u64,
}

/// The decisions of one key name, or of one model.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Account {
    pub requests: Requests,
    pub tokens: AccountTokens,
}

/// The tokens of the requests that the backend finished.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct AccountTokens {
    /// As in `usage.input_tokens`.
    pub input: u64,
    pub computed: u64,
    pub cached: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// No backend has been ready yet.
    Starting,
    Ready,
    /// An operator is replacing the backend. Requests are admitted, and wait only while the new one starts.
    Restarting,
    /// The backend was lost. New requests are refused.
    Recovering,
    Stopping,
}

/// Why a backend was replaced.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Incident {
    pub cause: Cause,
    pub message: String,
    /// How long the process lived.
    pub uptime_seconds: f64,
    pub signal: Option<String>,
    pub exit_code: Option<i32>,
    /// The last lines of its stdout and stderr.
    pub last_words: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Crash,
    Stall,
    Oom,
    Protocol,
    Operator,
    FailedStart,
}

impl State {
    pub const ALL: [Self; 5] =
        [Self::Starting, Self::Ready, Self::Restarting, Self::Recovering, Self::Stopping];

    pub fn admits(self) -> bool {
        matches!(self, Self::Ready | Self::Restarting)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Ready => "ready",
            Self::Restarting => "restarting",
            Self::Recovering => "recovering",
            Self::Stopping => "stopping",
        }
    }
}

impl Cause {
    pub const ALL: [Self; 6] =
        [Self::Crash, Self::Stall, Self::Oom, Self::Protocol, Self::Operator, Self::FailedStart];

    pub fn name(self) -> &'static str {
        match self {
            Self::Crash => "crash",
            Self::Stall => "stall",
            Self::Oom => "oom",
            Self::Protocol => "protocol",
            Self::Operator => "operator",
            Self::FailedStart => "failed_start",
        }
    }
}
