//! The body of `GET /status`, which `gavel status` also reads. Counters only rise, so rates are differences.

use gavel_protocol::link::Memory;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::front::Front;
use crate::{Incident, State};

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

impl Status {
    pub(crate) fn of(front: &Front) -> Self {
        let now = front.backend.snapshot();
        let ready = now.ready.as_deref();
        Self {
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            uptime_seconds: front.started.elapsed().as_secs_f64(),
            backend: Backend {
                state: now.state,
                phase: now.phase.into(),
                pid: now.pid,
                uptime_seconds: now.spawned.map(|spawned| spawned.elapsed().as_secs_f64()),
                model: ready.map(|ready| ready.model.clone()),
                device: ready.map(|ready| ready.device.to_string()),
                device_name: ready.map(|ready| ready.device_name.clone()),
                last_start_seconds: now.last_start.as_secs_f64(),
                memory: now.memory,
            },
            restarts: now.restarts,
            history: now.history.to_vec(),
            queue: Queue { waiting: now.waiting, running: now.running, limit: front.config.max_queue },
            requests: front.metrics.decisions(),
            tokens: front.metrics.tokens(),
        }
    }
}
