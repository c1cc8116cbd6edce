//! One request and what became of it, counted and logged when it ends.
//!
//! The log has an error's code and never its message, which may quote the body.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use axum::extract::MatchedPath;
use gavel_protocol::link::ShedReason;
use gavel_protocol::{Code, Error};

use super::envelope::name_of;
use crate::app::App;
use crate::keys::Caller;
use crate::metrics::Decision;
use crate::queue::Receipt;

/// What a request's handler shares with its record.
pub(super) struct RequestContext {
    pub id: String,
    /// The key is looked up for every route, since the log names it whatever becomes of the request.
    pub caller: Result<Caller, Error>,
    /// The label of the model that it is for, once its body has been read.
    pub model: OnceLock<String>,
    /// Set when the backend has answered.
    pub receipt: OnceLock<Receipt>,
}

/// It reports when dropped, which also covers a caller that hangs up.
pub(super) struct RequestRecord {
    pub app: Arc<App>,
    pub context: Arc<RequestContext>,
    pub route: Option<MatchedPath>,
    pub is_decision: bool,
    pub started: Instant,
    pub status: u16,
    pub error: Option<Code>,
    pub shed: Option<ShedReason>,
}

impl Drop for RequestRecord {
    fn drop(&mut self) {
        let Self { ref app, status, .. } = *self;
        let route = self.route.as_ref().map_or("other", MatchedPath::as_str);
        let id = &self.context.id;
        let error = self.error.map(name_of);
        let error = error.as_deref();
        let took = self.started.elapsed();
        let ms = milliseconds(took);
        app.metrics.count_request(route, status, error);
        if self.is_decision {
            self.report_decision(route, error, took);
        } else if error.is_some() {
            tracing::info!(id, route, status, error, ms, "request");
        } else {
            // Probes and dashboards would drown the rest.
            tracing::debug!(id, route, status, ms, "request");
        }
    }
}

impl RequestRecord {
    fn report_decision(&self, route: &str, error: Option<&str>, took: Duration) {
        let Self { ref app, ref context, status, shed, .. } = *self;
        let receipt = context.receipt.get();
        let ready = app.backend.ready();
        let answering = receipt.map(|receipt| receipt.served().label());
        let asked_for = context.model.get().map(String::as_str);
        let model = answering.or(asked_for).or_else(|| Some(&ready.as_ref()?.main().model));
        let key = context.caller.as_ref().ok().map(|caller| &*caller.name);
        app.metrics.count_decision(&Decision { route, status, took, key, model, receipt, shed });
        tracing::info!(
            id = context.id,
            route,
            status,
            error,
            shed = shed.map(ShedReason::name),
            ms = milliseconds(took),
            queue_ms = receipt.map(|receipt| milliseconds(receipt.waited)),
            plan_ms = receipt.map(|receipt| milliseconds(receipt.effort.plan)),
            compute_ms = receipt.map(|receipt| milliseconds(receipt.effort.compute)),
            tokens = receipt.map(|receipt| receipt.input_tokens),
            cached_tokens = receipt.map(|receipt| receipt.effort.cached_tokens),
            model,
            key,
            "request"
        );
    }
}

/// To the microsecond.
pub(super) fn milliseconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e3
}
