//! The probes: `/livez`, `/healthz` and `/health`. They are open to anyone, so none shows a path.

use std::collections::BTreeMap;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use gavel_protocol::batch::MAX_STATES;
use gavel_protocol::link::{Part, Served};
use gavel_protocol::{MAX_DECISIONS, MAX_LEVELS, MAX_OPTIONS, MAX_ORDERINGS};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::openapi::{Describe, Replies, Schemas};
use super::routes;
use crate::Config;
use crate::front::Front;
use crate::lifecycle::Snapshot;

/// A body that is sent with 200 while requests are admitted, and with 503 otherwise.
pub(super) struct Probe<Body> {
    admits: bool,
    body: Body,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Liveness {
    #[schemars(extend("enum" = ["alive"]))]
    status: &'static str,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Readiness {
    status: Availability,
    /// What an unavailable server is doing.
    #[serde(skip_serializing_if = "Option::is_none")]
    phase: Option<&'static str>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
enum Availability {
    Ready,
    Unavailable,
}

/// What only a backend knows is null until one has been ready.
#[derive(Serialize, JsonSchema)]
pub(super) struct Health {
    #[serde(flatten)]
    readiness: Readiness,
    version: &'static str,
    model: Option<String>,
    layout: Option<String>,
    device: Option<String>,
    device_name: Option<String>,
    needs_key: bool,
    routes: Vec<String>,
    limits: Limits,
    /// By question type. An ensemble's are in its `parts`.
    #[schemars(with = "Option<BTreeMap<String, Value>>")]
    temperatures: Option<Value>,
    depends_on_siblings: Option<bool>,
    parts: Vec<Part>,
    /// A hash of all that decides the answers.
    fingerprint: Option<String>,
    /// The name and hash of each fitted file.
    fitted: Vec<String>,
    /// `hosted`, or null.
    compat: Option<&'static str>,
    /// The main model, which the fields above are about, and then the named ones.
    models: Vec<ModelDetails>,
}

/// One model. Its fields mean what those of the same names do for the main one.
#[derive(Serialize, JsonSchema)]
#[non_exhaustive]
pub struct ModelDetails {
    /// What requests call it. The main model has none.
    pub name: Option<String>,
    pub model: String,
    pub layout: String,
    pub precision: &'static str,
    #[schemars(with = "Option<BTreeMap<String, Value>>")]
    pub temperatures: Option<Value>,
    pub parts: Vec<Part>,
    pub fingerprint: Option<String>,
    pub fitted: Vec<String>,
}

/// Where the parts of an ensemble differ, the least limit is shown.
#[derive(Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Limits {
    pub max_body: usize,
    pub max_input_proxy_tokens: usize,
    pub max_tokens: Option<usize>,
    pub max_rows: usize,
    pub max_queue: usize,
    pub max_questions: Option<usize>,
    pub max_options: Option<usize>,
    pub max_levels: usize,
    pub max_orderings: usize,
    pub max_decisions: usize,
    pub max_states: usize,
    pub request_timeout_seconds: f64,
}

pub(super) fn livez(_: &Front) -> Json<Liveness> {
    Json(Liveness { status: "alive" })
}

pub(super) fn healthz(front: &Front) -> Probe<Readiness> {
    let now = front.backend.snapshot();
    Probe { admits: now.state.admits(), body: Readiness::of(&now) }
}

pub(super) fn health(front: &Front) -> Probe<Health> {
    let now = front.backend.snapshot();
    let ready = now.ready.as_deref();
    let main = ready.map(|ready| ready.main());
    let parts = main.map(|main| main.parts.clone()).unwrap_or_default();
    let max_rows = ready.map_or(front.config.settings.max_rows, |ready| ready.max_rows);
    let body = Health {
        readiness: Readiness::of(&now),
        version: env!("CARGO_PKG_VERSION"),
        model: main.map(|main| main.model.clone()),
        layout: main.map(Served::layout),
        device: ready.map(|ready| ready.device.to_string()),
        device_name: ready.map(|ready| ready.device_name.clone()),
        needs_key: front.keys.are_required(),
        routes: routes::names(),
        limits: Limits::of(&front.config, max_rows, &parts),
        temperatures: temperatures_of(&parts),
        depends_on_siblings: main.map(|main| main.parts.iter().any(|part| part.depends_on_siblings)),
        parts,
        fingerprint: main.map(|main| main.fingerprint.clone()),
        fitted: main.map(|main| main.fitting.files.clone()).unwrap_or_default(),
        compat: front.config.rules.hosted.then_some("hosted"),
        models: ready.iter().flat_map(|ready| &ready.models).map(ModelDetails::of).collect(),
    };
    Probe { admits: now.state.admits(), body }
}

fn temperatures_of(parts: &[Part]) -> Option<Value> {
    if let [only] = parts { Some(only.temperatures.clone()) } else { None }
}

impl ModelDetails {
    pub(crate) fn of(served: &Served) -> Self {
        Self {
            name: served.name.clone(),
            model: served.model.clone(),
            layout: served.layout(),
            precision: served.precision.name(),
            temperatures: temperatures_of(&served.parts),
            parts: served.parts.clone(),
            fingerprint: Some(served.fingerprint.clone()),
            fitted: served.fitting.files.clone(),
        }
    }
}

impl Readiness {
    fn of(now: &Snapshot) -> Self {
        if now.state.admits() {
            Self { status: Availability::Ready, phase: None }
        } else {
            Self { status: Availability::Unavailable, phase: Some(now.phase) }
        }
    }
}

impl Limits {
    pub(crate) fn of(config: &Config, max_rows: usize, parts: &[Part]) -> Self {
        Self {
            max_body: config.max_body,
            max_input_proxy_tokens: config.rules.max_proxy_tokens,
            max_tokens: parts.iter().map(|part| part.max_tokens).min(),
            max_rows,
            max_queue: config.max_queue,
            max_questions: parts.iter().map(|part| part.max_questions).min(),
            max_options: parts.iter().map(|part| part.max_options.min(MAX_OPTIONS)).min(),
            max_levels: MAX_LEVELS,
            max_orderings: MAX_ORDERINGS,
            max_decisions: MAX_DECISIONS,
            max_states: MAX_STATES,
            request_timeout_seconds: config.request_timeout.as_secs_f64(),
        }
    }
}

impl<Body: Serialize> IntoResponse for Probe<Body> {
    fn into_response(self) -> Response {
        let status = if self.admits { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
        (status, Json(self.body)).into_response()
    }
}

impl<Body: JsonSchema> Describe for Probe<Body> {
    fn describe(schemas: &mut Schemas) -> Replies {
        let content = schemas.reply::<Body>();
        Replies { ok: content.clone(), unavailable: Some(content) }
    }
}
