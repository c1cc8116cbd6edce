//! The one list of routes. The router, `/health`, the 404 and 405 messages and `/openapi.json` all read it.

use std::sync::{Arc, LazyLock};

use axum::extract::{Request, State};
use axum::http::Method;
use axum::routing::{self, MethodRouter};
use axum::{Extension, Json};
use gavel_protocol::batch::BatchBody;
use gavel_protocol::body::{DecideBody, SharedBody, SystemOneBody};
use gavel_protocol::count::CountBody;
use gavel_protocol::fitted::FeaturesResponse;
use gavel_protocol::openai::DecisionBody;
use gavel_protocol::{Api, Code};
use schemars::JsonSchema;

use super::openapi::openai::OpenAiRequest;
use super::openapi::requests::{
    BatchRequest, DecideRequest, FeaturesRequest, SharedRequest, SystemOneRequest,
};
use super::openapi::{self, Describe, Description};
use super::record::RequestContext;
use super::scrape::Scrape;
use super::{Shared, dashboard, decide, health, models};
use crate::app::App;
use crate::keys::Scope;
use crate::queue::Failure;

type Context = Extension<Arc<RequestContext>>;

pub(super) static ENDPOINTS: LazyLock<Vec<Endpoint>> = LazyLock::new(|| {
    vec![
        Endpoint::decision::<SystemOneRequest, SystemOneBody>("/v1/systemone", Api::SystemOne)
            .named("ask", "Answer questions about a state"),
        Endpoint::decision::<BatchRequest, BatchBody>("/v1/systemone/batch", Api::Batch)
            .named("batch", "Answer the same questions about several states"),
        Endpoint::decision::<SystemOneRequest, CountBody>("/v1/systemone/count", Api::Count)
            .named("count", "Count a request's tokens, and say whether it fits"),
        Endpoint::decision::<OpenAiRequest, DecisionBody>("/v1/decisions", Api::OpenAi)
            .named("decisions", "Answer questions in OpenAI's format"),
        Endpoint::decision::<DecideRequest, DecideBody>("/decide", Api::Decide)
            .named("decide", "Make one decision"),
        Endpoint::decision::<SharedRequest, SharedBody>("/decide/shared", Api::DecideShared)
            .named("decideShared", "Make several decisions about one state"),
        Endpoint::decision::<FeaturesRequest, FeaturesResponse>("/v1/features", Api::Features)
            .named("features", "The vectors that `gavel fit` trains on"),
        Endpoint::keyed("/v1/models", |app, _| models::list(app))
            .named("models", "The models that are served")
            .failing_with(&[Code::EngineUnavailable]),
        Endpoint::open("/livez", |_| health::livez()).named("livez", "Whether the front runs"),
        Endpoint::open("/healthz", |shared| health::healthz(&shared.app))
            .named("healthz", "Whether requests are admitted"),
        Endpoint::open("/health", |shared| health::health(&shared.app))
            .named("health", "Readiness, with the model and the limits"),
        Endpoint::keyed("/status", |app, scope| Json(app.status(scope)))
            .named("status", "The backend, the queue and the restarts"),
        Endpoint::keyed("/metrics", |app, scope| Scrape(app.scrape(scope)))
            .named("metrics", "Metrics for Prometheus"),
        Endpoint::open("/", |_| dashboard::page()).named("dashboard", "The dashboard"),
        Endpoint::open("/openapi.json", |shared| Json(openapi::docs(shared).document.clone()))
            .named("openapi", "This API as an OpenAPI document"),
        Endpoint::open("/docs", |shared| openapi::docs(shared).page.clone())
            .named("docs", "The same as a page for people"),
        Endpoint::open("/docs/", |shared| openapi::docs(shared).folder_page.clone()),
    ]
});

/// One route: how it is served, and how it is described.
pub(super) struct Endpoint {
    pub method: Method,
    pub path: &'static str,
    pub needs_key: bool,
    pub handler: MethodRouter<Arc<Shared>>,
    pub description: Description,
}

/// Leaves out a route without a name, which is only a second spelling of another.
pub(super) fn listed() -> impl Iterator<Item = &'static Endpoint> {
    ENDPOINTS.iter().filter(|endpoint| !endpoint.description.id.is_empty())
}

/// Every listed route as `METHOD PATH`.
pub(super) fn names() -> Vec<String> {
    listed().map(|endpoint| format!("{} {}", endpoint.method, endpoint.path)).collect()
}

impl Endpoint {
    /// Makes a route that needs no key. The type that it sends is what describes it.
    ///
    /// `reply` is not async, so it cannot wait on the backend.
    fn open<Sent: Describe>(path: &'static str, reply: fn(&Shared) -> Sent) -> Self {
        let handler = routing::get(async move |shared: State<Arc<Shared>>| reply(&shared).into_response());
        Self {
            method: Method::GET,
            path,
            needs_key: false,
            handler,
            description: Description::of(Sent::REPLY),
        }
    }

    /// Makes a route that needs a key, if the server has any.
    fn keyed<Sent: Describe>(path: &'static str, reply: fn(&App, Scope) -> Sent) -> Self {
        let handler = routing::get(async move |shared: State<Arc<Shared>>, context: Context| {
            Ok::<_, Failure>(reply(&shared.app, context.caller.clone()?.scope()).into_response())
        });
        Self {
            method: Method::GET,
            path,
            needs_key: true,
            handler,
            description: Description::of(Sent::REPLY),
        }
    }

    fn decision<Ask: JsonSchema, Reply: JsonSchema>(path: &'static str, api: Api) -> Self {
        let handler =
            routing::post(async move |shared: State<Arc<Shared>>, context: Context, request: Request| {
                decide::answer(&shared, api, context.0, request).await
            });
        let description = Description::of_post::<Ask, Reply>(decide::ERRORS);
        Self { method: Method::POST, path, needs_key: true, handler, description }
    }

    fn named(mut self, id: &'static str, summary: &'static str) -> Self {
        self.description.id = id;
        self.description.summary = summary;
        self
    }

    fn failing_with(mut self, errors: &'static [Code]) -> Self {
        self.description.errors = errors;
        self
    }
}
