//! The body of `GET /status`, which `gavel status` also reads. Counters only rise, so rates are differences.

mod report;

use gavel_protocol::link::Memory;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Incident, State};
pub use report::{Account, AccountTokens, ModelReport, QueueReport, Report, TokensReport};

/// The part of a [`Report`] that every version of the server gives.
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

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Queue {
    pub waiting: usize,
    pub running: usize,
    pub limit: usize,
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
}
