//! One request for each record of a file, under a progress bar, with each failure reported by its line.

use anyhow::{Result, bail};
use indicatif::ProgressBar;

use crate::server::Failure;
use crate::{pool, terminal};

pub struct Sweep<'a> {
    file: &'a str,
    workers: usize,
    reports_refusals: bool,
    progress: ProgressBar,
}

impl<'a> Sweep<'a> {
    pub fn new(file: &'a str, workers: usize) -> Self {
        Self { file, workers, reports_refusals: true, progress: terminal::progress() }
    }

    /// Makes a sweep that leaves it to the caller to report refusals.
    pub fn quiet(file: &'a str, workers: usize) -> Self {
        Self { reports_refusals: false, ..Self::new(file, workers) }
    }

    /// What a request calls with the cause, before it is tried again.
    pub fn waiting(&self) -> impl FnMut(&str) {
        |cause| terminal::show_wait(&self.progress, cause)
    }

    /// Takes the bar away while `write` runs.
    pub fn suspend<R>(&self, write: impl FnOnce() -> R) -> R {
        self.progress.suspend(write)
    }

    pub fn report(&self, line: usize, problem: &str) {
        self.suspend(|| terminal::note(format!("{}, line {line}: {problem}", self.file)));
    }

    /// Hands `deliver` each item's result in order. It stops at a failure of the whole server.
    pub fn run<T: Sync, R: Send>(
        &self,
        items: &[T],
        line_of: impl Fn(&T) -> usize,
        ask: impl Fn(&T) -> Result<R, Failure> + Sync,
        mut deliver: impl FnMut(&T, Result<R, String>) -> Result<()>,
    ) -> Result<()> {
        self.progress.set_length(items.len() as u64);
        self.progress.reset();
        let finished = pool::in_order(items, self.workers, ask, |item, outcome| {
            let line = line_of(item);
            match outcome {
                Ok(result) => deliver(item, Ok(result))?,
                Err(Failure::Request(error)) => {
                    if self.reports_refusals {
                        self.report(line, &error);
                    }
                    deliver(item, Err(error))?;
                }
                Err(Failure::Server(cause)) => bail!("stopped at line {line} of {}: {cause}", self.file),
            }
            self.progress.set_message("");
            self.progress.inc(1);
            Ok(())
        });
        self.progress.finish_and_clear();
        finished
    }
}
