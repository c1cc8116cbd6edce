//! One request and what became of it, counted and logged when it ends.
//!
//! The log has an error's code and never its message, which may quote the body.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use gavel_protocol::Code;
use gavel_protocol::link::ShedReason;

use super::envelope::name_of;
use crate::app::App;
use crate::metrics::{Decision, Work};

/// It reports when dropped, which also covers a caller that hangs up.
pub(super) struct RequestRecord<'a> {
    pub app: &'a App,
    pub id: Arc<str>,
    pub route: &'a str,
    pub is_decision: bool,
    /// The key's name, or `None` without a valid key.
    pub key: Option<Arc<str>>,
    pub model: ModelAskedFor,
    pub started: Instant,
    pub status: u16,
    pub error: Option<Code>,
    pub shed: Option<ShedReason>,
    pub work: Option<Work>,
}

/// The label of the model that a request is for, once its body has been read.
#[derive(Clone, Default)]
pub(super) struct ModelAskedFor(pub Arc<OnceLock<String>>);

#[derive(Clone, Default)]
pub(super) struct RequestId(pub Arc<str>);

impl Drop for RequestRecord<'_> {
    fn drop(&mut self) {
        let Self { app, route, status, .. } = *self;
        let id = &*self.id;
        let error = self.error.map(name_of);
        let error = error.as_deref();
        let took = self.started.elapsed();
        let ms = milliseconds(took);
        app.metrics.count_request(route, status, error);
        if self.is_decision {
            self.report_decision(error, took);
        } else if error.is_some() {
            tracing::info!(id, route, status, error, ms, "request");
        } else {
            // Probes and dashboards would drown the rest.
            tracing::debug!(id, route, status, ms, "request");
        }
    }
}

impl RequestRecord<'_> {
    fn report_decision(&self, error: Option<&str>, took: Duration) {
        let Self { app, route, status, shed, .. } = *self;
        let work = self.work.as_ref();
        let known = work.map(|work| &work.model).or(self.model.0.get()).cloned();
        let model = known.or_else(|| Some(app.backend.ready()?.main().model.clone()));
        let model = model.as_deref();
        let key = self.key.as_deref();
        app.metrics.count_decision(&Decision { route, status, took, key, model, work, shed });
        tracing::info!(
            id = &*self.id,
            route,
            status,
            error,
            shed = shed.map(ShedReason::name),
            ms = milliseconds(took),
            queue_ms = work.map(|work| milliseconds(work.timing.queue)),
            plan_ms = work.map(|work| milliseconds(work.timing.plan)),
            compute_ms = work.map(|work| milliseconds(work.timing.compute)),
            tokens = work.map(|work| work.tokens.input),
            cached_tokens = work.map(|work| work.tokens.cached),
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
