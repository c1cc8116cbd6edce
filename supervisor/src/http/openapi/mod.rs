//! `GET /openapi.json`: the list of routes, with schemas generated from the types that they send.

mod docs;
pub(super) mod openai;
pub(super) mod requests;

use std::sync::OnceLock;

use axum::Json;
use axum::body::Bytes;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use gavel_protocol::hosted::HostedAnswer;
use gavel_protocol::{Code, Rules};
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Map, Value, json};

use super::Shared;
use super::envelope::{ErrorReply, ErrorResponse, JSON, name_of};
use super::page::Page;
use super::routes;
use crate::app::App;

/// What the document says about one route.
pub(super) struct Description {
    pub id: &'static str,
    pub summary: &'static str,
    /// In order of their HTTP status. The error for a missing key is added where it applies.
    pub errors: &'static [Code],
    request: Option<fn(&mut Schemas) -> Value>,
    replies: fn(&mut Schemas) -> Replies,
}

/// A handler's reply that can say what it looks like.
pub(super) trait Describe {
    fn describe(schemas: &mut Schemas) -> Replies;
}

/// OpenAPI's `content` for a 200 and, for a probe, also for a 503.
pub(super) struct Replies {
    pub ok: Value,
    pub unavailable: Option<Value>,
}

/// Collects the schemas that the routes refer to. A type may be read more loosely than it is written.
pub(super) struct Schemas {
    requests: SchemaGenerator,
    replies: SchemaGenerator,
}

#[derive(Clone)]
pub(super) struct Document(Bytes);

/// Each is written once, because that takes milliseconds of the one serving thread and anyone may ask for it.
/// A reload can give a server keys, so there is one without keys and one with.
#[derive(Default)]
pub(super) struct ApiDocs {
    documents: [OnceLock<Document>; 2],
    pages: [OnceLock<Page>; 2],
    folder_pages: [OnceLock<Page>; 2],
}

pub(super) fn document(Shared { app, docs, .. }: &Shared) -> Document {
    let has_keys = app.keys.are_required();
    docs.documents[usize::from(has_keys)]
        .get_or_init(|| Document(describe(app, has_keys).to_string().into()))
        .clone()
}

pub(super) fn page(Shared { app, docs, .. }: &Shared) -> Page {
    cached_page(app, &docs.pages, "./")
}

/// Gives the page for `/docs/`. Its links are relative, for a proxy's prefix, so they must climb a level.
pub(super) fn page_as_folder(Shared { app, docs, .. }: &Shared) -> Page {
    cached_page(app, &docs.folder_pages, "../")
}

fn cached_page(app: &App, pages: &[OnceLock<Page>; 2], root: &str) -> Page {
    let has_keys = app.keys.are_required();
    pages[usize::from(has_keys)].get_or_init(|| docs::render(describe(app, has_keys), root)).clone()
}

fn describe(app: &App, has_keys: bool) -> Value {
    let mut schemas = Schemas::new();
    let mut paths = json!({});
    for endpoint in routes::listed() {
        let needs_key = endpoint.needs_key && has_keys;
        let method = endpoint.method.as_str().to_ascii_lowercase();
        paths[endpoint.path][method] = endpoint.description.operation(needs_key, &mut schemas);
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

impl IntoResponse for Document {
    fn into_response(self) -> Response {
        ([(header::CONTENT_TYPE, JSON)], self.0).into_response()
    }
}

impl Describe for Document {
    fn describe(schemas: &mut Schemas) -> Replies {
        Json::<Map<String, Value>>::describe(schemas)
    }
}

impl Description {
    pub fn of<Reply: Describe>() -> Self {
        Self { id: "", summary: "", errors: &[], request: None, replies: Reply::describe }
    }

    pub fn taking<Ask: JsonSchema>(self) -> Self {
        Self { request: Some(Schemas::request::<Ask>), ..self }
    }

    fn operation(&self, needs_key: bool, schemas: &mut Schemas) -> Value {
        debug_assert!(!self.id.is_empty(), "every route is named");
        debug_assert!(self.errors.is_sorted_by_key(|code| code.http_status()));
        let replies = (self.replies)(schemas);
        let mut operation = json!({"operationId": self.id, "summary": self.summary});
        operation["responses"]["200"] = response(200, self.summary, replies.ok);
        if let Some(content) = replies.unavailable {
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
        let mut errors = self.errors.to_vec();
        if needs_key {
            operation["security"] = json!([{"key": []}]);
            errors.insert(0, Code::Unauthorized);
        }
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

impl Replies {
    pub fn text(media_type: &str) -> Self {
        Self { ok: json!({media_type: {"schema": {"type": "string"}}}), unavailable: None }
    }
}

impl<Body: JsonSchema> Describe for Json<Body> {
    fn describe(schemas: &mut Schemas) -> Replies {
        Replies { ok: schemas.reply::<Body>(), unavailable: None }
    }
}

/// The refusals are described by [`Description::errors`].
impl<Reply: Describe> Describe for Result<Reply, ErrorReply> {
    fn describe(schemas: &mut Schemas) -> Replies {
        Reply::describe(schemas)
    }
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
