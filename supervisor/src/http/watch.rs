//! The GET routes. Each reads a snapshot, so none waits on the backend.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use gavel_protocol::link::{Part, Ready};
use gavel_protocol::{Code, Error, MAX_DECISIONS, MAX_LEVELS, MAX_OPTIONS, MAX_ORDERINGS, MAX_QUESTIONS};
use serde_json::{Value, json};

use super::{Authorized, ROUTES, Refusal};
use crate::front::Front;
use crate::lifecycle::Snapshot;
use crate::status::Status;

pub(super) async fn livez() -> Json<Value> {
    Json(json!({"status": "alive"}))
}

pub(super) async fn healthz(State(front): State<Arc<Front>>) -> (StatusCode, Json<Value>) {
    readiness(&front.backend.snapshot())
}

/// Open to anyone, so it holds no path. What only a backend knows is null until one has been ready.
pub(super) async fn health(State(front): State<Arc<Front>>) -> (StatusCode, Json<Value>) {
    let (now, config) = (front.backend.snapshot(), &front.config);
    let ready = now.ready.as_deref();
    let parts = ready.map_or(&[][..], |ready| &ready.parts);
    let least = |limit: fn(&Part) -> usize, most: usize| parts.iter().map(limit).min().map(|n| n.min(most));
    let surface = [
        ("version", json!(env!("CARGO_PKG_VERSION"))),
        ("model", json!(ready.map(|ready| &ready.model))),
        ("layout", json!(ready.map(layout_of))),
        ("device", json!(ready.map(|ready| ready.device.to_string()))),
        ("device_name", json!(ready.map(|ready| &ready.device_name))),
        ("needs_key", json!(front.keys.are_required())),
        ("routes", json!(ROUTES)),
        (
            "limits",
            json!({
                "max_body": config.max_body,
                "max_input_proxy_tokens": config.max_input_proxy_tokens,
                "max_tokens": least(|part| part.max_tokens, usize::MAX),
                "max_rows": config.settings.max_rows,
                "max_queue": config.max_queue,
                "max_questions": least(|part| part.max_questions, MAX_QUESTIONS),
                "max_options": least(|part| part.max_options, MAX_OPTIONS),
                "max_levels": MAX_LEVELS,
                "max_orderings": MAX_ORDERINGS,
                "max_decisions": MAX_DECISIONS,
                "request_timeout_seconds": config.request_timeout.as_secs_f64(),
            }),
        ),
        // An ensemble has no temperatures of its own; its parts do.
        ("temperatures", json!(parts.first().filter(|_| parts.len() == 1).map(|part| &part.temperatures))),
        ("depends_on_siblings", json!(ready.map(|_| parts.iter().any(|part| part.depends_on_siblings)))),
        ("parts", json!(parts)),
    ];
    let (code, Json(mut body)) = readiness(&now);
    for (name, value) in surface {
        body[name] = value;
    }
    (code, Json(body))
}

pub(super) async fn models(_: Authorized, State(front): State<Arc<Front>>) -> Result<Json<Value>, Refusal> {
    let loading = || Error::new(Code::EngineUnavailable, "the model is still loading; retry");
    let ready = front.backend.snapshot().ready.ok_or_else(loading)?;
    let Ready { model, description, release_date, .. } = &*ready;
    Ok(Json(json!({"models": [{"name": model, "description": description, "release_date": release_date}]})))
}

pub(super) async fn status(_: Authorized, State(front): State<Arc<Front>>) -> Json<Status> {
    Json(Status::of(&front))
}

pub(super) async fn metrics(_: Authorized, State(front): State<Arc<Front>>) -> impl IntoResponse {
    let text = front.metrics.render(&front.backend.snapshot(), front.config.max_queue);
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
}

/// An ensemble's layouts are joined with `+`, as its models are.
pub(crate) fn layout_of(ready: &Ready) -> String {
    ready.parts.iter().map(|part| part.layout.as_str()).collect::<Vec<_>>().join("+")
}

fn readiness(now: &Snapshot) -> (StatusCode, Json<Value>) {
    if now.state.admits() {
        (StatusCode::OK, Json(json!({"status": "ready"})))
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, Json(json!({"status": "unavailable", "phase": now.phase})))
    }
}
