//! The HTTP surface. A route is one entry in [`routes`].
//!
//! Handlers fail with a [`Refusal`]. `envelope` gives every response its request id, and every refusal
//! its body.

mod body;
mod budget;
mod connections;
mod dashboard;
mod decide;
mod envelope;
mod exchange;
mod health;
mod models;
mod openapi;
mod origin;
mod page;
mod routes;
mod watch;

use std::sync::Arc;

use axum::http::{Method, Uri};
use axum::{Router, middleware};
use gavel_protocol::{Code, Error, excerpt};

use crate::front::Front;
pub(crate) use budget::Budget;
pub(crate) use connections::accept;
use envelope::Refusal;
pub use health::{Limits, ModelDetails};
pub(crate) use openapi::Manual;
use routes::ENDPOINTS;

fn router(front: Arc<Front>) -> Router {
    let mut router = Router::new();
    for endpoint in ENDPOINTS.iter() {
        router = router.route(endpoint.path, endpoint.handler.clone());
    }
    router
        .fallback(not_found)
        .method_not_allowed_fallback(method_not_allowed)
        .layer(middleware::from_fn_with_state(front.clone(), envelope::wrap))
        .with_state(front)
}

async fn not_found(uri: Uri) -> Refusal {
    let message = format!("no route `{}`; there are {}", excerpt(uri.path()), routes::names().join(", "));
    Error::new(Code::NotFound, message).into()
}

async fn method_not_allowed(method: Method, uri: Uri) -> Refusal {
    let here = ENDPOINTS.iter().filter(|endpoint| endpoint.path == uri.path());
    let allowed: Vec<_> = here.map(|endpoint| endpoint.method.as_str()).collect();
    let message = format!("{} takes {}, not {}", uri.path(), allowed.join(" or "), excerpt(method.as_str()));
    Error::new(Code::MethodNotAllowed, message).into()
}
