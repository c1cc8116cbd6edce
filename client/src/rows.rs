//! The same questions about each record of an input, as `ask` and `pick` put them.

use gavel_protocol::Content;

use crate::input::{EMPTY, Input, Record, Records};
use crate::pool::Feed;
use crate::query::{Outcome, Place, Query};
use crate::request::Request;
use crate::server::{Batches, Body, Failure, HeadsOfRun, Server};

/// What every record of a run has in common.
pub struct Asking<'a> {
    pub input: &'a Input,
    pub request: &'a Request,
    pub server: &'a Server,
    state_columns: Vec<String>,
    heads: HeadsOfRun,
    batches: Batches,
}

pub struct RowQuery<'a> {
    asking: &'a Asking<'a>,
    pub record: Record,
    /// Its state, or why it has none.
    pub state: Result<Content, String>,
}

impl<'a> Asking<'a> {
    pub fn new(
        input: &'a Input,
        state_columns: Vec<String>,
        request: &'a Request,
        server: &'a Server,
        unfitted: bool,
    ) -> Self {
        let heads =
            HeadsOfRun::new(unfitted, input.sample.iter().flat_map(|record| record.state(&state_columns)));
        Self { input, request, server, state_columns, heads, batches: Batches::new() }
    }

    pub fn queries(&'a self, mut records: Records) -> impl Feed<RowQuery<'a>> {
        let query =
            move |record: Record| RowQuery { asking: self, state: record.state(&self.state_columns), record };
        move |most| Ok(records.take_ready(most)?.map(|group| group.into_iter().map(query).collect()))
    }

    fn body(&self, state: &Content) -> String {
        self.server.body(self.request.about(state.clone()))
    }
}

impl Query for RowQuery<'_> {
    type Response = Body;

    fn place(&self) -> Place<'_> {
        Place { file: &self.asking.input.name, line: self.record.line }
    }

    fn key(&self) -> Result<String, String> {
        let state = self.state.as_ref().map_err(String::clone)?;
        Ok(self.asking.heads.for_state(state).key(&self.asking.body(state)))
    }

    fn send(&self, waiting: impl FnMut(&str)) -> Outcome<Body> {
        let Asking { server, request, heads, .. } = self.asking;
        let state = self.state.as_ref().map_err(|problem| Failure::Request(problem.clone()))?;
        let reply =
            server.answer(&self.asking.body(state), heads.for_state(state), &request.questions, waiting)?;
        Ok(reply.map(|reply| reply.body))
    }

    fn send_first(queries: &[&Self], mut waiting: impl FnMut(&str)) -> Vec<Outcome<Body>> {
        let Asking { server, request, heads, batches, .. } = queries[0].asking;
        let queries = &queries[..batches.next_size(queries.len())];
        let states = Vec::from_iter(queries.iter().flat_map(|query| query.state.clone()));
        let mut batched = Vec::new().into_iter();
        if let [first, _, ..] = &states[..] {
            let heads = heads.for_state(first);
            batched = batches
                .send(server, request.about(Content::Null), states, heads, &request.questions)
                .into_iter();
        }
        let mut outcomes = Vec::new();
        for query in queries {
            let reply = query.state.as_ref().ok().and_then(|_| batched.next().flatten());
            outcomes.push(
                reply.map_or_else(|| query.send(&mut waiting), |reply| Ok(reply.map(|reply| reply.body))),
            );
            if matches!(outcomes.last(), Some(Err(Failure::Server(_)))) {
                break;
            }
        }
        outcomes
    }

    fn reports(&self, refusal: &str) -> bool {
        refusal != EMPTY
    }
}
