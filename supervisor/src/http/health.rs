//! The probes: `/livez`, `/healthz` and `/health`. They are open to anyone, so none shows a path.

use std::collections::BTreeMap;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use gavel_protocol::link::{Part, Served};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::openapi::{Describe, Reply, Schemas};
use super::routes;
use crate::app::{App, Limits, ModelDetails};
use crate::runtime::Snapshot;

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
    #[schemars(extend("enum" = ["ready", "unavailable"]))]
    status: &'static str,
    /// What an unavailable server is doing.
    #[serde(skip_serializing_if = "Option::is_none")]
    phase: Option<&'static str>,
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
    /// False for an embedding model, which compares the state with the options alone.
    reads_instructions: Option<bool>,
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

pub(super) fn livez() -> Json<Liveness> {
    Json(Liveness { status: "alive" })
}

pub(super) fn healthz(app: &App) -> Probe<Readiness> {
    let now = app.backend.snapshot();
    Probe { admits: now.state.admits(), body: Readiness::of(&now) }
}

pub(super) fn health(app: &App) -> Probe<Health> {
    let now = app.backend.snapshot();
    let ready = now.ready.as_deref();
    let main = ready.map(|ready| ready.main());
    let parts = main.map(|main| main.parts.clone()).unwrap_or_default();
    let max_rows = ready.map_or(app.config.settings.max_rows, |ready| ready.max_rows);
    let body = Health {
        readiness: Readiness::of(&now),
        version: env!("CARGO_PKG_VERSION"),
        model: main.map(|main| main.model.clone()),
        layout: main.map(Served::layout),
        device: ready.map(|ready| ready.device.to_string()),
        device_name: ready.map(|ready| ready.device_name.clone()),
        needs_key: app.keys.are_required(),
        routes: routes::names(),
        limits: Limits::of(&app.config, max_rows, &parts),
        temperatures: main.and_then(|main| ModelDetails::of(main).temperatures),
        depends_on_siblings: main.map(|main| main.parts.iter().any(|part| part.depends_on_siblings)),
        reads_instructions: main.map(|main| ModelDetails::of(main).reads_instructions),
        parts,
        fingerprint: main.map(|main| main.fingerprint.clone()),
        fitted: main.map(|main| main.fitting.files.clone()).unwrap_or_default(),
        compat: app.config.rules.hosted.then_some("hosted"),
        models: ready.iter().flat_map(|ready| &ready.models).map(ModelDetails::of).collect(),
    };
    Probe { admits: now.state.admits(), body }
}

impl Readiness {
    fn of(now: &Snapshot) -> Self {
        if now.state.admits() {
            Self { status: "ready", phase: None }
        } else {
            Self { status: "unavailable", phase: Some(now.phase) }
        }
    }
}

impl<Body: Serialize> IntoResponse for Probe<Body> {
    fn into_response(self) -> Response {
        let status = if self.admits { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
        (status, Json(self.body)).into_response()
    }
}

impl<Body: JsonSchema + Serialize + 'static> Describe for Probe<Body> {
    const REPLY: Reply = Reply::Probe(Schemas::reply::<Body>);
}
