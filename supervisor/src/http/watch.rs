//! What a caller with a key may read about the server: its status and its metrics.

use axum::Json;
use axum::http::header;
use axum::response::{IntoResponse, Response};

use super::openapi::{Describe, Replies, Schemas};
use crate::front::Front;
use crate::keys::Caller;
use crate::status::Report;

/// Metrics in Prometheus's text format.
pub(super) struct Scrape(String);

pub(super) fn status(front: &Front, caller: &Caller) -> Json<Report> {
    Json(Report::of(front, caller.scope()))
}

pub(super) fn metrics(front: &Front, caller: &Caller) -> Scrape {
    Scrape(front.metrics.render(&front.backend.snapshot(), front.config.max_queue, caller.scope()))
}

impl IntoResponse for Scrape {
    fn into_response(self) -> Response {
        ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], self.0).into_response()
    }
}

impl Describe for Scrape {
    fn describe(_: &mut Schemas) -> Replies {
        Replies::text("text/plain")
    }
}
