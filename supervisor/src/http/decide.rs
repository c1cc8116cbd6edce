//! The routes that put a request to the model: receive, validate, queue, check, answer.
//!
//! Validation comes before admission, so a request that can never succeed never gets a 503.

use std::sync::Arc;

use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, extract};
use gavel_protocol::fitted::{MAX_FEATURE_QUESTIONS, UNFITTED_HEADER};
use gavel_protocol::link::Wanted;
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

/// How a body is read, and what is made of it.
#[derive(Clone, Copy)]
pub(super) struct Asking {
    pub route: Route,
    pub wanted: Wanted,
}

/// All that is kept of a request while it waits. Its tree is not, since that can be a hundred times its text.
struct Prepared {
    job: Job,
    form: AnswerForm,
}

pub(super) async fn answer(
    front: Arc<Front>,
    asking: Asking,
    owner: Owner,
    request: extract::Request,
) -> Response {
    let asking = asking.with_headers(request.headers());
    match Upload::receive(&front, request).await {
        Ok((upload, reservation)) => {
            let answer = decide(&front, asking, owner, upload, reservation).await;
            (Extension(BodyWasRead), answer.map_err(Refusal::from)).into_response()
        }
        Err(error) => Refusal::from(error).into_response(),
    }
}

async fn decide(
    front: &Arc<Front>,
    asking: Asking,
    owner: Owner,
    upload: Upload,
    mut reservation: Reservation,
) -> Result<Response, Failure> {
    let _place = front.budget.place()?;
    let max_body = front.config.max_body;
    let inline =
        upload.inflate(SMALL_BODY.min(max_body)).and_then(|json| prepare(front, asking, owner, &json));
    let prepared = match inline {
        Err(error) if error.code == Code::BodyTooLarge => {
            let shared = front.clone();
            front
                .budget
                .off_thread(move || prepare(&shared, asking, owner, &upload.inflate(max_body)?))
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
    let write = move || respond(form, asking.wanted, answered);
    let json = if is_small { write() } else { front.budget.off_thread(write).await };
    let answer = json.map(|json| ([(header::CONTENT_TYPE, JSON)], json)).map_err(Refusal::from);
    Ok((Extension(work), answer).into_response())
}

impl Asking {
    pub fn answers(route: Route) -> Self {
        Self { route, wanted: Wanted::Answers }
    }

    fn with_headers(self, headers: &HeaderMap) -> Self {
        let is_unfitted = headers.get(UNFITTED_HEADER).is_some_and(|value| value == "true");
        match self.wanted {
            Wanted::Answers if is_unfitted => Self { wanted: Wanted::UnfittedAnswers, ..self },
            _ => self,
        }
    }
}

fn prepare(front: &Front, asking: Asking, owner: Owner, json: &[u8]) -> Result<Prepared, Error> {
    let request = Request::parse(asking.route, json, front.config.max_input_proxy_tokens)?;
    let count = request.questions.len();
    if asking.wanted == Wanted::Features && count > MAX_FEATURE_QUESTIONS {
        return Err(Error::invalid(format!(
            "questions: has {count}; this route takes at most {MAX_FEATURE_QUESTIONS} in a request"
        )));
    }
    let ready = front.backend.snapshot().ready;
    if let Some(ready) = &ready {
        request.check_model(&ready.model)?;
    }
    let fitted = ready.as_ref().map_or(&[][..], |ready| &ready.fitting.questions);
    let job = Job::new(front.backend.new_job_id(), owner, asking.wanted, &request, fitted);
    Ok(Prepared { job, form: AnswerForm::new(&request) })
}

fn respond(form: AnswerForm, wanted: Wanted, answered: Answered) -> Result<Vec<u8>, Error> {
    let Answered { outcome, extras, by, .. } = answered;
    if wanted != Wanted::Features {
        return form.respond_marked(&by.model, &outcome, &extras.fitted);
    }
    let basis = by.fitting.basis.clone().ok_or_else(|| Error::invalid("this model cannot be fitted"))?;
    form.respond_with_features(basis, &outcome, extras.features)
}

fn work_of(answered: &Answered) -> Work {
    let tokens = AccountTokens {
        input: answered.outcome.input_tokens as u64,
        computed: answered.computed_tokens as u64,
        cached: answered.cached_tokens as u64,
    };
    Work { by: answered.by.clone(), timing: answered.timing, tokens }
}
