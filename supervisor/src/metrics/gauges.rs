//! The metrics that say what `/status` does.

use gavel_protocol::link::Ready;
use gavel_protocol::status::{State, Status};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use super::Labels;

pub(super) fn register(registry: &mut Registry, status: &Status, ready: Option<&Ready>) {
    let Status { backend, queue, .. } = status;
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

    if let Some(log) = status.decision_log {
        let mut counter = |name, help, count| registry.register(name, help, ConstCounter::new(count));
        counter("decision_log_lines", "Lines written to the decision log", log.written);
        counter("decision_log_dropped", "Lines dropped, as the disk was full or too slow", log.dropped);
    }

    let states = Family::<Labels<1>, Gauge>::default();
    for state in State::ALL {
        states.get_or_create(&[("state", state.name().into())]).set((state == backend.state).into());
    }
    registry.register("backend_state", "1 for the present state", states);
    register_each_model(registry, status, ready);
}

fn register_each_model(registry: &mut Registry, status: &Status, ready: Option<&Ready>) {
    let info = Family::<Labels<8>, Gauge>::default();
    let queue = Family::<Labels<2>, Gauge>::default();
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
            queue
                .get_or_create(&[("model", served.label().into()), ("place", place.into())])
                .set(count as i64);
        }
    }
    registry.register("served_info", "Each model, with a hash of all that decides its answers", info);
    registry.register("model_queue", "Each model's admitted requests", queue);
}
