//! `GET /openapi.json`: the routes, with schemas generated from the types.

mod shapes;

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use gavel_protocol::{Code, DecideResponse, Response, SharedResponse};
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Value, json};

use crate::front::Front;
use crate::status::Status;

const DECISION_ERRORS: &[Code] = &[
    Code::ModelNotFound,
    Code::BodyTimeout,
    Code::BodyTooLarge,
    Code::UnsupportedMediaType,
    Code::InvalidRequest,
    Code::TooLong,
    Code::Quarantined,
    Code::Internal,
    Code::EngineUnavailable,
    Code::Overloaded,
    Code::DeadlineExceeded,
];

pub(super) async fn document(State(front): State<Arc<Front>>) -> Json<Value> {
    let settings =
        SchemaSettings::draft2020_12().with(|it| it.definitions_path = "/components/schemas".into());
    let mut api = Api {
        requests: settings.clone().for_deserialize().into_generator(),
        responses: settings.for_serialize().into_generator(),
        needs_key: front.keys.are_required(),
    };
    let text = |media_type: &str| json!({media_type: {"schema": {"type": "string"}}});
    let object = json!({"application/json": {"schema": {"type": "object"}}});
    let (models, status) = (api.json::<shapes::Models>(), api.json::<Status>());
    let paths = json!({
        "/v1/systemone": api.decision::<shapes::SystemOneRequest, Response>("ask", "Answer questions about a state"),
        "/decide": api.decision::<shapes::DecideRequest, DecideResponse>("decide", "Make one decision"),
        "/decide/shared":
            api.decision::<shapes::SharedRequest, SharedResponse>("decideShared", "Make several decisions about one state"),
        "/v1/models": {"get": api.guarded(operation("models", "The model that is served", models), &[Code::EngineUnavailable])},
        "/livez": {"get": operation("livez", "Whether the front runs", object.clone())},
        "/healthz": api.probe::<shapes::Readiness>("healthz", "Whether requests are admitted"),
        "/health": api.probe::<shapes::Health>("health", "Readiness, with the model and the limits"),
        "/status": {"get": api.guarded(operation("status", "The backend, the queue and the restarts", status), &[])},
        "/metrics": {"get": api.guarded(operation("metrics", "Metrics for Prometheus", text("text/plain")), &[])},
        "/": {"get": operation("dashboard", "The dashboard", text("text/html"))},
        "/openapi.json": {"get": operation("openapi", "This document", object)},
    });
    let mut schemas = api.requests.take_definitions(true);
    schemas.extend(api.responses.take_definitions(true));
    Json(json!({
        "openapi": "3.1.0",
        "info": {
            "title": "Gavel",
            "version": env!("CARGO_PKG_VERSION"),
            "description": "A server for decision models. Bodies may be compressed with gzip or zstd. In a \
                            request, fields that begin `x_` are ignored and other unknown fields are refused.",
            "license": {"name": env!("CARGO_PKG_LICENSE"), "identifier": env!("CARGO_PKG_LICENSE")},
        },
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }))
}

struct Api {
    requests: SchemaGenerator,
    responses: SchemaGenerator,
    needs_key: bool,
}

impl Api {
    fn decision<Ask: JsonSchema, Reply: JsonSchema>(&mut self, id: &str, summary: &str) -> Value {
        let mut post = operation(id, summary, self.json::<Reply>());
        let schema = self.requests.subschema_for::<Ask>();
        post["requestBody"] = json!({"required": true, "content": {"application/json": {"schema": schema}}});
        json!({"post": self.guarded(post, DECISION_ERRORS)})
    }

    fn probe<Reply: JsonSchema>(&mut self, id: &str, summary: &str) -> Value {
        let mut get = operation(id, summary, self.json::<Reply>());
        get["responses"]["503"] = response(503, "Loading, recovering or stopping", self.json::<Reply>());
        json!({"get": get})
    }

    /// Adds these errors, and the key if this server has one.
    fn guarded(&mut self, mut operation: Value, errors: &[Code]) -> Value {
        if self.needs_key {
            operation["security"] = json!([{"key": []}]);
        }
        let errors = Vec::from_iter(self.needs_key.then_some(&Code::Unauthorized).into_iter().chain(errors));
        for codes in errors.chunk_by(|a, b| a.http_status() == b.http_status()) {
            let status = codes[0].http_status();
            let names = Vec::from_iter(codes.iter().map(|code| json!(code).to_string().replace('"', "`")));
            operation["responses"][status.to_string()] =
                response(status, &names.join(", "), self.json::<shapes::Envelope>());
        }
        operation
    }

    fn json<Reply: JsonSchema>(&mut self) -> Value {
        json!({"application/json": {"schema": self.responses.subschema_for::<Reply>()}})
    }
}

fn operation(id: &str, summary: &str, content: Value) -> Value {
    json!({"operationId": id, "summary": summary, "responses": {"200": response(200, summary, content)}})
}

fn response(status: u16, description: &str, content: Value) -> Value {
    let header =
        |kind, description| json!({"description": description, "required": true, "schema": {"type": kind}});
    let mut headers = json!({"x-request-id": header("string", "The request's id, as in the log")});
    if status == 503 {
        headers["retry-after"] = header("integer", "Seconds to wait before trying again");
    }
    json!({"description": description, "headers": headers, "content": content})
}
