//! The whole body of `GET /status`.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Backend, HistoryEntry, Queue, Requests, Tokens};
use crate::front::Front;
use crate::keys::Scope;
use crate::metrics::Statement;

/// The backend, the queue and the counters.
// The defaults let `gavel status` read a server that was started before an upgrade.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Status")]
#[non_exhaustive]
pub struct Report {
    pub version: String,
    /// The front's process.
    pub pid: u32,
    pub uptime_seconds: f64,
    pub backend: Backend,
    /// How many backends have been replaced, for any cause.
    pub restarts: u64,
    /// The latest of those, newest first.
    pub history: Vec<HistoryEntry>,
    pub queue: QueueReport,
    pub requests: Requests,
    pub tokens: TokensReport,
    /// By the name of the caller's key.
    #[serde(default)]
    pub by_key: BTreeMap<String, Account>,
    /// By a named model's name, or the main one's `name@revision`.
    #[serde(default)]
    pub by_model: BTreeMap<String, Account>,
    /// The main model, and then the named ones.
    #[serde(default)]
    pub models: Vec<ModelReport>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct ModelReport {
    /// What requests call it. The main model has none.
    pub name: Option<String>,
    pub model: String,
    pub fingerprint: String,
    pub waiting: usize,
    pub running: usize,
    /// While it is busy, with the other models' turns counted in.
    pub tokens_per_second: Option<f64>,
    #[serde(flatten)]
    pub account: Account,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Queue")]
#[non_exhaustive]
pub struct QueueReport {
    #[serde(flatten)]
    pub jobs: Queue,
    /// An estimate of the tokens that admitted requests have left.
    #[serde(default)]
    pub backlog_tokens: u64,
    /// How long those will take. This and the speed are null until the backend has been busy.
    pub backlog_seconds: Option<f64>,
    pub tokens_per_second: Option<f64>,
    /// The sum of the answered requests' waits, in the front and in the backend.
    #[serde(default)]
    pub waited_seconds: f64,
    /// Requests turned away because the server was busy, by reason. They also count as failed.
    #[serde(default)]
    pub shed: BTreeMap<String, u64>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Tokens")]
#[non_exhaustive]
pub struct TokensReport {
    #[serde(flatten)]
    pub tokens: Tokens,
    /// Kept from an earlier request, and so not computed again.
    #[serde(default)]
    pub cached: u64,
}

/// The decisions of one key name, or of one model.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Account {
    pub requests: Requests,
    pub tokens: AccountTokens,
}

/// The tokens of the requests that the backend finished.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct AccountTokens {
    /// As in `usage.input_tokens`.
    pub input: u64,
    pub computed: u64,
    pub cached: u64,
}

impl Report {
    pub(crate) fn of(front: &Front, scope: Scope) -> Self {
        let now = front.backend.snapshot();
        let ready = now.ready.as_deref();
        let Statement { usage, by_key } = front.metrics.ledger().statement(scope);
        let served = ready.iter().flat_map(|ready| &ready.models);
        let models = served.zip(&*now.lanes).map(|(served, lane)| ModelReport {
            name: served.name.clone(),
            model: served.model.clone(),
            fingerprint: served.fingerprint.clone(),
            waiting: lane.waiting,
            running: lane.running,
            tokens_per_second: lane.tokens_per_second,
            account: usage.by_model.get(served.label()).copied().unwrap_or_default(),
        });
        Self {
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            uptime_seconds: front.started.elapsed().as_secs_f64(),
            backend: Backend {
                state: now.state,
                phase: now.phase.into(),
                pid: now.pid,
                uptime_seconds: now.spawned.map(|spawned| spawned.elapsed().as_secs_f64()),
                model: ready.map(|ready| ready.main().model.clone()),
                device: ready.map(|ready| ready.device.to_string()),
                device_name: ready.map(|ready| ready.device_name.clone()),
                last_start_seconds: now.last_start.as_secs_f64(),
                memory: now.memory,
            },
            restarts: now.restarts,
            history: now.history.iter().map(|entry| as_seen_in(scope, entry.clone())).collect(),
            queue: QueueReport {
                jobs: Queue { waiting: now.waiting, running: now.running, limit: front.config.max_queue },
                backlog_tokens: now.backlog_tokens,
                backlog_seconds: now.backlog.map(|backlog| backlog.as_secs_f64()),
                tokens_per_second: now.tokens_per_second,
                waited_seconds: usage.waited.as_secs_f64(),
                shed: usage.shed.iter().map(|(&reason, &count)| (reason.into(), count)).collect(),
            },
            requests: usage.total.requests,
            tokens: TokensReport {
                tokens: Tokens { computed: usage.total.tokens.computed, saved: usage.saved_tokens },
                cached: usage.total.tokens.cached,
            },
            by_key,
            by_model: usage.by_model.clone(),
            models: models.collect(),
        }
    }
}

/// What a backend printed or said as it died may quote another key's text, or the operator's paths.
fn as_seen_in(scope: Scope, mut entry: HistoryEntry) -> HistoryEntry {
    if matches!(scope, Scope::Key(_)) {
        entry.incident.last_words.clear();
        entry.incident.message = "the backend was replaced; the server's operator can see why".into();
    }
    entry
}
