//! `GET /openapi.json`: the list of routes, with schemas generated from the types that they send.

mod docs;
pub(super) mod openai;
pub(super) mod requests;

use std::sync::Arc;

use axum::Json;
use axum::response::IntoResponse;
use gavel_protocol::hosted::HostedAnswer;
use gavel_protocol::{Code, Rules};
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value, json};

use super::Shared;
use super::envelope::{ErrorResponse, name_of};
use super::page::Page;
use super::routes;
use crate::app::App;
use crate::queue::Failure;

/// What the document says about one route.
pub(super) struct Description {
    pub id: &'static str,
    pub summary: &'static str,
    /// In order of their HTTP status. The refusal of a stranger is added where it applies.
    pub errors: &'static [Code],
    request: Option<Content>,
    reply: Reply,
}

/// Gives OpenAPI's `content` for a JSON body.
type Content = fn(&mut Schemas) -> Value;

/// What a route sends when it does not fail.
#[derive(Clone, Copy)]
pub(super) enum Reply {
    Json(Content),
    /// JSON that comes with a 200 or a 503.
    Probe(Content),
    /// Text of this media type.
    Text(&'static str),
}

/// A handler's result that can say what it looks like.
pub(super) trait Describe: IntoResponse + 'static {
    const REPLY: Reply;
}

/// Collects the schemas that the routes refer to. A type may be read more loosely than it is written.
pub(super) struct Schemas {
    requests: SchemaGenerator,
    replies: SchemaGenerator,
}

/// These are written once, because that takes milliseconds of the one serving thread and anyone may ask for them.
pub(super) struct ApiDocs {
    pub document: Document,
    pub page: Page,
    /// For `/docs/`. Links are relative, for a proxy's prefix, so these must climb a level.
    pub folder_page: Page,
}

#[derive(Clone, Serialize, JsonSchema)]
#[schemars(inline)]
pub(super) struct Document(#[schemars(with = "Map<String, Value>")] Arc<RawValue>);

pub(super) fn docs(Shared { app, docs, .. }: &Shared) -> &ApiDocs {
    let has_keys = app.keys.are_required();
    docs[usize::from(has_keys)].get_or_init(|| {
        let document = describe(app, has_keys);
        ApiDocs {
            document: Document(to_raw_value(&document).expect("a value is JSON").into()),
            page: docs::render(document.clone(), "./"),
            folder_page: docs::render(document, "../"),
        }
    })
}

fn describe(app: &App, has_keys: bool) -> Value {
    let mut schemas = Schemas::new();
    let mut paths = json!({});
    for endpoint in routes::listed() {
        let refusal =
            endpoint.needs_key.then_some(if has_keys { Code::Unauthorized } else { Code::CrossOrigin });
        let method = endpoint.method.as_str().to_ascii_lowercase();
        paths[endpoint.path][method] = endpoint.description.operation(refusal, &mut schemas);
    }
    let info = json!({
        "title": "Gavel",
        "version": env!("CARGO_PKG_VERSION"),
        "description": "A server for decision models. Bodies may be compressed with gzip or zstd. In a \
                        request, fields that begin `x_` are ignored and other unknown fields are refused.",
        "license": {"name": env!("CARGO_PKG_LICENSE"), "identifier": env!("CARGO_PKG_LICENSE")},
    });
    let components = json!({
        "schemas": schemas.into_definitions(&app.config.rules),
        "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
    });
    json!({"openapi": "3.1.0", "info": info, "paths": paths, "components": components})
}

impl Description {
    pub fn of(reply: Reply) -> Self {
        Self { id: "", summary: "", errors: &[], request: None, reply }
    }

    pub fn of_post<Ask: JsonSchema, Body: JsonSchema>(errors: &'static [Code]) -> Self {
        Self {
            errors,
            request: Some(Schemas::request::<Ask>),
            ..Self::of(Reply::Json(Schemas::reply::<Body>))
        }
    }

    /// `refusal` is what a caller who may not pass is told.
    fn operation(&self, refusal: Option<Code>, schemas: &mut Schemas) -> Value {
        debug_assert!(self.errors.is_sorted_by_key(|code| code.http_status()));
        let content = match self.reply {
            Reply::Json(content) | Reply::Probe(content) => content(schemas),
            Reply::Text(media_type) => json!({media_type: {"schema": {"type": "string"}}}),
        };
        let mut operation = json!({"operationId": self.id, "summary": self.summary});
        operation["responses"]["200"] = response(200, self.summary, content.clone());
        if matches!(self.reply, Reply::Probe(_)) {
            operation["responses"]["503"] = response(503, "Loading, recovering or stopping", content);
        }
        if let Some(request) = self.request {
            operation["requestBody"] = json!({"required": true, "content": request(schemas)});
            // Only a decision has a body.
            for (name, description) in [
                ("server-timing", "The milliseconds spent in `queue`, `plan` and `compute`"),
                ("x-gavel-fingerprint", "A hash of all that decides the answers"),
            ] {
                let header = &mut operation["responses"]["200"]["headers"][name];
                *header = header_of("string", description);
                // An estimated count comes from no backend.
                header["required"] = (self.id != "count").into();
            }
        }
        if refusal == Some(Code::Unauthorized) {
            operation["security"] = json!([{"key": []}]);
        }
        let errors = [refusal.as_slice(), self.errors].concat();
        for codes in errors.chunk_by(|a, b| a.http_status() == b.http_status()) {
            let status = codes[0].http_status();
            let names: Vec<_> = codes.iter().map(|&code| format!("`{}`", name_of(code))).collect();
            let content = schemas.reply::<ErrorResponse>();
            operation["responses"][status.to_string()] = response(status, &names.join(", "), content);
        }
        operation
    }
}

impl Schemas {
    fn new() -> Self {
        let mut settings = SchemaSettings::draft2020_12();
        settings.definitions_path = "/components/schemas".into();
        Self {
            requests: settings.clone().for_deserialize().into_generator(),
            replies: settings.for_serialize().into_generator(),
        }
    }

    pub fn reply<Body: JsonSchema>(&mut self) -> Value {
        json!({"application/json": {"schema": self.replies.subschema_for::<Body>()}})
    }

    fn request<Body: JsonSchema>(&mut self) -> Value {
        json!({"application/json": {"schema": self.requests.subschema_for::<Body>()}})
    }

    /// The types describe the default rules, so what the flags change is put in afterwards.
    fn into_definitions(mut self, rules: &Rules) -> Value {
        let hosted_answer = HostedAnswer::json_schema(&mut self.replies);
        let mut definitions = self.requests.take_definitions(true);
        definitions.extend(self.replies.take_definitions(true));
        let mut definitions = Value::Object(definitions);
        if rules.hosted {
            definitions["Answer"] = hosted_answer.into();
        }
        apply_rules(&mut definitions, rules);
        definitions
    }
}

/// Puts the figure in place of each limit that is given by a rule's name.
fn apply_rules(schema: &mut Value, rules: &Rules) {
    match schema {
        Value::String(name) if name == requests::MOST_QUESTIONS => *schema = rules.max_questions.into(),
        Value::String(name) if name == requests::FEWEST_OPTIONS => *schema = rules.fewest_options().into(),
        Value::Array(items) => items.iter_mut().for_each(|item| apply_rules(item, rules)),
        Value::Object(fields) => fields.values_mut().for_each(|field| apply_rules(field, rules)),
        _ => {}
    }
}

impl<Body: JsonSchema + Serialize + 'static> Describe for Json<Body> {
    const REPLY: Reply = Reply::Json(Schemas::reply::<Body>);
}

/// The refusals are described by [`Description::errors`].
impl<Sent: Describe> Describe for Result<Sent, Failure> {
    const REPLY: Reply = Sent::REPLY;
}

fn response(status: u16, description: &str, content: Value) -> Value {
    let mut headers = json!({"x-request-id": header_of("string", "The request's id, as in the log")});
    if status == 503 {
        headers["retry-after"] = header_of("integer", "The seconds until a retry is likely to be admitted");
    }
    json!({"description": description, "headers": headers, "content": content})
}

fn header_of(kind: &str, description: &str) -> Value {
    json!({"description": description, "required": true, "schema": {"type": kind}})
}
