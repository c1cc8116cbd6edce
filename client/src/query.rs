//! A request that a command sends for a record.

use crate::server::Failure;
use crate::source::Stamped;

/// Where a record is.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub file: &'a str,
    pub line: usize,
}

pub type Outcome<R> = Result<Stamped<R>, Failure>;

pub trait Query: Send + Sized {
    type Response: Send;

    fn place(&self) -> Place<'_>;

    /// Gives all that makes this request differ from another, or why the record has no request.
    fn key(&self) -> Result<String, String>;

    /// Sends the request. It calls `waiting` with the cause before it tries again.
    fn send(&self, waiting: impl FnMut(&str)) -> Outcome<Self::Response>;

    /// Sends the first of the queries, and as many after it as can go in the same request.
    fn send_first(queries: &[&Self], waiting: impl FnMut(&str)) -> Vec<Outcome<Self::Response>> {
        vec![queries[0].send(waiting)]
    }

    /// The model that it names, where the queries of one run may name different ones.
    fn model(&self) -> Option<&str> {
        None
    }

    /// Whether the user should hear of this refusal.
    fn reports(&self, _refusal: &str) -> bool {
        true
    }
}
