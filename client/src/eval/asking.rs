//! Puts every labelled record to the server, and keeps the replies so that an interrupted run can go on.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use indexmap::IndexSet;
use serde_json::Value;

use super::graded::Graded;
use super::run::{Failed, Findings};
use crate::fingerprint;
use crate::journal::Journal;
use crate::labelled::{Case, Entry, Labelled};
use crate::server::{Failure, Reply, Server};
use crate::sweep::Sweep;

pub struct Asking<'a> {
    server: &'a Server,
    /// What `/health` said before the run.
    health: Option<Value>,
    journal: Option<Journal<Reply>>,
}

impl<'a> Asking<'a> {
    /// The journal lies beside `save`, or else in the user's cache.
    pub fn new(server: &'a Server, file: &Path, save: Option<&Path>, start_afresh: bool) -> Result<Self> {
        let mut asking = Self { server, health: server.health(), journal: None };
        asking.journal = match save {
            Some(save) => Some(Journal::open("eval", save, start_afresh)?),
            // Nobody asked for this one, so a run goes on without it, and never trusts a server that may have changed.
            None if asking.served_fingerprint().is_empty() => None,
            None => place_in_cache(server, file)
                .and_then(|place| Journal::open("eval", &place, start_afresh).ok()),
        };
        Ok(asking)
    }

    /// Gives what was found, and the failure that cut the run short if one did.
    pub fn run(&mut self, labelled: &Labelled, workers: usize) -> (Findings, Result<()>) {
        let body_of = |case: &Case| self.server.body(case.request.about(case.state.clone()));
        // Replies from before a change of model or heads are not reused.
        let key_of = |body: &str| format!("{}\n{body}", self.served_fingerprint());
        if let Some(journal) = &self.journal {
            journal.announce(
                labelled.entries.iter().flat_map(|entry| &entry.case).map(|case| key_of(&body_of(case))),
            );
        }
        let sweep = Sweep::new(&labelled.name, labelled.entries.len());
        let ask = |entry: &Entry| {
            let case = entry.case.as_ref().map_err(|problem| Failure::Request(problem.clone()))?;
            let body = body_of(case);
            let graded: Vec<_> = case.labels.iter().map(|&label| case.question(label).clone()).collect();
            let send = || self.server.answer(&body, &graded, sweep.waiting());
            let reply = match &self.journal {
                Some(journal) => journal.recall_or(&key_of(&body), send)?,
                None => send()?,
            };
            Ok((Graded::all(entry.line, case, &reply).map_err(Failure::Request)?, reply.model().to_owned()))
        };
        let mut findings = Findings { records: labelled.entries.len(), ..Findings::default() };
        let mut models = IndexSet::new();
        let mut finished = sweep.run(
            &labelled.entries,
            workers,
            |entry| entry.line,
            ask,
            |entry, outcome| {
                match outcome {
                    Ok((graded, model)) => {
                        findings.answers.extend(graded);
                        models.insert(model);
                    }
                    Err(error) => findings.failed.push(Failed { line: entry.line, error }),
                }
                Ok(())
            },
        );
        findings.model = Vec::from_iter(models).join(", ");
        if let Some(health) = self.server.health().or(self.health.take()) {
            findings.read_health(&health);
        }
        if self.journal.is_some() {
            finished = finished.map_err(|error| anyhow!("{error:#}\nRun the same command again to resume."));
        }
        (findings, finished)
    }

    /// Call once nothing can be lost any more.
    pub fn forget(self) -> Result<()> {
        self.journal.map_or(Ok(()), Journal::remove)
    }

    /// It is empty for a server that has none.
    fn served_fingerprint(&self) -> &str {
        self.health.as_ref().and_then(|health| health["fingerprint"].as_str()).unwrap_or_default()
    }
}

fn place_in_cache(server: &Server, file: &Path) -> Option<PathBuf> {
    let folder = dirs::cache_dir()?.join("gavel");
    std::fs::create_dir_all(&folder).ok()?;
    let run = format!("{}\n{}", server.address(), std::path::absolute(file).ok()?.display());
    Some(folder.join(format!("eval-{}", fingerprint(&run))))
}
