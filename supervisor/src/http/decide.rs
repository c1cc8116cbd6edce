//! The routes that put a request to the model: receive, validate, queue, check, answer.
//!
//! Validation comes before admission, so a request that can never succeed never gets a 503.

use std::sync::Arc;
use std::time::SystemTime;

use axum::body::Bytes;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, extract};
use gavel_protocol::fitted::UNFITTED_HEADER;
use gavel_protocol::link::{self, Owner, Served, Wanted};
use gavel_protocol::status::AccountTokens;
use gavel_protocol::{Api, Call, CallForm, Code, Distribution, Error, count};

use super::Shared;
use super::body::Upload;
use super::envelope::{BodyWasRead, ErrorReply, JSON};
use super::record::{ModelAskedFor, RequestId};
use super::resources::{Claim, SMALL_BODY};
use crate::app::App;
use crate::decision_log::Entry;
use crate::keys::Caller;
use crate::metrics::{HeadAnswer, Work};
use crate::queue::{Answered, Failure, Job};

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
    id: RequestId,
    /// The name of the caller's key.
    key: Arc<str>,
}

/// All that is kept of a request while it waits. Its tree is not, since that can be a hundred times its text.
struct Prepared {
    /// The job and its form, or why the body makes none.
    job: Result<(Job, CallForm), Error>,
    json_bytes: usize,
}

pub(super) async fn answer(shared: &Shared, api: Api, owner: Owner, request: extract::Request) -> Response {
    let model = request.extensions().get().cloned().unwrap_or_default();
    let id = request.extensions().get().cloned().unwrap_or_default();
    let key = request.extensions().get::<Caller>().map(|caller| caller.name.clone()).unwrap_or_default();
    let asking = Asking { api, wanted: wanted(api, request.headers()), owner, model, id, key };
    let claim = shared.resources.claim(owner);
    match unless_evicted(&claim, Upload::receive(&shared.app.config, request, &claim)).await {
        Ok(upload) => {
            let answer = decide(&shared.app, asking, upload, &claim).await;
            (Extension(BodyWasRead), answer.map_err(ErrorReply::from)).into_response()
        }
        Err(error) => ErrorReply::from(error).into_response(),
    }
}

async fn unless_evicted<T>(
    claim: &Claim<'_>,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    tokio::select! {
        biased;
        result = work => result,
        refusal = claim.evicted() => Err(refusal),
    }
}

async fn decide(
    app: &Arc<App>,
    asking: Asking,
    upload: Upload,
    claim: &Claim<'_>,
) -> Result<Response, Failure> {
    claim.take_place()?;
    let max_body = app.config.max_body;
    let inline = upload.inflate(SMALL_BODY.min(max_body)).map(|json| prepare(app, &asking, &json));
    let Prepared { job, json_bytes } = match inline {
        Err(error) if error.code == Code::BodyTooLarge => {
            let (app, asking) = (app.clone(), asking.clone());
            let preparing = claim.off_thread(move || Ok(prepare(&app, &asking, &upload.inflate(max_body)?)));
            unless_evicted(claim, preparing).await?
        }
        result => {
            drop(upload);
            result?
        }
    };
    let response = match job {
        Ok((job, form)) => run(app, &asking, job, form, claim).await,
        Err(error) => Err(error.into()),
    };
    match response {
        Err(failure) if asking.api == Api::Count && failure.error.code == Code::TooLong => {
            Ok(json_response(estimate(app, &asking, json_bytes)))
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

fn prepare(app: &App, asking: &Asking, json: &[u8]) -> Prepared {
    let job = Call::parse(asking.api, json, &app.config.rules).and_then(|Call { request, states, form }| {
        let mut model = None;
        if let Some(ready) = app.backend.ready() {
            let chosen = &ready.models[Served::choose(&ready.models, request.model.as_deref())?];
            asking.model.0.get_or_init(|| chosen.label().into());
            model.clone_from(&chosen.name);
        }
        let work = link::Work { wanted: asking.wanted, request, states };
        Ok((Job::new(app.backend.new_job_id(), asking.owner, model, &work), form))
    });
    Prepared { job, json_bytes: json.len() }
}

async fn run(
    app: &App,
    asking: &Asking,
    job: Job,
    form: CallForm,
    claim: &Claim<'_>,
) -> Result<Response, Failure> {
    claim.reserve(job.line.len() + form.bytes())?;
    let logged_work = app.decision_log.as_ref().map(|_| job.line.clone());
    let answered = app.backend.submit(job, claim.evicted()).await?;
    let work = work_of(&answered)?;
    let head_answers = head_answers(&answered);
    let entry = logged_work.and_then(|work| log_entry(asking, work, &answered));
    let is_small = form.bytes() <= SMALL_BODY;
    let Answered { outcome, extras, by, .. } = answered;
    let (ready, model) = (by.clone(), extras.model);
    let write = move || form.respond(&by.models[model], outcome, extras);
    let json = if is_small { write() } else { claim.off_thread(write).await };
    // Only an answer that has passed its checks is counted and logged.
    if json.is_ok() {
        app.metrics.heads().count(&ready, &ready.models[model], &head_answers);
        if let Some((log, entry)) = app.decision_log.as_ref().zip(entry) {
            log.record(entry);
        }
    }
    Ok((Extension(work), json_response(json)).into_response())
}

fn head_answers(Answered { outcome, extras, by, .. }: &Answered) -> Vec<HeadAnswer> {
    let heads = &by.models[extras.model].fitting.heads;
    let counted = |distribution: &Distribution| {
        let answer = distribution.fitted.filter(|_| !distribution.probabilities.is_empty())?;
        Some(HeadAnswer { answer, confidence: distribution.confidence(heads.get(answer.head)?.kind) })
    };
    extras.answered(outcome).flat_map(|outcome| &outcome.distributions).filter_map(counted).collect()
}

/// Gives `None` if no state was answered, as for features and counts.
fn log_entry(asking: &Asking, work: Bytes, Answered { outcome, extras, by, .. }: &Answered) -> Option<Entry> {
    extras.answered(outcome).next()?;
    let outcomes = match asking.api {
        Api::Batch => extras.batch.iter().map(|state| state.as_ref().ok().cloned()).collect(),
        _ => vec![Some(outcome.clone())],
    };
    let (id, key) = (asking.id.0.clone(), asking.key.clone());
    Some(Entry { time: SystemTime::now(), id, key, by: by.clone(), model: extras.model, work, outcomes })
}

fn estimate(app: &App, asking: &Asking, json_bytes: usize) -> Result<Vec<u8>, Error> {
    let loading = || Error::new(Code::EngineUnavailable, "the model is still loading; retry");
    let ready = app.backend.ready().ok_or_else(loading)?;
    let asked_for =
        ready.models.iter().find(|served| asking.model.0.get().is_some_and(|label| label == served.label()));
    count::estimate(asked_for.unwrap_or(ready.main()), json_bytes)
}

fn json_response(json: Result<Vec<u8>, Error>) -> Response {
    json.map(|json| ([(header::CONTENT_TYPE, JSON)], json)).map_err(ErrorReply::from).into_response()
}

fn work_of(answered: &Answered) -> Result<Work, Error> {
    let served = answered
        .by
        .models
        .get(answered.extras.model)
        .ok_or_else(|| Error::internal("the backend answered for no model of its own"))?;
    let tokens = AccountTokens {
        input: answered.outcome.input_tokens as u64,
        computed: answered.effort.computed_tokens as u64,
        cached: answered.effort.cached_tokens as u64,
    };
    Ok(Work {
        model: served.label().into(),
        fingerprint: served.fingerprint.clone(),
        timing: answered.timing,
        saved_tokens: answered.effort.saved_tokens as u64,
        tokens,
    })
}
