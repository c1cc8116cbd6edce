//! The numbers behind `GET /metrics`. No label takes a client's text: a key's name is the operator's.
//!
//! Most counters and the histograms are kept here. The [`Ledger`]'s counters, and the gauges from the
//! lifecycle's snapshot, are read at each scrape.

mod ledger;

use std::sync::atomic::AtomicU64;
use std::sync::{Mutex, MutexGuard, PoisonError};

use gavel_protocol::link::{OpTime, PassReport};
use prometheus_client::encoding::text::encode_registry;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

use crate::keys::Scope;
use crate::lifecycle::Snapshot;
use crate::{Cause, State};
pub(crate) use ledger::{Decision, Ledger, Statement, Work};

/// nginx's code for a caller that hung up.
pub(crate) const HUNG_UP: u16 = 499;
const PREFIX: &str = "gavel";
const SECONDS: [f64; 17] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0];

type Labels<const N: usize> = [(&'static str, String); N];

pub(crate) struct Metrics {
    registry: Registry,
    requests: Family<Labels<2>, Counter>,
    errors: Family<Labels<1>, Counter>,
    latency: Family<Labels<1>, Histogram>,
    pub queue_wait: Histogram,
    wait: Histogram,
    planning: Histogram,
    computing: Histogram,
    pass_tokens: Histogram,
    pass_jobs: Histogram,
    op_seconds: Family<Labels<1>, Counter<f64, AtomicU64>>,
    op_calls: Family<Labels<1>, Counter>,
    restarts: Family<Labels<1>, Counter>,
    pub connections: Gauge,
    ledger: Mutex<Ledger>,
}

impl Metrics {
    pub fn new() -> Self {
        fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
            registry.register(name, help, metric.clone());
            metric
        }
        let mut registry = Registry::with_prefix(PREFIX);
        let r = &mut registry;
        let seconds: fn() -> Histogram = || Histogram::new(SECONDS);
        let doubling = |first, count| Histogram::new(exponential_buckets(first, 2.0, count));
        let metrics = Self {
            requests: add(r, "requests", "Requests by route and HTTP status", Family::default()),
            errors: add(r, "errors", "Error responses by their code", Family::default()),
            latency: add(
                r,
                "request_duration_seconds",
                "From a request's headers to its answer, for answered decisions",
                Family::new_with_constructor(seconds),
            ),
            queue_wait: add(r, "queue_wait_seconds", "From admission to the backend", seconds()),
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
        self.ledger().enter(decision);
        if let Some(timing) = decision.timing() {
            self.latency
                .get_or_create(&[("route", decision.route.into())])
                .observe(decision.took.as_secs_f64());
            self.wait.observe(timing.queue.as_secs_f64());
            self.planning.observe(timing.plan.as_secs_f64());
            self.computing.observe(timing.compute.as_secs_f64());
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

    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Prometheus's text format, version 0.0.4.
    pub fn render(&self, now: &Snapshot, max_queue: usize, scope: Scope) -> String {
        let mut present = gauges(now, max_queue);
        self.ledger().statement(scope).register(&mut present);
        let mut text = String::new();
        // These counters and histograms sum every key's usage.
        if matches!(scope, Scope::Everything) {
            encode_registry(&mut text, &self.registry).expect("a string takes any text");
        }
        encode_registry(&mut text, &present).expect("a string takes any text");
        as_prometheus(&text)
    }
}

/// The crate writes OpenMetrics, which differs here only in describing a counter without its `_total`.
fn as_prometheus(open_metrics: &str) -> String {
    let counters: Vec<_> = open_metrics
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE ")?.strip_suffix(" counter"))
        .collect();
    let mut text = String::with_capacity(open_metrics.len());
    for line in open_metrics.lines() {
        let described = line.strip_prefix("# ").and_then(|comment| comment.split(' ').nth(1));
        match described.filter(|name| counters.contains(name)) {
            Some(name) => text += &line.replacen(name, &format!("{name}_total"), 1),
            None => text += line,
        }
        text.push('\n');
    }
    text
}

fn gauges(now: &Snapshot, max_queue: usize) -> Registry {
    let mut registry = Registry::with_prefix(PREFIX);
    let mut gauge = |name, help, value: f64| registry.register(name, help, ConstGauge::new(value));
    gauge("ready", "1 while requests are admitted", u8::from(now.state.admits()).into());
    gauge("queue_waiting", "Requests waiting in the front", now.waiting as f64);
    gauge("queue_running", "Requests in the backend", now.running as f64);
    gauge("queue_limit", "The most requests admitted at once", max_queue as f64);
    gauge("backlog_tokens", "Tokens that admitted requests have left", now.backlog_tokens as f64);
    let backlog = now.backlog.unwrap_or_default();
    gauge("backlog_seconds", "How long they will take, or 0 before a speed is known", backlog.as_secs_f64());
    let speed = now.tokens_per_second.unwrap_or_default();
    gauge("backend_tokens_per_second", "The speed while busy, or 0 before it is known", speed);
    gauge("backend_start_seconds", "How long the last successful start took", now.last_start.as_secs_f64());
    gauge("backend_memory_bytes", "The backend's memory, on the device if CUDA", now.memory.used as f64);
    gauge("backend_memory_peak_bytes", "The most that this backend has used", now.memory.peak as f64);
    gauge("backend_memory_cap_bytes", "The cap on it, or 0 for none", now.memory.cap.unwrap_or(0) as f64);

    let states = Family::<Labels<1>, Gauge>::default();
    for state in State::ALL {
        states.get_or_create(&[("state", state.name().into())]).set((state == now.state).into());
    }
    registry.register("backend_state", "1 for the present state", states);

    let model = Family::<Labels<5>, Gauge>::default();
    if let Some(ready) = &now.ready {
        let labels = [
            ("model", ready.main().model.clone()),
            ("layout", ready.main().layout()),
            ("device", ready.device.to_string()),
            ("device_name", ready.device_name.clone()),
            ("version", env!("CARGO_PKG_VERSION").into()),
        ];
        model.get_or_create(&labels).set(1);
    }
    registry.register("model_info", "What is served, and on what", model);
    register_each_model(&mut registry, now);
    registry
}

fn register_each_model(registry: &mut Registry, now: &Snapshot) {
    let info = Family::<Labels<5>, Gauge>::default();
    let queue = Family::<Labels<2>, Gauge>::default();
    for (served, lane) in now.ready.iter().flat_map(|ready| &ready.models).zip(&*now.lanes) {
        let labels = [
            ("name", served.name.clone().unwrap_or_default()),
            ("model", served.model.clone()),
            ("layout", served.layout()),
            ("precision", served.precision.name().into()),
            ("fingerprint", served.fingerprint.clone()),
        ];
        info.get_or_create(&labels).set(1);
        for (place, count) in [("waiting", lane.waiting), ("running", lane.running)] {
            queue
                .get_or_create(&[("model", served.label().into()), ("place", place.into())])
                .set(count as i64);
        }
    }
    registry.register("served_info", "Each model, with a hash of all that decides its answers", info);
    registry.register("model_queue", "Each model's admitted requests", queue);
}
