//! Several states in one request, where the server has `POST /v1/systemone/batch`.
//!
//! A batch is only a quicker way to get answers. It is sent once, and whatever it does not answer is asked alone,
//! so waiting, retries and errors are those of single requests.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use gavel_protocol::Content;
use indexmap::IndexMap;

use super::{Call, Heads, Reply, Server};
use crate::answer::Question;
use crate::pace::Pace;
use crate::source::Stamped;

/// The route is first tried after this many single answers, so a short run never meets a server that lacks it.
const FIRST_TRIAL_AFTER: usize = 32;
/// A trial may fail because the server was busy, so it is repeated, but ever more rarely.
const TRIAL_SPACING: usize = 8;

pub struct Batches {
    has_worked: AtomicBool,
    singles: AtomicUsize,
    next_trial: AtomicUsize,
    pace: Pace,
}

impl Batches {
    pub fn new() -> Self {
        Self {
            has_worked: false.into(),
            singles: 0.into(),
            next_trial: FIRST_TRIAL_AFTER.into(),
            pace: Pace::new(),
        }
    }

    /// Gives how many of the `ready` states to send in the next request. One means a single request.
    pub fn next_size(&self, ready: usize) -> usize {
        if self.has_worked.load(Relaxed) {
            // A batch of two is the least that shows whether larger ones are quick again.
            return ready.min(self.pace.size().max(2));
        }
        let singles = self.singles.fetch_add(1, Relaxed);
        let postpone =
            |due: usize| (ready > 1 && singles >= due).then_some(due.saturating_mul(TRIAL_SPACING));
        if self.next_trial.fetch_update(Relaxed, Relaxed, postpone).is_ok() { 2 } else { 1 }
    }

    /// Sends a request's `fields` with these states. For each it gives what a single request would, or `None`.
    pub fn send(
        &self,
        server: &Server,
        mut fields: IndexMap<String, Content>,
        states: Vec<Content>,
        heads: Heads,
        questions: &[Question],
    ) -> Vec<Option<Stamped<Reply>>> {
        let count = states.len();
        fields.shift_remove("state");
        fields.insert("states".into(), Content::Array(states));
        let sent = server.attempt(Call::Batch(heads), &server.body(fields)).ok().and_then(|stamped| {
            let (bytes, latency) = stamped.response;
            let (model, results) = parse(&bytes).filter(|(_, results)| results.len() == count)?;
            Some((stamped.fingerprint, latency, model, results))
        });
        let Some((fingerprint, latency, model, results)) = sent else {
            self.pace.back_off(count);
            return (0..count).map(|_| None).collect();
        };
        self.has_worked.store(true, Relaxed);
        self.pace.observe(count, latency);
        let single = |result| {
            let Content::Object(mut body) = result else { return None };
            body.shift_insert(0, "model".into(), model.clone());
            let reply = Reply { body, latency };
            reply.check(questions, heads).ok()?;
            Some(Stamped { fingerprint: fingerprint.clone(), response: reply })
        };
        results.into_iter().map(single).collect()
    }
}

/// Gives a response's `model` and `results`.
fn parse(bytes: &[u8]) -> Option<(Content, Vec<Content>)> {
    let Content::Object(mut fields) = Content::parse(bytes).ok()? else { return None };
    let Content::Array(results) = fields.swap_remove("results")? else { return None };
    Some((fields.swap_remove("model")?, results))
}
