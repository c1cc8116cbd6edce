//! The metrics that say what `/status` does.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;

use gavel_protocol::link::Ready;
use gavel_protocol::status::{Account, AccountTokens, HeadStatus, Requests, State, Status};
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::{Metric, Registry};

use super::Labels;
use super::heads::labels_of;

pub(super) fn register(registry: &mut Registry, status: &Status, ready: Option<&Ready>) {
    let Status { backend, queue, tokens, .. } = status;
    let mut gauge = |name, help, value: f64| registry.register(name, help, ConstGauge::new(value));
    gauge("ready", "1 while requests are admitted", u8::from(backend.state.admits()).into());
    gauge("queue_waiting", "Admitted requests that wait in the front", queue.waiting as f64);
    gauge("queue_running", "Requests in the backend", queue.running as f64);
    gauge("queue_limit", "The most requests admitted at once", queue.limit as f64);
    gauge("backlog_tokens", "Tokens that admitted requests have left", queue.backlog_tokens as f64);
    let seconds = queue.backlog_seconds.unwrap_or_default();
    gauge("backlog_seconds", "How long they will take, or 0 before a speed is known", seconds);
    let speed = queue.tokens_per_second.unwrap_or_default();
    gauge("backend_tokens_per_second", "The speed while busy, or 0 before it is known", speed);
    gauge("backend_start_seconds", "How long the last successful start took", backend.last_start_seconds);
    let memory = backend.memory;
    gauge("backend_memory_bytes", "The backend's memory, on the device if CUDA", memory.used as f64);
    gauge("backend_memory_peak_bytes", "The most that this backend has used", memory.peak as f64);
    gauge("backend_memory_cap_bytes", "The cap on it, or 0 for none", memory.cap.unwrap_or(0) as f64);

    let mut counter = |name, help, count| registry.register(name, help, ConstCounter::new(count));
    counter("tokens_computed", "Tokens that went through the model", tokens.computed);
    counter("tokens_saved", "Tokens that the prefix tree shared", tokens.saved);
    counter("tokens_cached", "Tokens that came from the prefix cache", tokens.cached);
    if let Some(log) = status.decision_log {
        counter("decision_log_lines", "Lines written to the decision log", log.written);
        counter("decision_log_dropped", "Lines dropped, as the disk was full or too slow", log.dropped);
    }

    let states = family::<1, Gauge>(registry, "backend_state", "1 for the present state");
    for state in State::ALL {
        states.get_or_create(&[("state", state.name().into())]).set((state == backend.state).into());
    }
    let shed = family::<1, Counter>(registry, "shed", "Requests turned away because the server was busy");
    for (reason, &count) in &queue.shed {
        shed.get_or_create(&[("reason", reason.clone())]).inc_by(count);
    }
    register_each_model(registry, status, ready);
    register_accounts(registry, "key", &status.by_key);
    register_accounts(registry, "model", &status.by_model);
}

fn register_each_model(registry: &mut Registry, status: &Status, ready: Option<&Ready>) {
    let info = family::<8, Gauge>(
        registry,
        "served_info",
        "Each model, with a hash of all that decides its answers",
    );
    let queue = family::<2, Gauge>(registry, "model_queue", "Each model's admitted requests");
    for (served, model) in ready.iter().flat_map(|ready| &ready.models).zip(&status.models) {
        let labels = [
            ("name", served.name.clone().unwrap_or_default()),
            ("model", served.model.clone()),
            ("layout", served.layout()),
            ("precision", served.precision.name().into()),
            ("fingerprint", served.fingerprint.clone()),
            ("device", status.backend.device.clone().unwrap_or_default()),
            ("device_name", status.backend.device_name.clone().unwrap_or_default()),
            ("version", status.version.clone()),
        ];
        info.get_or_create(&labels).set(1);
        for (place, count) in [("waiting", model.waiting), ("running", model.running)] {
            let labels = [("model", served.label().into()), ("place", place.into())];
            queue.get_or_create(&labels).set(count as i64);
        }
    }
}

fn register_accounts(registry: &mut Registry, label: &'static str, accounts: &BTreeMap<String, Account>) {
    let mut add = |kind, help: String| family::<2, Counter>(registry, &format!("{label}_{kind}"), &help);
    let requests = add("requests", format!("Decisions by {label} and outcome"));
    let tokens = add("tokens", format!("Tokens of finished decisions by {label}"));
    for (name, account) in accounts {
        let Requests { answered, refused, failed, abandoned, .. } = account.requests;
        let outcomes =
            [("answered", answered), ("refused", refused), ("failed", failed), ("abandoned", abandoned)];
        for (outcome, count) in outcomes {
            requests.get_or_create(&[(label, name.clone()), ("outcome", outcome.into())]).inc_by(count);
        }
        let AccountTokens { input, computed, cached } = account.tokens;
        for (kind, count) in [("input", input), ("computed", computed), ("cached", cached)] {
            tokens.get_or_create(&[(label, name.clone()), ("kind", kind.into())]).inc_by(count);
        }
    }
}

/// Every series of a served head is there from the start, so that `increase()` sees its first answer.
pub(super) fn register_heads(registry: &mut Registry, heads: &[HeadStatus]) {
    let answers = family::<3, Counter>(registry, "fitted_answers", "Each fitted head's answers, by option");
    let unfamiliar =
        family::<2, Counter>(registry, "fitted_unfamiliar", "Those with an x_familiarity under 0.05");
    let help = "Their share on texts like the labels";
    let expected = family::<2, Gauge<f64, AtomicU64>>(registry, "fitted_expected_unfamiliar_share", help);
    for status in heads {
        let labels = labels_of(status);
        for option in &status.options {
            let [head, question] = labels.clone();
            let labels = [head, question, ("answer", option.option.clone())];
            answers.get_or_create(&labels).inc_by(option.answers);
        }
        unfamiliar.get_or_create(&labels).inc_by(status.unfamiliar);
        if let Some(share) = status.expected_unfamiliar_share {
            expected.get_or_create(&labels).set(share);
        }
    }
}

fn family<const N: usize, M: Default>(registry: &mut Registry, name: &str, help: &str) -> Family<Labels<N>, M>
where
    Family<Labels<N>, M>: Metric,
{
    super::add(registry, name, help, Family::default())
}
