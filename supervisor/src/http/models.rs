//! `GET /v1/models`, in TypeSafe's shape and in OpenAI's at once.

use std::time::UNIX_EPOCH;

use axum::Json;
use gavel_protocol::link::Served;
use schemars::JsonSchema;
use serde::Serialize;

use super::loaded;
use crate::app::App;
use crate::queue::Failure;

/// The name that TypeSafe's clients send unless told otherwise.
const USUAL_NAME: &str = "jev-latest";

#[derive(Serialize, JsonSchema)]
pub(super) struct Models {
    /// The main model, the named ones, and `jev-latest`.
    models: Vec<Model>,
    #[schemars(extend("enum" = ["list"]))]
    object: &'static str,
    /// The same for OpenAI's clients.
    data: Vec<OpenAiModel>,
}

#[derive(Serialize, JsonSchema)]
struct Model {
    name: String,
    description: String,
    #[schemars(extend("format" = "date"))]
    release_date: String,
}

#[derive(Serialize, JsonSchema)]
struct OpenAiModel {
    id: String,
    #[schemars(extend("enum" = ["model"]))]
    object: &'static str,
    /// The release date, in Unix time.
    created: u64,
    owned_by: &'static str,
}

pub(super) fn list(app: &App) -> Result<Json<Models>, Failure> {
    let ready = loaded(app)?;
    let mut models: Vec<_> =
        ready.models.iter().map(|served| Model::called(served.label(), served)).collect();
    if models.iter().all(|model| model.name != USUAL_NAME) {
        models.push(Model::called(USUAL_NAME, ready.main()));
    }
    let data = models.iter().map(OpenAiModel::of).collect();
    Ok(Json(Models { models, object: "list", data }))
}

impl Model {
    fn called(name: &str, served: &Served) -> Self {
        let Served { model, description, release_date, .. } = served;
        let description = if name == model { description.clone() } else { format!("{model}: {description}") };
        Self { name: name.into(), description, release_date: release_date.clone() }
    }
}

impl OpenAiModel {
    fn of(model: &Model) -> Self {
        let released =
            humantime::parse_rfc3339(&format!("{}T00:00:00Z", model.release_date)).unwrap_or(UNIX_EPOCH);
        let created = released.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        Self { id: model.name.clone(), object: "model", created, owned_by: "gavel" }
    }
}
