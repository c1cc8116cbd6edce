//! The numbers behind `GET /metrics`. No label takes a client's text: a key's name is the operator's.
//!
//! Histograms and the server's own counters are kept here. The [`Ledger`] counts each key's usage and [`Heads`]
//! each head's answers, for the status. The other metrics mirror that at each scrape.

mod heads;
mod ledger;
mod mirror;

use std::sync::atomic::AtomicU64;

use gavel_protocol::link::{OpTime, PassReport, Ready};
use gavel_protocol::status::{Cause, Status};
use parking_lot::Mutex;
use prometheus_client::encoding::text::{encode_eof, encode_registry};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

use crate::keys::Scope;
use heads::Heads;
pub(crate) use ledger::Decision;
use ledger::Ledger;

/// nginx's code for a caller that hung up.
pub(crate) const HUNG_UP: u16 = 499;
const PREFIX: &str = "gavel";
/// From a cached answer on a GPU to the default timeout.
const SECONDS: [f64; 17] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0];
const CONFIDENCES: [f64; 11] = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99];

type Labels<const N: usize> = [(&'static str, String); N];

pub(crate) struct Metrics {
    registry: Registry,
    requests: Family<Labels<2>, Counter>,
    errors: Family<Labels<1>, Counter>,
    latency: Family<Labels<1>, Histogram>,
    wait: Histogram,
    planning: Histogram,
    computing: Histogram,
    pass_tokens: Histogram,
    pass_jobs: Histogram,
    op_seconds: Family<Labels<1>, Counter<f64, AtomicU64>>,
    op_calls: Family<Labels<1>, Counter>,
    restarts: Family<Labels<1>, Counter>,
    pub connections: Gauge,
    pub ledger: Mutex<Ledger>,
    pub heads: Mutex<Heads>,
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix(PREFIX);
        let r = &mut registry;
        let seconds: fn() -> Histogram = || Histogram::new(SECONDS);
        let doubling = |first, count| Histogram::new(exponential_buckets(first, 2.0, count));
        let confidence: fn() -> Histogram = || Histogram::new(CONFIDENCES);
        let confidence = Family::new_with_constructor(confidence);
        let confidence = add(r, "fitted_confidence", "The confidence of fitted heads' answers", confidence);
        let metrics = Self {
            requests: add(r, "requests", "Requests by route and HTTP status", Family::default()),
            errors: add(r, "errors", "Error responses by their code", Family::default()),
            latency: add(
                r,
                "request_duration_seconds",
                "From a request's headers to its answer, for answered decisions",
                Family::new_with_constructor(seconds),
            ),
            wait: add(r, "request_wait_seconds", "All waiting of an answered decision", seconds()),
            planning: add(r, "request_plan_seconds", "Planning an answered decision", seconds()),
            computing: add(r, "request_compute_seconds", "The passes of an answered decision", seconds()),
            pass_tokens: add(r, "pass_tokens", "Tokens in one forward pass", doubling(16.0, 12)),
            pass_jobs: add(r, "pass_jobs", "Requests in one forward pass", doubling(1.0, 8)),
            op_seconds: add(r, "op_seconds", "The device's time by op, with --profile", Family::default()),
            op_calls: add(r, "op_calls", "Calls of each op, with --profile", Family::default()),
            restarts: add(r, "restarts", "Backends replaced, by cause", Family::default()),
            connections: add(r, "connections", "Open client connections", Gauge::default()),
            ledger: Mutex::default(),
            heads: Mutex::new(Heads::new(confidence)),
            registry,
        };
        // A series that first appears at 1 hides that first restart from `increase()`.
        for cause in Cause::ALL {
            drop(metrics.restarts.get_or_create(&[("cause", cause.name().into())]));
        }
        metrics
    }

    pub fn count_request(&self, route: &str, status: u16, error: Option<&str>) {
        self.requests.get_or_create(&[("route", route.into()), ("code", status.to_string())]).inc();
        if let Some(code) = error {
            self.errors.get_or_create(&[("code", code.into())]).inc();
        }
    }

    pub fn count_decision(&self, decision: &Decision) {
        self.ledger.lock().enter(decision);
        if let Some(receipt) = decision.answered() {
            let route = [("route", decision.route.into())];
            self.latency.get_or_create(&route).observe(decision.took.as_secs_f64());
            self.wait.observe(receipt.waited.as_secs_f64());
            self.planning.observe(receipt.effort.plan.as_secs_f64());
            self.computing.observe(receipt.effort.compute.as_secs_f64());
        }
    }

    pub fn count_pass(&self, pass: &PassReport) {
        self.pass_tokens.observe(pass.tokens as f64);
        self.pass_jobs.observe(pass.jobs as f64);
    }

    pub fn count_ops(&self, ops: &[OpTime]) {
        for OpTime { op, calls, took } in ops {
            let labels = [("op", op.clone())];
            self.op_seconds.get_or_create(&labels).inc_by(took.as_secs_f64());
            self.op_calls.get_or_create(&labels).inc_by(*calls);
        }
    }

    pub fn count_restart(&self, cause: Cause) {
        self.restarts.get_or_create(&[("cause", cause.name().into())]).inc();
    }

    /// Writes the metrics that `scope` may see, in the OpenMetrics text format.
    pub fn render(&self, status: &Status, ready: Option<&Ready>, scope: Scope) -> String {
        let mut present = Registry::with_prefix(PREFIX);
        mirror::register(&mut present, status, ready);
        let mut text = String::new();
        // These counters and histograms sum every key's usage.
        if matches!(scope, Scope::Everything) {
            mirror::register_heads(&mut present, &status.heads);
            encode_registry(&mut text, &self.registry).expect("a string takes any text");
        }
        encode_registry(&mut text, &present)
            .and_then(|()| encode_eof(&mut text))
            .expect("a string takes any text");
        text
    }
}

/// Registers a metric, and gives a handle to it.
fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}
