//! The three routes that ask for decisions: receive, validate, queue, check, answer.
//!
//! Validation comes before admission, so a request that can never succeed never gets a 503.

use std::sync::Arc;

use axum::body::Bytes;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use axum::{Extension, extract};
use gavel_protocol::link::{Ready, ToBackend};
use gavel_protocol::{Code, Error, Outcome, Request, Route};
use sha2::{Digest, Sha256};

use super::body::Upload;
use super::budget::{Reservation, SMALL_BODY};
use super::envelope::{BodyWasRead, JSON, Refusal};
use crate::front::Front;
use crate::lifecycle::Job;

pub(super) async fn answer(front: Arc<Front>, route: Route, request: extract::Request) -> Response {
    match Upload::receive(&front, request).await {
        Ok((upload, reservation)) => {
            let answer = decide(&front, route, upload, reservation).await;
            let answer = answer.map(|json| ([(header::CONTENT_TYPE, JSON)], json)).map_err(Refusal::from);
            (Extension(BodyWasRead), answer).into_response()
        }
        Err(error) => Refusal::from(error).into_response(),
    }
}

async fn decide(
    front: &Arc<Front>,
    route: Route,
    upload: Upload,
    mut reservation: Reservation,
) -> Result<Vec<u8>, Error> {
    let max_body = front.config.max_body;
    let inline = upload.inflate(SMALL_BODY.min(max_body)).and_then(|json| prepare(front, route, &json));
    let job = match inline {
        Err(error) if error.code == Code::BodyTooLarge => {
            let shared = front.clone();
            front.budget.off_thread(move || prepare(&shared, route, &upload.inflate(max_body)?)).await?
        }
        job => {
            drop(upload);
            job?
        }
    };
    reservation.resize(job.line.len())?;
    run(front, job).await
}

/// A waiting job keeps only its frame, since a request's tree can be a hundred times its text.
fn prepare(front: &Front, route: Route, json: &[u8]) -> Result<Job, Error> {
    let request = Request::parse(route, json, front.config.max_input_proxy_tokens)?;
    if let Some(ready) = front.backend.snapshot().ready {
        request.check_model(&ready.model)?;
    }
    let id = front.backend.new_job_id();
    let line = ToBackend::Job { id, request: &request }.to_line();
    Ok(Job { id, line: line.into_boxed_slice().into(), body_hash: Sha256::digest(json).into() })
}

async fn run(front: &Front, job: Job) -> Result<Vec<u8>, Error> {
    let line = job.line.clone();
    let answered = front.backend.run(job).await.map_err(without_internals)?;
    let is_small = line.len() <= SMALL_BODY;
    let responding = move || respond(&line, &answered.by, &answered.outcome);
    if is_small { responding() } else { front.budget.off_thread(responding).await }
}

fn respond(line: &Bytes, backend: &Ready, outcome: &Outcome) -> Result<Vec<u8>, Error> {
    let Ok(ToBackend::Job { request, .. }) = serde_json::from_slice::<ToBackend>(line) else {
        return Err(Error::internal("the request could not be read back"));
    };
    // Again, because an operator may have swapped the model while the job waited.
    request.check_model(&backend.model)?;
    request.respond(&backend.model, outcome)
}

/// The backend's own failures may name a file or carry a backtrace, which only the log may see.
fn without_internals(error: Error) -> Error {
    if error.code != Code::Internal || !error.message.contains(['/', '\n']) {
        return error;
    }
    tracing::error!(detail = error.message, "the backend failed a request");
    Error::internal("the backend could not answer this request; the server's log has the cause")
}
