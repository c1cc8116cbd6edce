//! Gets a response to each request of a run, all from one source, and keeps them until the run is over.
//!
//! A response is found by the hash of its request, so records may be mended, added or moved between runs. Only a
//! new response shows what the server is now: `/health` may be hidden, or out of date by the next request.

mod file;

use std::collections::HashMap;
use std::marker::PhantomData;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};

use anyhow::{Context, Error, Result, anyhow, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::file::ResumeFile;
use crate::destination::{Destination, Draft};
use crate::server::Failure;
use crate::short_hash;
use crate::source::{Response, Source, Stamped};
use crate::sweep::Sweep;
use crate::terminal::{counted, note};

/// A change of the server costs one more pass, or two if old and new answers overlap. This allows for a few
/// changes, and ends a run against replicas that disagree.
const MAX_PASSES: usize = 6;

pub struct Journal<R> {
    file: Mutex<ResumeFile>,
    /// The source of the latest response.
    present: Option<Source>,
    /// Whether the user has yet to hear what became of an earlier run's responses.
    is_resuming: bool,
    fresh: bool,
    response: PhantomData<fn() -> R>,
}

/// A request that a command sends for a record.
pub trait Query: Sync {
    type Response;

    /// The record's line.
    fn line(&self) -> usize;
    /// All that makes this request differ from another, or why the record has no request.
    fn key(&self) -> Result<String, String>;
    /// Sends the request. It calls `waiting` with the cause before it tries again.
    fn send(&self, waiting: impl FnMut(&str)) -> Result<Stamped<Self::Response>, Failure>;
}

/// Why a query has no response, by its index.
type Refusals = HashMap<usize, String>;

impl<R: Response + Serialize + DeserializeOwned> Journal<R> {
    /// Opens the journal of the `command`, such as `ask`, that writes `output`.
    pub fn open(command: &str, output: &Path, fresh: bool) -> Result<Self> {
        Ok(Self::of(ResumeFile::open(command, &path_beside(output), fresh)?, fresh))
    }

    /// Makes a journal that no later run can use.
    pub fn nameless() -> Result<Self> {
        Ok(Self::of(ResumeFile::nameless()?, false))
    }

    fn of(file: ResumeFile, fresh: bool) -> Self {
        Self {
            is_resuming: file.has_responses(),
            file: file.into(),
            present: None,
            fresh,
            response: PhantomData,
        }
    }

    /// Asks what has no good response yet, and then hands `deliver` each query's outcome in order.
    ///
    /// If the server fails, `deliver` gets only the outcomes that there are, and the failure is returned.
    pub fn gather<Q: Query<Response = R>>(
        &mut self,
        queries: &[Q],
        sweep: &Sweep,
        mut deliver: impl FnMut(&Q, Result<R, String>) -> Result<()>,
    ) -> Result<()> {
        let mut refusals = Refusals::new();
        let finished = self.complete(queries, sweep, &mut refusals);
        for (index, query) in queries.iter().enumerate() {
            match self.recall(query).map(Ok).or_else(|| refusals.remove(&index).map(Err)) {
                Some(outcome) => deliver(query, outcome)?,
                None if finished.is_ok() => bail!("cannot read the kept answer for line {}", query.line()),
                None => {}
            }
        }
        finished.map_err(|error| self.with_advice(error))
    }

    /// Takes a response that was not kept as the latest news of the server.
    pub fn observe(&mut self, stamped: &Stamped<R>) {
        self.present = Some(Source::of(stamped));
    }

    /// The fingerprint of the responses that were last gathered.
    pub fn fingerprint(&self) -> Option<String> {
        self.present.as_ref()?.fingerprint.clone()
    }

    /// Gives how many answers a file has, if it is exactly as this unfinished run left it.
    pub fn answered_in(&self, output: &Destination) -> Option<usize> {
        self.file().output(output.digest()?)
    }

    /// Records a draft before it takes a file's place, so that the next run knows that file for its own.
    pub fn record_output(&self, draft: &Draft, answered: usize) -> Result<()> {
        let recorded = self.file().add_output(&draft.digest(), answered);
        recorded.with_context(|| format!("cannot write {}", self.name()))
    }

    /// Adds to an error how to go on from it, if anything was kept.
    pub fn with_advice(&self, error: Error) -> Error {
        let file = self.file();
        if file.path().is_none() || !file.has_responses() {
            return error;
        }
        anyhow!("{error:#}\nRun the same command again{} to resume.", self.without_fresh())
    }

    /// What advice to run a command again must add, so that it does not discard the responses.
    pub fn without_fresh(&self) -> &'static str {
        if self.fresh { " without --fresh" } else { "" }
    }

    /// The file, as messages give it.
    pub fn name(&self) -> String {
        self.file().path().map_or("a temporary file".into(), |path| path.display().to_string())
    }

    /// Deletes the file. Call this once nothing can be lost any more.
    pub fn remove(self) -> Result<()> {
        self.file.into_inner().expect("a write does not panic").remove()
    }

    /// Asks until each query has been refused, or has a response from the server as it now is.
    fn complete<Q: Query<Response = R>>(
        &mut self,
        queries: &[Q],
        sweep: &Sweep,
        refusals: &mut Refusals,
    ) -> Result<()> {
        let mut probed = None;
        if self.is_resuming && self.present.is_none() {
            probed = self.probe(queries, sweep, refusals)?;
        }
        let mut pending = self.pending(queries, refusals);
        if std::mem::take(&mut self.is_resuming) {
            self.announce(queries.len() - pending.len() - refusals.len() - probed.iter().len());
        }
        for _ in 0..MAX_PASSES {
            self.ask(queries, &pending, sweep, refusals)?;
            let stale = self.pending(queries, refusals).len();
            if stale == 0 {
                return Ok(());
            }
            note(format!(
                "The server's model or heads changed; asking again about {}.",
                counted(stale, "row")
            ));
            // What the earlier server refused, this one may answer.
            refusals.retain(|&index, _| queries[index].key().is_err());
            pending = self.pending(queries, refusals);
        }
        bail!("the server's model or heads keep changing; if it has replicas, give them the same ones")
    }

    /// Asks one query after another until a response shows what the server is, and gives that query's index.
    ///
    /// Those with no kept response go first, since they must be asked anyway.
    fn probe<Q: Query<Response = R>>(
        &mut self,
        queries: &[Q],
        sweep: &Sweep,
        refusals: &mut Refusals,
    ) -> Result<Option<usize>> {
        let is_kept = |query: &Q| query.key().is_ok_and(|key| self.file().has_response(&short_hash(&key)));
        let mut order = Vec::from_iter(0..queries.len());
        order.sort_by_cached_key(|&index| is_kept(&queries[index]));
        for index in order {
            self.ask(queries, &[index], sweep, refusals)?;
            if self.present.is_some() {
                return Ok(Some(index));
            }
        }
        Ok(None)
    }

    fn pending<Q: Query<Response = R>>(&self, queries: &[Q], refusals: &Refusals) -> Vec<usize> {
        let is_pending =
            |index: &usize| !refusals.contains_key(index) && self.recall(&queries[*index]).is_none();
        (0..queries.len()).filter(is_pending).collect()
    }

    /// Sends the queries with these indices, and keeps each response as it arrives.
    fn ask<Q: Query<Response = R>>(
        &mut self,
        queries: &[Q],
        indices: &[usize],
        sweep: &Sweep,
        refusals: &mut Refusals,
    ) -> Result<()> {
        let send = |&index: &usize| {
            let request = short_hash(&queries[index].key().map_err(Failure::Request)?);
            let stamped = queries[index].send(sweep.waiting())?;
            let kept = self.file().add_response(request, &stamped);
            kept.map_err(|error| Failure::Server(format!("cannot write {}: {error}", self.name())))?;
            Ok(Source::of(&stamped))
        };
        let mut latest = None;
        let line_of = |&index: &usize| queries[index].line();
        let finished = sweep.run(indices, line_of, send, |&index, outcome| {
            match outcome {
                Ok(source) => latest = Some(source),
                Err(refusal) => _ = refusals.insert(index, refusal),
            }
            Ok(())
        });
        self.present = latest.or(self.present.take());
        finished
    }

    /// Gives the kept response to a query, if it is still good.
    fn recall(&self, query: &impl Query<Response = R>) -> Option<R> {
        let present = self.present.as_ref()?;
        let key = query.key().ok()?;
        let find = |key: &str| self.file().response(&short_hash(key));
        // Version 1 of eval's file hashed the fingerprint together with the request.
        let fingerprint = present.fingerprint.as_deref().unwrap_or_default();
        let kept: Stamped<R> = find(&key).or_else(|| find(&format!("{fingerprint}\n{key}")))?;
        present.accepts(&Source::of(&kept)).then_some(kept.response)
    }

    fn announce(&self, reused: usize) {
        let name = self.name();
        note(match reused {
            0 => format!("Starting afresh: the answers in {name} are for other requests, models or heads."),
            _ => format!("Resuming with {} from {name}.", counted(reused, "answer")),
        });
    }

    fn file(&self) -> MutexGuard<'_, ResumeFile> {
        self.file.lock().expect("a write does not panic")
    }
}

pub fn path_beside(output: &Path) -> PathBuf {
    output.with_added_extension("resume")
}
