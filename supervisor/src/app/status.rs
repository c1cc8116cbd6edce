//! The server's status and metrics, as much of them as one caller may see.

use gavel_protocol::status::{Backend, HistoryEntry, ModelStatus, Queue, Status, Tokens};

use super::App;
use crate::decision_log::DecisionLog;
use crate::keys::Scope;

impl App {
    pub fn status(&self, scope: Scope) -> Status {
        let now = self.backend.snapshot();
        let ready = now.ready.as_deref();
        let (usage, by_key) = self.metrics.ledger.lock().statement(scope);
        let is_operator = matches!(scope, Scope::Everything);
        let speed_of = |model: usize| now.backlog.tokens_per_second.get(model).copied().flatten();
        let served = ready.iter().flat_map(|ready| &ready.models).zip(&now.depths).enumerate();
        let models = served.map(|(index, (served, depth))| ModelStatus {
            name: served.name.clone(),
            model: served.model.clone(),
            fingerprint: served.fingerprint.clone(),
            waiting: depth.waiting,
            running: depth.running,
            tokens_per_second: speed_of(index),
            account: usage.by_model.get(served.label()).copied().unwrap_or_default(),
        });
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            uptime_seconds: self.started.elapsed().as_secs_f64(),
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
            queue: Queue {
                waiting: now.depths.iter().map(|depth| depth.waiting).sum(),
                running: now.depths.iter().map(|depth| depth.running).sum(),
                limit: self.config.max_queue,
                backlog_tokens: now.backlog.tokens,
                backlog_seconds: now.backlog.time.map(|time| time.as_secs_f64()),
                tokens_per_second: speed_of(0),
                waited_seconds: usage.waited.as_secs_f64(),
                shed: usage.shed(),
            },
            requests: usage.total.requests,
            tokens: Tokens {
                computed: usage.total.tokens.computed,
                saved: usage.saved_tokens,
                cached: usage.total.tokens.cached,
            },
            models: models.collect(),
            heads: if is_operator { self.metrics.heads.lock().status() } else { Vec::new() },
            decision_log: self.decision_log.as_ref().filter(|_| is_operator).map(DecisionLog::status),
            by_key,
            by_model: usage.by_model,
        }
    }

    pub fn scrape(&self, scope: Scope) -> String {
        self.metrics.render(&self.status(scope), self.backend.ready().as_deref(), scope)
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
