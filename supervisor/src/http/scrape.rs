//! The reply to `GET /metrics`.

use axum::http::header;
use axum::response::{IntoResponse, Response};

use super::openapi::{Describe, Reply};

const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub(super) struct Scrape(pub String);

impl IntoResponse for Scrape {
    fn into_response(self) -> Response {
        ([(header::CONTENT_TYPE, CONTENT_TYPE)], self.0).into_response()
    }
}

impl Describe for Scrape {
    const REPLY: Reply = Reply::Text("application/openmetrics-text");
}
