//! One request for each record of a file, under a progress bar, with each failure reported by its line.

use anyhow::{Result, bail};
use indicatif::ProgressBar;

use crate::server::Failure;
use crate::{pool, terminal};

pub struct Sweep<'a> {
    file: &'a str,
    progress: ProgressBar,
}

impl<'a> Sweep<'a> {
    pub fn new(file: &'a str, records: usize) -> Self {
        Self { file, progress: terminal::progress(records) }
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
        workers: usize,
        line_of: impl Fn(&T) -> usize,
        ask: impl Fn(&T) -> Result<R, Failure> + Sync,
        mut deliver: impl FnMut(&T, Result<R, String>) -> Result<()>,
    ) -> Result<()> {
        let finished = pool::in_order(items, workers, ask, |item, outcome| {
            let line = line_of(item);
            match outcome {
                Ok(result) => deliver(item, Ok(result))?,
                Err(Failure::Request(error)) => {
                    self.report(line, &error);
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
