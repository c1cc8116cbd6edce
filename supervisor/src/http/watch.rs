//! What a caller with a key may read about the server: its status and its metrics.

use axum::Json;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use gavel_protocol::status::Status;

use super::openapi::{Describe, Reply};
use crate::app::App;
use crate::keys::Caller;

/// Metrics in the OpenMetrics text format.
pub(super) struct Scrape(String);

pub(super) fn status(app: &App, caller: &Caller) -> Json<Status> {
    Json(app.status(caller.scope()))
}

pub(super) fn metrics(app: &App, caller: &Caller) -> Scrape {
    Scrape(app.scrape(caller.scope()))
}

impl IntoResponse for Scrape {
    fn into_response(self) -> Response {
        ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], self.0)
            .into_response()
    }
}

impl Describe for Scrape {
    const REPLY: Reply = Reply::Text("application/openmetrics-text");
}
