//! The HTTP surface. A route is one entry in [`routes`].
//!
//! Handlers fail with a [`Failure`]. `envelope` gives every response its request id, and every refusal
//! its body.

mod body;
mod connections;
mod dashboard;
mod decide;
mod envelope;
mod health;
mod models;
mod openapi;
mod origin;
mod page;
mod pool;
mod record;
mod resources;
mod routes;
mod scrape;

use std::sync::{Arc, OnceLock};

use axum::http::{Method, Uri};
use axum::{Router, middleware};
use gavel_protocol::link::Ready;
use gavel_protocol::{Code, Error, excerpt};

use crate::app::App;
use crate::machine::LOADING;
use crate::queue::Failure;
pub(crate) use connections::accept;
use openapi::ApiDocs;
use resources::Resources;
use routes::ENDPOINTS;

/// What the handlers share.
struct Shared {
    app: Arc<App>,
    resources: Resources,
    /// Without keys and with them, since a reload can give a server keys.
    docs: [OnceLock<ApiDocs>; 2],
}

fn router(app: Arc<App>) -> Router {
    let shared =
        Shared { app: app.clone(), resources: Resources::new(&app.config), docs: Default::default() };
    let mut router = Router::new();
    for endpoint in ENDPOINTS.iter() {
        router = router.route(endpoint.path, endpoint.handler.clone());
    }
    router
        .fallback(not_found)
        .method_not_allowed_fallback(method_not_allowed)
        .layer(middleware::from_fn_with_state(app, envelope::wrap))
        .with_state(Arc::new(shared))
}

/// Gives what is served, or the refusal of a server whose first start is not over.
fn loaded(app: &App) -> Result<Arc<Ready>, Error> {
    app.backend.ready().ok_or_else(|| Error::new(Code::EngineUnavailable, LOADING))
}

async fn not_found(uri: Uri) -> Failure {
    let message = format!("no route `{}`; there are {}", excerpt(uri.path()), routes::names().join(", "));
    Error::new(Code::NotFound, message).into()
}

async fn method_not_allowed(method: Method, uri: Uri) -> Failure {
    let here = ENDPOINTS.iter().filter(|endpoint| endpoint.path == uri.path());
    let allowed: Vec<_> = here.map(|endpoint| endpoint.method.as_str()).collect();
    let message = format!("{} takes {}, not {}", uri.path(), allowed.join(" or "), excerpt(method.as_str()));
    Error::new(Code::MethodNotAllowed, message).into()
}
