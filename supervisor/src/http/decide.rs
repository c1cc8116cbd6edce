//! The routes that put a request to the model: receive, validate, queue, check, answer.
//!
//! Validation comes before admission, so a request that can never succeed never gets a 503.

use std::sync::Arc;

use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, extract};
use gavel_protocol::fitted::UNFITTED_HEADER;
use gavel_protocol::link::{Owner, Served, Wanted};
use gavel_protocol::{Api, Call, CallForm, Code, Error, count};

use super::body::Upload;
use super::budget::{Reservation, SMALL_BODY};
use super::envelope::{BodyWasRead, JSON, Refusal};
use super::exchange::ModelAskedFor;
use crate::front::Front;
use crate::lifecycle::{Answered, Failure, Job};
use crate::metrics::Work;
use crate::status::AccountTokens;

/// Every error that these routes give, in order of HTTP status.
pub(super) const ERRORS: &[Code] = &[
    Code::CrossOrigin,
    Code::ModelNotFound,
    Code::BodyTimeout,
    Code::BodyTooLarge,
    Code::UnsupportedMediaType,
    Code::InvalidRequest,
    Code::TooLong,
    Code::NotFitted,
    Code::Quarantined,
    Code::Internal,
    Code::EngineUnavailable,
    Code::Overloaded,
    Code::DeadlineExceeded,
];

/// What is known of a request before its body is read.
#[derive(Clone)]
struct Asking {
    api: Api,
    wanted: Wanted,
    owner: Owner,
    model: ModelAskedFor,
}

/// All that is kept of a request while it waits. Its tree is not, since that can be a hundred times its text.
struct Prepared {
    /// The job and its form, or why the body makes none.
    job: Result<(Job, CallForm), Error>,
    json_bytes: usize,
}

pub(super) async fn answer(front: Arc<Front>, api: Api, owner: Owner, request: extract::Request) -> Response {
    let model = request.extensions().get().cloned().unwrap_or_default();
    let asking = Asking { api, wanted: wanted(api, request.headers()), owner, model };
    match Upload::receive(&front, request).await {
        Ok((upload, reservation)) => {
            let answer = decide(&front, asking, upload, reservation).await;
            (Extension(BodyWasRead), answer.map_err(Refusal::from)).into_response()
        }
        Err(error) => Refusal::from(error).into_response(),
    }
}

async fn decide(
    front: &Arc<Front>,
    asking: Asking,
    upload: Upload,
    reservation: Reservation,
) -> Result<Response, Failure> {
    let _place = front.budget.place()?;
    let max_body = front.config.max_body;
    let inline = upload.inflate(SMALL_BODY.min(max_body)).map(|json| prepare(front, &asking, &json));
    let Prepared { job, json_bytes } = match inline {
        Err(error) if error.code == Code::BodyTooLarge => {
            let shared = front.clone();
            let asking = asking.clone();
            front.budget.off_thread(move || Ok(prepare(&shared, &asking, &upload.inflate(max_body)?))).await?
        }
        result => {
            drop(upload);
            result?
        }
    };
    let response = match job {
        Ok((job, form)) => run(front, job, form, reservation).await,
        Err(error) => Err(error.into()),
    };
    match response {
        Err(failure) if asking.api == Api::Count && failure.error.code == Code::TooLong => {
            Ok(json_response(estimate(front, &asking, json_bytes)))
        }
        response => response,
    }
}

fn wanted(api: Api, headers: &HeaderMap) -> Wanted {
    let is_unfitted =
        headers.get(UNFITTED_HEADER).is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(b"true"));
    match (api, is_unfitted) {
        (Api::Features, _) => Wanted::Features,
        (Api::Count, true) => Wanted::UnfittedCount,
        (Api::Count, false) => Wanted::Count,
        (_, true) => Wanted::UnfittedAnswers,
        (_, false) => Wanted::Answers,
    }
}

fn prepare(front: &Front, asking: &Asking, json: &[u8]) -> Prepared {
    let job = Call::parse(asking.api, json, &front.config.rules).and_then(|call| {
        let ready = front.backend.snapshot().ready;
        let mut served = None;
        if let Some(ready) = &ready {
            let chosen = &ready.models[Served::choose(&ready.models, call.request.model.as_deref())?];
            asking.model.0.get_or_init(|| chosen.label().into());
            served = Some(chosen);
        }
        Ok((Job::new(front.backend.new_job_id(), asking.owner, asking.wanted, &call, served), call.form))
    });
    Prepared { job, json_bytes: json.len() }
}

async fn run(
    front: &Front,
    job: Job,
    form: CallForm,
    mut reservation: Reservation,
) -> Result<Response, Failure> {
    reservation.resize(job.line.len() + form.bytes())?;
    let answered = front.backend.submit(job).await?;
    let work = work_of(&answered)?;
    let is_small = form.bytes() <= SMALL_BODY;
    let Answered { outcome, extras, by, .. } = answered;
    // The form checks the model's name again, because an operator may have swapped it while the job waited.
    let write = move || form.respond(&by.models[extras.model], outcome, extras);
    let json = if is_small { write() } else { front.budget.off_thread(write).await };
    Ok((Extension(work), json_response(json)).into_response())
}

fn estimate(front: &Front, asking: &Asking, json_bytes: usize) -> Result<Vec<u8>, Error> {
    let loading = || Error::new(Code::EngineUnavailable, "the model is still loading; retry");
    let ready = front.backend.snapshot().ready.ok_or_else(loading)?;
    let asked_for =
        ready.models.iter().find(|served| asking.model.0.get().is_some_and(|label| label == served.label()));
    count::estimate(asked_for.unwrap_or(ready.main()), json_bytes)
}

fn json_response(json: Result<Vec<u8>, Error>) -> Response {
    json.map(|json| ([(header::CONTENT_TYPE, JSON)], json)).map_err(Refusal::from).into_response()
}

fn work_of(answered: &Answered) -> Result<Work, Error> {
    let served =
        answered.served().ok_or_else(|| Error::internal("the backend answered for no model of its own"))?;
    let tokens = AccountTokens {
        input: answered.outcome.input_tokens as u64,
        computed: answered.computed_tokens as u64,
        cached: answered.cached_tokens as u64,
    };
    Ok(Work {
        model: served.label().into(),
        fingerprint: served.fingerprint.clone(),
        timing: answered.timing,
        saved_tokens: answered.saved_tokens as u64,
        tokens,
    })
}
