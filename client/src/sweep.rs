//! One pass over a file's records, under a progress bar, with each failure reported by its line.

use std::collections::{HashMap, HashSet};
use std::sync::Mutex;

use anyhow::{Result, bail};
use indicatif::ProgressBar;

use crate::pool::{self, Feed};
use crate::query::{Outcome, Place, Query};
use crate::server::Failure;
use crate::source::{Response, Source, Stamped};
use crate::terminal;

pub struct Sweep {
    workers: usize,
    progress: ProgressBar,
    /// The positions of the records whose refusal has been reported, in this pass or an earlier one.
    reported: Mutex<HashSet<usize>>,
}

impl Sweep {
    /// `length` is the number of records, if that is known.
    pub fn new(length: Option<usize>, workers: usize) -> Self {
        Self { workers, progress: terminal::progress(length, "rows"), reported: Mutex::default() }
    }

    /// What a request calls with the cause, before it is tried again.
    pub fn waiting(&self) -> impl FnMut(&str) {
        |cause| terminal::show_wait(&self.progress, cause)
    }

    pub fn report(&self, Place { file, line }: Place, problem: &str) {
        self.progress.suspend(|| terminal::note(format!("{file}, line {line}: {problem}")));
    }

    /// Takes the bar away for good, where results are printed to the same terminal.
    pub fn hide(&self) {
        self.progress.set_draw_target(indicatif::ProgressDrawTarget::hidden());
    }

    /// Hands `deliver` each query's result in order. It stops at a failure of the whole server.
    ///
    /// `ask` gives the results of the first queries that it is given.
    pub fn run<Q: Query, R: Send>(
        &self,
        queries: impl Feed<Q>,
        ask: impl Fn(&[Q]) -> Vec<Result<R, Failure>> + Sync,
        mut deliver: impl FnMut(Q, Result<R, String>) -> Result<()>,
    ) -> Result<()> {
        self.progress.reset();
        let mut reported = self.reported.lock().expect("passes do not overlap");
        let mut position = 0;
        let is_final = |result: &Result<R, Failure>| matches!(result, Err(Failure::Server(_)));
        let finished = pool::in_order(queries, self.workers, ask, is_final, |query, result| {
            let place = query.place();
            let result = match result {
                Ok(result) => Ok(result),
                Err(Failure::Request(refusal)) => {
                    if query.reports(&refusal) && reported.insert(position) {
                        self.report(place, &refusal);
                    }
                    Err(refusal)
                }
                Err(Failure::Server(cause)) => {
                    bail!("stopped at line {} of {}: {cause}", place.line, place.file)
                }
            };
            position += 1;
            terminal::advance(&self.progress);
            deliver(query, result)
        });
        self.progress.finish_and_clear();
        finished
    }

    /// Sends every query and keeps nothing. A result cannot be taken back, so a change of the server is the end.
    ///
    /// `advice` says how to go on after such a change.
    pub fn run_once<Q: Query<Response: Response>>(
        &self,
        queries: impl Feed<Q>,
        advice: &str,
        mut deliver: impl FnMut(Q, Result<Stamped<Q::Response>, String>) -> Result<()>,
    ) -> Result<()> {
        let send =
            |queries: &[Q]| -> Vec<Outcome<_>> { Q::send_first(&Vec::from_iter(queries), self.waiting()) };
        let mut first = HashMap::new();
        self.run(queries, send, |query, result| {
            if let Ok(source) = result.as_ref().map(Source::of)
                && !source
                    .accepts(first.entry(query.model().map(String::from)).or_insert_with(|| source.clone()))
            {
                let Place { file, line } = query.place();
                bail!("stopped at line {line} of {file}: the server's model or heads changed; {advice}");
            }
            deliver(query, result)
        })
    }
}
