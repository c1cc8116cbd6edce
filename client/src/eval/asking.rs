//! Puts every labelled record to the server, and keeps the replies so that an interrupted run can go on.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;

use super::graded::Graded;
use super::run::{Failed, Findings};
use crate::journal::Journal;
use crate::labelled::{Case, Entry};
use crate::query::{Outcome, Place, Query};
use crate::server::{Failure, HeadsOfRun, Reply, Server};
use crate::short_hash;

#[derive(Clone)]
struct EntryQuery<'a> {
    server: &'a Server,
    heads: &'a HeadsOfRun,
    entry: &'a Entry,
}

/// Opens the journal beside `save`, or else in the user's cache.
pub fn open_journal(
    server: &Server,
    file: &Path,
    save: Option<&Path>,
    fresh: bool,
) -> Result<Journal<Reply>> {
    if let Some(save) = save {
        return Journal::open("eval", save, fresh);
    }
    // Nobody asked for this one, so it is kept only where a fingerprint can vouch for it, and may fail to open.
    let has_fingerprint = server.health().is_some_and(|health| health.get("fingerprint").is_some());
    let place = has_fingerprint.then(|| place_in_cache(server, file)).flatten();
    place.and_then(|place| Journal::open("eval", &place, fresh).ok()).map_or_else(Journal::nameless, Ok)
}

/// Asks and grades every record. Gives what was found, and the failure that cut the run short if one did.
pub fn run(
    server: &Server,
    journal: &mut Journal<Reply>,
    entries: &[Entry],
    unfitted: bool,
    workers: usize,
) -> (Findings, Result<()>) {
    let cases = Vec::from_iter(entries.iter().flat_map(|entry| &entry.case));
    let asks_alike = cases.windows(2).all(|pair| Arc::ptr_eq(&pair[0].request, &pair[1].request));
    let heads = &HeadsOfRun::new(unfitted, cases.iter().filter(|_| asks_alike).map(|case| &case.state));
    let queries = Vec::from_iter(entries.iter().map(|entry| EntryQuery { server, heads, entry }));
    let mut findings = Findings { records: entries.len(), ..Findings::default() };
    let (outcomes, finished) = journal.collect(&queries, workers, |query, outcome| {
        let line = query.entry.line;
        let graded = outcome.and_then(|reply| {
            findings.model = reply.model().into();
            Graded::all(line, query.case()?, &reply)
        });
        graded.map_err(|error| Failed { line, error })
    });
    for outcome in outcomes {
        match outcome {
            Ok(graded) => findings.answers.extend(graded),
            Err(failed) => findings.failed.push(failed),
        }
    }
    findings.fingerprint = journal.fingerprint();
    if let Some(health) = server.health() {
        findings.read_health(&health);
    }
    (findings, finished)
}

impl EntryQuery<'_> {
    fn case(&self) -> Result<&Case, String> {
        self.entry.case.as_ref().map_err(String::clone)
    }

    fn body(&self, case: &Case) -> String {
        self.server.body(case.request.about(case.state.clone()))
    }
}

impl Query for EntryQuery<'_> {
    type Response = Reply;

    fn place(&self) -> Place<'_> {
        self.entry.place()
    }

    fn key(&self) -> Result<String, String> {
        let case = self.case()?;
        Ok(self.heads.for_state(&case.state).key(&self.body(case)))
    }

    fn send(&self, waiting: impl FnMut(&str)) -> Outcome<Reply> {
        let case = self.case().map_err(Failure::Request)?;
        let graded = Vec::from_iter(case.labels.iter().map(|&label| case.question(label).clone()));
        self.server.answer(&self.body(case), self.heads.for_state(&case.state), &graded, waiting)
    }
}

fn place_in_cache(server: &Server, file: &Path) -> Option<PathBuf> {
    let folder = dirs::cache_dir()?.join("gavel");
    std::fs::create_dir_all(&folder).ok()?;
    let run = format!("{}\n{}", server.address(), std::path::absolute(file).ok()?.display());
    Some(folder.join(format!("eval-{}", short_hash(&run))))
}
