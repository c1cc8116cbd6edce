//! The three routes that ask for decisions: receive, validate, queue, check, answer.
//!
//! Validation comes before admission, so a request that can never succeed never gets a 503.

use std::sync::Arc;

use axum::http::header;
use axum::response::{IntoResponse, Response};
use axum::{Extension, extract};
use gavel_protocol::{AnswerForm, Code, Error, Request, Route};

use super::body::Upload;
use super::budget::{Reservation, SMALL_BODY};
use super::envelope::{BodyWasRead, JSON, Refusal};
use crate::front::Front;
use crate::keys::Owner;
use crate::lifecycle::{Answered, Failure, Job};
use crate::metrics::Work;
use crate::status::AccountTokens;

/// Every error that these routes give, in order of HTTP status.
pub(super) const ERRORS: &[Code] = &[
    Code::ModelNotFound,
    Code::BodyTimeout,
    Code::BodyTooLarge,
    Code::UnsupportedMediaType,
    Code::InvalidRequest,
    Code::TooLong,
    Code::Quarantined,
    Code::Internal,
    Code::EngineUnavailable,
    Code::Overloaded,
    Code::DeadlineExceeded,
];

/// All that is kept of a request while it waits. Its tree is not, since that can be a hundred times its text.
struct Prepared {
    job: Job,
    form: AnswerForm,
}

pub(super) async fn answer(
    front: Arc<Front>,
    route: Route,
    owner: Owner,
    request: extract::Request,
) -> Response {
    match Upload::receive(&front, request).await {
        Ok((upload, reservation)) => {
            let answer = decide(&front, route, owner, upload, reservation).await;
            (Extension(BodyWasRead), answer.map_err(Refusal::from)).into_response()
        }
        Err(error) => Refusal::from(error).into_response(),
    }
}

async fn decide(
    front: &Arc<Front>,
    route: Route,
    owner: Owner,
    upload: Upload,
    mut reservation: Reservation,
) -> Result<Response, Failure> {
    let _place = front.budget.place()?;
    let max_body = front.config.max_body;
    let inline =
        upload.inflate(SMALL_BODY.min(max_body)).and_then(|json| prepare(front, route, owner, &json));
    let prepared = match inline {
        Err(error) if error.code == Code::BodyTooLarge => {
            let shared = front.clone();
            front
                .budget
                .off_thread(move || prepare(&shared, route, owner, &upload.inflate(max_body)?))
                .await?
        }
        result => {
            drop(upload);
            result?
        }
    };
    let Prepared { job, form } = prepared;
    reservation.resize(job.line.len() + form.bytes())?;

    let answered = front.backend.submit(job).await?;
    let work = work_of(&answered);
    let is_small = form.bytes() <= SMALL_BODY;
    // The form checks the model's name again, because an operator may have swapped it while the job waited.
    let respond = move || form.respond(&answered.by.model, &answered.outcome);
    let json = if is_small { respond() } else { front.budget.off_thread(respond).await };
    let answer = json.map(|json| ([(header::CONTENT_TYPE, JSON)], json)).map_err(Refusal::from);
    Ok((Extension(work), answer).into_response())
}

fn prepare(front: &Front, route: Route, owner: Owner, json: &[u8]) -> Result<Prepared, Error> {
    let request = Request::parse(route, json, front.config.max_input_proxy_tokens)?;
    if let Some(ready) = front.backend.snapshot().ready {
        request.check_model(&ready.model)?;
    }
    let job = Job::new(front.backend.new_job_id(), owner, &request);
    Ok(Prepared { job, form: AnswerForm::new(&request) })
}

fn work_of(answered: &Answered) -> Work {
    let tokens = AccountTokens {
        input: answered.outcome.input_tokens as u64,
        computed: answered.computed_tokens as u64,
        cached: answered.cached_tokens as u64,
    };
    Work { by: answered.by.clone(), timing: answered.timing, tokens }
}
