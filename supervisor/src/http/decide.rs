//! The routes that put a request to the model: receive, validate, queue, check, answer.
//!
//! Validation comes before admission, so a request that can never succeed never gets a 503.

use std::sync::Arc;
use std::time::SystemTime;

use axum::body::Bytes;
use axum::extract::Request;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use gavel_protocol::fitted::UNFITTED_HEADER;
use gavel_protocol::link::{self, Served, Wanted};
use gavel_protocol::{Api, Call, CallForm, Code, Distribution, Error, FittedAnswer, count};

use super::body::Upload;
use super::envelope::JSON;
use super::record::RequestContext;
use super::resources::{Claim, SMALL_BODY};
use super::{Shared, loaded, origin};
use crate::app::App;
use crate::decision_log::Entry;
use crate::keys::Caller;
use crate::queue::{Answered, Failure, Job};

/// Every error that these routes give a caller who may pass, in order of HTTP status.
pub(super) const ERRORS: &[Code] = &[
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
    app: Arc<App>,
    api: Api,
    wanted: Wanted,
    caller: Caller,
    context: Arc<RequestContext>,
}

/// All that is kept of a request while it waits. Its tree is not, since that can be a hundred times its text.
struct Prepared {
    /// The job and its form, or why the body makes none.
    job: Result<(Job, CallForm), Error>,
    json_bytes: usize,
}

pub(super) async fn answer(
    shared: &Shared,
    api: Api,
    context: Arc<RequestContext>,
    request: Request,
) -> Result<Response, Failure> {
    // The key is checked before the body is read.
    let caller = context.caller.clone()?;
    if !shared.app.keys.are_required() {
        origin::refuse_other_origins(request.headers())?;
    }
    let claim = shared.resources.claim(caller.owner);
    let asking =
        Asking { app: shared.app.clone(), api, wanted: wanted(api, request.headers()), caller, context };
    let upload = claim.unless_evicted(Upload::receive(&shared.app.config, request, &claim)).await?;
    Ok(([(header::CONTENT_TYPE, JSON)], asking.decide(upload, &claim).await?).into_response())
}

impl Asking {
    async fn decide(&self, upload: Upload, claim: &Claim<'_>) -> Result<Vec<u8>, Failure> {
        claim.take_place()?;
        let Prepared { job, json_bytes } = self.inflate_and_prepare(upload, claim).await?;
        let json = match job {
            Ok((job, form)) => self.run(job, form, claim).await,
            Err(error) => Err(error.into()),
        };
        match json {
            Err(failure) if self.api == Api::Count && failure.error.code == Code::TooLong => {
                Ok(self.estimate(json_bytes)?)
            }
            json => json,
        }
    }

    /// A body that turns out not to be small is taken to another thread.
    async fn inflate_and_prepare(&self, upload: Upload, claim: &Claim<'_>) -> Result<Prepared, Error> {
        let max_body = self.app.config.max_body;
        match upload.inflate(SMALL_BODY.min(max_body)).map(|json| self.prepare(&json)) {
            Err(error) if error.code == Code::BodyTooLarge => {
                let asking = self.clone();
                let preparing = claim.off_thread(move || Ok(asking.prepare(&upload.inflate(max_body)?)));
                claim.unless_evicted(preparing).await
            }
            result => result,
        }
    }

    fn prepare(&self, json: &[u8]) -> Prepared {
        let app = &self.app;
        let job =
            Call::parse(self.api, json, &app.config.rules).and_then(|Call { request, states, form }| {
                let mut model = None;
                if let Some(ready) = app.backend.ready() {
                    let chosen = &ready.models[Served::choose(&ready.models, request.model.as_deref())?];
                    self.context.model.get_or_init(|| chosen.label().into());
                    model.clone_from(&chosen.name);
                }
                let work = link::Work { wanted: self.wanted, request, states };
                Ok((Job::new(app.backend.new_job_id(), self.caller.owner, model, &work), form))
            });
        Prepared { job, json_bytes: json.len() }
    }

    async fn run(&self, job: Job, form: CallForm, claim: &Claim<'_>) -> Result<Vec<u8>, Failure> {
        let app = &self.app;
        claim.reserve(job.line.len() + form.bytes())?;
        let logged_work = app.decision_log.as_ref().map(|_| job.line.clone());
        let answered = app.backend.submit(job, claim.evicted()).await?;
        let head_answers = head_answers(&answered);
        let entry = logged_work.and_then(|work| self.log_entry(work, &answered));
        let is_small = form.bytes() <= SMALL_BODY;
        let Answered { outcome, extras, receipt } = answered;
        let served = self.context.receipt.get_or_init(|| receipt.clone()).served();
        let write = move || form.respond(receipt.served(), outcome, extras);
        let json = if is_small { write() } else { claim.off_thread(write).await }?;
        // Only an answer that has passed its checks is counted and logged.
        for (answer, confidence) in head_answers {
            app.metrics.heads.lock().count(served, answer, confidence);
        }
        if let Some((log, entry)) = app.decision_log.as_ref().zip(entry) {
            log.record(entry);
        }
        Ok(json)
    }

    /// Gives `None` if no state was answered, as for features and counts.
    fn log_entry(&self, work: Bytes, answered: &Answered) -> Option<Entry> {
        let Answered { outcome, extras, receipt } = answered;
        extras.answered(outcome).next()?;
        let outcomes = match self.api {
            Api::Batch => extras.batch.iter().map(|state| state.as_ref().ok().cloned()).collect(),
            _ => vec![Some(outcome.clone())],
        };
        let (id, key) = (self.context.id.clone(), self.caller.name.clone());
        Some(Entry { time: SystemTime::now(), id, key, receipt: receipt.clone(), work, outcomes })
    }

    fn estimate(&self, json_bytes: usize) -> Result<Vec<u8>, Error> {
        let ready = loaded(&self.app)?;
        let label = self.context.model.get().map(String::as_str);
        let asked_for = ready.models.iter().find(|served| label == Some(served.label()));
        count::estimate(asked_for.unwrap_or(ready.main()), json_bytes)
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

/// Gives the answers that fitted heads gave, each with its confidence.
fn head_answers(Answered { outcome, extras, receipt }: &Answered) -> Vec<(FittedAnswer, f64)> {
    let heads = &receipt.served().fitting.heads;
    let counted = |distribution: &Distribution| {
        let answer = distribution.fitted.filter(|_| !distribution.probabilities.is_empty())?;
        Some((answer, distribution.confidence(heads.get(answer.head)?.kind)))
    };
    extras.answered(outcome).flat_map(|outcome| &outcome.distributions).filter_map(counted).collect()
}
