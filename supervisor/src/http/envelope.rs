//! What every response gets: a request id, the error envelope, a count and a log line.
//!
//! The log has an error's code and never its message, which may quote the body.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use axum::body::{Body, HttpBody};
use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use gavel_protocol::{Code, Error};
use schemars::JsonSchema;
use serde::Serialize;

use crate::front::Front;
use crate::metrics::HUNG_UP;

const MAX_ID_LENGTH: usize = 128;
pub(super) const JSON: HeaderValue = HeaderValue::from_static("application/json");

/// An error on its way to the caller.
pub(super) struct Refusal(Error);

#[derive(Serialize, JsonSchema)]
pub(super) struct ErrorResponse {
    error: ErrorDetail,
}

#[derive(Serialize, JsonSchema)]
struct ErrorDetail {
    code: Code,
    /// Names the field and what to change.
    message: String,
    request_id: String,
}

/// Marks the response to a request whose body was read to its end, so that its connection can be used again.
#[derive(Clone)]
pub(super) struct BodyWasRead;

pub(super) async fn wrap(State(front): State<Arc<Front>>, request: Request, next: Next) -> Response {
    let route = request.extensions().get::<MatchedPath>().cloned();
    let has_body = !request.body().is_end_stream();
    let mut exchange = Exchange {
        front: &front,
        id: request_id(request.headers()),
        route: route.as_ref().map_or("other", MatchedPath::as_str),
        is_decision: route.is_some() && request.method() == Method::POST,
        started: Instant::now(),
        status: HUNG_UP,
        error: None,
    };
    let mut response = next.run(request).await;
    exchange.status = response.status().as_u16();

    if let Some(Error { code, message }) = response.extensions_mut().remove::<Error>() {
        exchange.error = Some(code);
        let body = ErrorResponse { error: ErrorDetail { code, message, request_id: exchange.id.clone() } };
        *response.body_mut() =
            Body::from(serde_json::to_vec(&body).expect("the envelope holds only strings"));
        response.headers_mut().remove(header::CONTENT_LENGTH);
        response.headers_mut().insert(header::CONTENT_TYPE, JSON);
    }
    let leaves_body_unread = has_body && response.extensions().get::<BodyWasRead>().is_none();
    let status = response.status();
    let headers = response.headers_mut();
    if status == StatusCode::SERVICE_UNAVAILABLE {
        headers.insert(header::RETRY_AFTER, retry_after(&front, exchange.error).into());
    } else if status == StatusCode::UNAUTHORIZED {
        headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    if leaves_body_unread {
        headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    let id = HeaderValue::from_str(&exchange.id).expect("an id is visible ASCII");
    headers.insert("x-request-id", id.clone());
    headers.insert("x-typesafe-request-id", id);
    response
}

/// Counts and logs a request when dropped, which also covers a caller that hangs up.
struct Exchange<'a> {
    front: &'a Front,
    id: String,
    route: &'a str,
    is_decision: bool,
    started: Instant,
    status: u16,
    error: Option<Code>,
}

impl Drop for Exchange<'_> {
    fn drop(&mut self) {
        let Self { front, route, status, .. } = *self;
        let id = self.id.as_str();
        let error = self.error.map(name_of);
        let error = error.as_deref();
        let took = self.started.elapsed();
        let ms = took.as_micros() as f64 / 1e3;
        front.metrics.count_request(route, status, error);
        if self.is_decision {
            front.metrics.count_decision(route, status, took);
        }
        // Probes and dashboards would drown the rest.
        if self.is_decision || error.is_some() {
            tracing::info!(id, route, status, error, ms, "request");
        } else {
            tracing::debug!(id, route, status, ms, "request");
        }
    }
}

/// A code as the envelope spells it.
pub(super) fn name_of(code: Code) -> String {
    serde_json::json!(code).as_str().expect("a code is written as a string").into()
}

/// The seconds to wait. A missing backend is expected to take as long as the last start took.
fn retry_after(front: &Front, code: Option<Code>) -> u64 {
    match code {
        Some(Code::Overloaded | Code::DeadlineExceeded) => 1,
        _ => (front.backend.snapshot().last_start.as_secs_f64().ceil() as u64).max(1),
    }
}

fn request_id(headers: &HeaderMap) -> String {
    static PROCESS: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(std::process::id()));
    static COUNT: AtomicU64 = AtomicU64::new(0);
    let is_sane = |id: &&str| {
        (1..=MAX_ID_LENGTH).contains(&id.len())
            && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:/+=@".contains(&byte))
    };
    match headers.get("x-request-id").and_then(|id| id.to_str().ok()).filter(is_sane) {
        Some(id) => id.into(),
        None => format!("req_{:016x}{:08x}", *PROCESS, COUNT.fetch_add(1, Ordering::Relaxed)),
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.0.code.http_status()).expect("every code has a valid status");
        (status, axum::Extension(self.0)).into_response()
    }
}
