//! What every response gets: a request id, the error envelope, and the headers that go with its outcome.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use gavel_protocol::{Code, Error};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};

use super::connections::Activity;
use super::origin::refuse_public_names;
use super::record::{RequestContext, RequestRecord, milliseconds};
use crate::app::App;
use crate::metrics::HUNG_UP;
use crate::queue::{Failure, Receipt};

/// Longer than any tracing system's id, and short enough for a line of the log.
const MAX_ID_LENGTH: usize = 128;
/// A proxy sends this if it passes a request on to another replica after a 503.
const FAILOVER_HEADER: &str = "x-gavel-failover";
pub(super) const JSON: HeaderValue = HeaderValue::from_static("application/json");

#[derive(Serialize, JsonSchema)]
pub(super) struct ErrorResponse {
    error: ErrorDetail,
    /// With `--compat hosted`, the same text again.
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<String>,
    /// With `--compat hosted`, the error in the shape of TypeSafe's service.
    #[serde(skip_serializing_if = "Option::is_none")]
    detail: Option<Value>,
}

#[derive(Serialize, JsonSchema)]
struct ErrorDetail {
    code: Code,
    /// Names the field and what to change.
    message: String,
    request_id: String,
}

pub(super) async fn wrap(State(app): State<Arc<App>>, mut request: Request, next: Next) -> Response {
    let route = request.extensions().get::<MatchedPath>().cloned();
    let has_failover = request.headers().get(FAILOVER_HEADER).is_some_and(|value| value == "true");
    let key = request.headers().get(header::AUTHORIZATION).map(HeaderValue::as_bytes);
    let caller = refuse_public_names(&app, request.headers()).and_then(|()| app.keys.identify(key));
    if let Some((activity, caller)) = request.extensions().get::<Activity>().zip(caller.as_ref().ok()) {
        activity.set_owner(caller.owner);
    }
    let id = request_id(request.headers());
    let context = Arc::new(RequestContext { id, caller, model: OnceLock::new(), receipt: OnceLock::new() });
    let mut record = RequestRecord {
        app: app.clone(),
        context: context.clone(),
        is_decision: route.is_some() && request.method() == Method::POST,
        route,
        started: Instant::now(),
        status: HUNG_UP,
        error: None,
        shed: None,
    };
    request.extensions_mut().insert(context.clone());
    let mut response = next.run(request).await;

    let failure = response.extensions_mut().remove::<Failure>();
    let retry_after = failure.as_ref().and_then(|failure| failure.shed).map(|(_, wait)| wait);
    if let Some(Failure { error: Error { code, message }, shed, killed_backend }) = failure {
        // nginx decides by the status alone, and must not pass this request on.
        if killed_backend && has_failover {
            *response.status_mut() = StatusCode::BAD_GATEWAY;
        }
        record.error = Some(code);
        record.shed = shed.map(|(reason, _)| reason);
        let body = ErrorResponse {
            message: app.config.rules.hosted.then(|| message.clone()),
            detail: app.config.rules.hosted.then(|| hosted_detail(code, &message)),
            error: ErrorDetail { code, message, request_id: context.id.clone() },
        };
        *response.body_mut() =
            Body::from(serde_json::to_vec(&body).expect("the envelope holds only strings"));
        response.headers_mut().remove(header::CONTENT_LENGTH);
        response.headers_mut().insert(header::CONTENT_TYPE, JSON);
    }
    let status = response.status();
    record.status = status.as_u16();
    let headers = response.headers_mut();
    if status == StatusCode::SERVICE_UNAVAILABLE {
        // A busy server gives its own estimate. Any other 503 lasts at least until a backend is ready.
        let wait = retry_after.unwrap_or_else(|| app.backend.snapshot().time_until_ready());
        headers.insert(header::RETRY_AFTER, whole_seconds(wait).into());
    } else if status == StatusCode::UNAUTHORIZED {
        headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    if let Some(receipt) = context.receipt.get() {
        headers.insert("server-timing", server_timing(receipt));
        if let Ok(fingerprint) = HeaderValue::from_str(&receipt.served().fingerprint) {
            headers.insert("x-gavel-fingerprint", fingerprint);
        }
    }
    let id = HeaderValue::from_str(&context.id).expect("an id is visible ASCII");
    headers.insert("x-request-id", id.clone());
    headers.insert("x-typesafe-request-id", id);
    // This runs once the response has been written, so the caller does not wait for the log and the metrics.
    tokio::spawn(async move { drop(record) });
    response
}

fn hosted_detail(code: Code, message: &str) -> Value {
    match code.http_status() {
        401 => json!({"error_type": "authentication_error", "message": message}),
        422 => json!([{"loc": ["body"], "msg": message, "type": code}]),
        _ => json!({"error_type": code, "message": message}),
    }
}

/// A code as the envelope spells it.
pub(super) fn name_of(code: Code) -> String {
    json!(code).as_str().expect("a code is written as a string").into()
}

/// Never zero, which would have a client retry in a tight loop.
fn whole_seconds(wait: Duration) -> u64 {
    (wait.as_secs_f64().ceil() as u64).max(1)
}

fn server_timing(Receipt { waited, effort, .. }: &Receipt) -> HeaderValue {
    let [queue, plan, compute] = [*waited, effort.plan, effort.compute].map(milliseconds);
    HeaderValue::try_from(format!("queue;dur={queue}, plan;dur={plan}, compute;dur={compute}"))
        .expect("numbers are visible ASCII")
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

/// The envelope adds the body, which holds the request's id.
impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.error.code.http_status());
        (status.expect("every code has a valid status"), axum::Extension(self)).into_response()
    }
}
