//! Gets a response to each request of a run, all from one source, and keeps them until the run is over.
//!
//! A response is found by the hash of its request, so records may be mended, added or moved between runs. Only a
//! new response shows what the server is now: `/health` may be hidden, or out of date by the next request.

mod file;
mod pass;

use std::marker::PhantomData;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, anyhow, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::file::ResumeFile;
use self::pass::Pass;
use crate::destination::{Destination, Draft};
use crate::pool::{Feed, feed_of};
use crate::query::{Place, Query};
use crate::server::Failure;
use crate::short_hash;
use crate::source::{Response, Source, Stamped};
use crate::sweep::Sweep;
use crate::terminal::{counted, note};

/// A change of the server costs one more pass, or two if old and new answers overlap. This allows for a few
/// changes, and ends a run against replicas that disagree.
const MAX_PASSES: usize = 6;

pub struct Journal<R> {
    file: ResumeFile,
    /// The source of the latest response.
    present: Option<Source>,
    /// Whether the user has yet to hear what became of an earlier run's responses.
    is_resuming: bool,
    fresh: bool,
    response: PhantomData<fn() -> R>,
}

/// Takes the outcomes of a run, in order.
pub trait Receiver<Q: Query> {
    /// Forgets what it has taken. This comes before the first outcome, and again if the server changes.
    fn begin(&mut self) -> Result<()>;

    fn take(&mut self, query: Q, outcome: Result<Q::Response, String>) -> Result<()>;
}

/// Keeps in memory what a function makes of each outcome.
struct Collecting<F, T>(F, Vec<T>);

impl<Q: Query, F: FnMut(Q, Result<Q::Response, String>) -> T, T> Receiver<Q> for Collecting<F, T> {
    fn begin(&mut self) -> Result<()> {
        self.1.clear();
        Ok(())
    }

    fn take(&mut self, query: Q, outcome: Result<Q::Response, String>) -> Result<()> {
        self.1.push(self.0(query, outcome));
        Ok(())
    }
}

impl<R: Response + Send + Serialize + DeserializeOwned> Journal<R> {
    /// Opens the journal of the `command`, such as `ask`, that writes `output`.
    pub fn open(command: &str, output: &Path, fresh: bool) -> Result<Self> {
        Ok(Self::of(ResumeFile::open(command, &path_beside(output), fresh)?, fresh))
    }

    /// Makes a journal that no later run can use.
    pub fn nameless() -> Result<Self> {
        Ok(Self::of(ResumeFile::nameless()?, false))
    }

    fn of(file: ResumeFile, fresh: bool) -> Self {
        Self { is_resuming: file.has_responses(), file, present: None, fresh, response: PhantomData }
    }

    /// Gives `receiver` each query's outcome, and asks only what has no good response yet.
    ///
    /// `queries` begins a pass over them, of which there are several if the server changes meanwhile.
    pub fn gather<Q: Query<Response = R>, F: Feed<Q>>(
        &mut self,
        queries: impl Fn() -> F,
        sweep: &Sweep,
        receiver: &mut impl Receiver<Q>,
    ) -> Result<()> {
        self.complete(queries, sweep, receiver).map_err(|error| self.with_advice(error))
    }

    /// The same for queries in memory. If the server fails, it gives the outcomes up to there, and the failure.
    pub fn collect<Q: Query<Response = R> + Clone + Sync, T>(
        &mut self,
        queries: &[Q],
        workers: usize,
        keep: impl FnMut(Q, Result<R, String>) -> T,
    ) -> (Vec<T>, Result<()>) {
        let mut collecting = Collecting(keep, Vec::new());
        let finished =
            self.gather(|| feed_of(queries), &Sweep::new(Some(queries.len()), workers), &mut collecting);
        (collecting.1, finished)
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
        self.file.output(output.digest()?)
    }

    /// Records a draft before it takes a file's place, so that the next run knows that file for its own.
    pub fn record_output(&mut self, draft: &Draft, answered: usize) -> Result<()> {
        let recorded = self.file.add_output(&draft.digest(), answered);
        recorded.with_context(|| format!("cannot write {}", self.name()))
    }

    /// Adds to an error how to go on from it, if anything was kept.
    pub fn with_advice(&self, error: Error) -> Error {
        if self.file.path().is_none() || !self.file.has_responses() {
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
        self.file.path().map_or("a temporary file".into(), |path| path.display().to_string())
    }

    /// Deletes the file. Call this once nothing can be lost any more.
    pub fn remove(self) -> Result<()> {
        self.file.remove()
    }

    /// Makes passes until one has all its responses from the server as it now is.
    fn complete<Q: Query<Response = R>, F: Feed<Q>>(
        &mut self,
        queries: impl Fn() -> F,
        sweep: &Sweep,
        receiver: &mut impl Receiver<Q>,
    ) -> Result<()> {
        let earlier_run_end = self.file.indexed_length();
        let mut refused = None;
        if self.is_resuming {
            note(format!("Resuming from {}.", self.name()));
            if self.present.is_none() {
                refused = self.probe(queries(), sweep)?;
            }
        }
        for _ in 0..MAX_PASSES {
            self.file.update_index().with_context(|| format!("cannot read {}", self.name()))?;
            receiver.begin()?;
            let pass = Pass { file: &self.file, source: self.present.clone(), refused: refused.take() };
            let tally = pass.run(queries(), sweep, receiver, &mut self.present, earlier_run_end)?;
            if tally.stale == 0 {
                self.announce(tally.from_earlier_run);
                return Ok(());
            }
            note(format!(
                "The server's model or heads changed; asking again about {}.",
                counted(tally.stale, "row")
            ));
        }
        bail!("the server's model or heads keep changing; if it has replicas, give them the same ones")
    }

    /// Sends one query, or two if that is refused, to see what the server is now.
    ///
    /// The first with no kept response goes first, since it must be asked anyway. If it is refused, this gives its
    /// hash and the refusal.
    fn probe<Q: Query<Response = R>>(
        &mut self,
        mut queries: impl Feed<Q>,
        sweep: &Sweep,
    ) -> Result<Option<(String, String)>> {
        let (mut first_new, mut first_kept) = (None, None);
        while (first_new.is_none() || first_kept.is_none())
            && let Some(group) = queries(usize::MAX)?
        {
            for query in group {
                let Ok(hash) = query.key().map(|key| short_hash(&key)) else { continue };
                let first = if self.file.has_response(&hash) { &mut first_kept } else { &mut first_new };
                first.get_or_insert((hash, query));
            }
        }
        let mut refused = None;
        for (hash, query) in first_new.into_iter().chain(first_kept) {
            match query.send(sweep.waiting()) {
                Ok(stamped) => {
                    let kept = self.file.add_responses([(hash.as_str(), &stamped)].into_iter());
                    kept.with_context(|| format!("cannot write {}", self.name()))?;
                    self.observe(&stamped);
                    break;
                }
                Err(Failure::Request(refusal)) => _ = refused.get_or_insert((hash, refusal)),
                Err(Failure::Server(cause)) => {
                    let Place { file, line } = query.place();
                    bail!("stopped at line {line} of {file}: {cause}");
                }
            }
        }
        Ok(refused)
    }

    fn announce(&mut self, reused: usize) {
        if std::mem::take(&mut self.is_resuming) {
            note(match reused {
                0 => "Its answers were for other requests, models or heads, so none was used.".into(),
                _ => format!("It supplied {}.", counted(reused, "answer")),
            });
        }
    }
}

pub fn path_beside(output: &Path) -> PathBuf {
    output.with_added_extension("resume")
}
