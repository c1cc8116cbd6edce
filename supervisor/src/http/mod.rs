//! The HTTP surface. A route is a line in [`router`]; a handler that takes [`Authorized`] needs the key.
//!
//! Handlers fail with a [`Refusal`]. `envelope` gives every response its request id, and every refusal
//! its body.

mod body;
mod budget;
mod connections;
mod dashboard;
mod decide;
mod envelope;
mod openapi;
mod watch;

use std::sync::Arc;

use axum::extract::{FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::{Method, Uri, header};
use axum::routing::{get, post};
use axum::{Router, middleware};
use gavel_protocol::{Code, Error, Route, excerpt};

use crate::front::Front;
pub(crate) use budget::Budget;
pub(crate) use connections::accept;
use envelope::Refusal;
pub(crate) use watch::layout_of;

/// Every route of [`router`], as `/health` lists them.
const ROUTES: &[&str] = &[
    "POST /v1/systemone",
    "POST /decide",
    "POST /decide/shared",
    "GET /v1/models",
    "GET /livez",
    "GET /healthz",
    "GET /health",
    "GET /status",
    "GET /metrics",
    "GET /",
    "GET /openapi.json",
];

fn router(front: Arc<Front>) -> Router {
    let decisions = |route| {
        post(move |_: Authorized, State(front), request: Request| decide::answer(front, route, request))
    };
    Router::new()
        .route("/v1/systemone", decisions(Route::SystemOne))
        .route("/decide", decisions(Route::Decide))
        .route("/decide/shared", decisions(Route::DecideShared))
        .route("/v1/models", get(watch::models))
        .route("/livez", get(watch::livez))
        .route("/healthz", get(watch::healthz))
        .route("/health", get(watch::health))
        .route("/status", get(watch::status))
        .route("/metrics", get(watch::metrics))
        .route("/", get(dashboard::page))
        .route("/openapi.json", get(openapi::document))
        .fallback(not_found)
        .method_not_allowed_fallback(method_not_allowed)
        .layer(middleware::from_fn_with_state(front.clone(), envelope::wrap))
        .with_state(front)
}

/// Proof that the request has a valid key, or that none is set. It is checked before the body is read.
struct Authorized;

impl FromRequestParts<Arc<Front>> for Authorized {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, front: &Arc<Front>) -> Result<Self, Refusal> {
        let header = parts.headers.get(header::AUTHORIZATION);
        if front.keys.accept(header.map(|value| value.as_bytes())) {
            return Ok(Self);
        }
        let problem = if header.is_some() { "the key is not valid" } else { "this server needs a key" };
        Err(Error::new(Code::Unauthorized, format!("{problem}; send `Authorization: Bearer KEY`")).into())
    }
}

async fn not_found(uri: Uri) -> Refusal {
    let message = format!("no route `{}`; there are {}", excerpt(uri.path()), ROUTES.join(", "));
    Error::new(Code::NotFound, message).into()
}

async fn method_not_allowed(method: Method, uri: Uri) -> Refusal {
    let allowed = ROUTES.iter().find_map(|route| route.strip_suffix(uri.path())?.strip_suffix(' '));
    let message =
        format!("{} takes {}, not {}", uri.path(), allowed.unwrap_or("GET"), excerpt(method.as_str()));
    Error::new(Code::MethodNotAllowed, message).into()
}
