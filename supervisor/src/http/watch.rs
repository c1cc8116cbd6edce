//! What a caller with a key may read about the server: its model, its status and its metrics.

use axum::Json;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use gavel_protocol::{Code, Error};
use schemars::JsonSchema;
use serde::Serialize;

use super::envelope::Refusal;
use super::openapi::{Describe, Replies, Schemas};
use crate::front::Front;
use crate::status::Report;

#[derive(Serialize, JsonSchema)]
pub(super) struct Models {
    models: Vec<Model>,
}

#[derive(Serialize, JsonSchema)]
struct Model {
    name: String,
    description: String,
    #[schemars(extend("format" = "date"))]
    release_date: String,
}

/// Metrics in Prometheus's text format.
pub(super) struct Scrape(String);

pub(super) fn models(front: &Front) -> Result<Json<Models>, Refusal> {
    let Some(ready) = front.backend.snapshot().ready else {
        return Err(Error::new(Code::EngineUnavailable, "the model is still loading; retry").into());
    };
    let model = Model {
        name: ready.model.clone(),
        description: ready.description.clone(),
        release_date: ready.release_date.clone(),
    };
    Ok(Json(Models { models: vec![model] }))
}

pub(super) fn status(front: &Front) -> Json<Report> {
    Json(Report::of(front))
}

pub(super) fn metrics(front: &Front) -> Scrape {
    Scrape(front.metrics.render(&front.backend.snapshot(), front.config.max_queue))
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
