//! One pass over a run's queries. Each is answered from the resume file if it can be, and otherwise asked.

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Receiver;
use super::file::ResumeFile;
use crate::pool::Feed;
use crate::query::Query;
use crate::server::Failure;
use crate::short_hash;
use crate::source::{Response, Source, Stamped};
use crate::sweep::Sweep;

pub struct Pass<'a> {
    pub file: &'a ResumeFile,
    /// What the server was when the pass began, if that is known. Kept responses must be from there.
    pub source: Option<Source>,
    /// The hash of a request that has just been refused, and the refusal.
    pub refused: Option<(String, String)>,
}

#[derive(Default)]
pub struct Tally {
    pub from_earlier_run: usize,
    /// The responses that came before the server last changed.
    pub stale: usize,
}

enum Found<R> {
    /// With its place in the file.
    Kept(R, u64),
    New(Stamped<R>),
}

impl Pass<'_> {
    /// Runs the pass, and keeps `present` at the source of the latest response.
    ///
    /// After a change of the server the receiver gets nothing more, but the rest is still asked and kept, so that
    /// the next pass has little to ask. Places before `earlier_run_end` were written by an earlier run.
    pub fn run<Q: Query<Response: Response + Serialize + DeserializeOwned>>(
        &self,
        queries: impl Feed<Q>,
        sweep: &Sweep,
        receiver: &mut impl Receiver<Q>,
        present: &mut Option<Source>,
        earlier_run_end: u64,
    ) -> Result<Tally> {
        let mut tally = Tally::default();
        let mut answered = 0;
        let mut has_changed = false;
        sweep.run(
            queries,
            |queries| self.answer(queries, sweep),
            |query, found| {
                let outcome = found.map(|found| match found {
                    Found::Kept(response, place) => {
                        tally.from_earlier_run += usize::from(place < earlier_run_end);
                        tally.stale += usize::from(has_changed);
                        response
                    }
                    Found::New(stamped) => {
                        let source = Source::of(&stamped);
                        if present.as_ref().is_none_or(|present| !source.accepts(present)) {
                            has_changed |= present.replace(source).is_some();
                            // Even with nothing answered yet, responses that were looked up ahead are stale.
                            tally.stale = answered.max(usize::from(has_changed));
                        }
                        stamped.response
                    }
                });
                answered += usize::from(outcome.is_ok());
                if has_changed { Ok(()) } else { receiver.take(query, outcome) }
            },
        )?;
        Ok(tally)
    }

    /// Answers the queries in order, up to a failure of the whole server.
    fn answer<Q: Query<Response: Response + Serialize + DeserializeOwned>>(
        &self,
        queries: &[Q],
        sweep: &Sweep,
    ) -> Vec<Result<Found<Q::Response>, Failure>> {
        let mut results = Vec::new();
        // The position and the hash of each query that has no result yet.
        let mut unknown = Vec::new();
        for (position, query) in queries.iter().enumerate() {
            let result = query.key().and_then(|key| {
                let hash = short_hash(&key);
                match &self.refused {
                    Some((refused, refusal)) if *refused == hash => Err(refusal.clone()),
                    _ => Ok(self.recall(&key, &hash).or_else(|| {
                        unknown.push((position, hash));
                        None
                    })),
                }
            });
            results.push(result.map_err(Failure::Request).transpose());
        }
        let mut unknown = &unknown[..];
        while !unknown.is_empty() {
            let asked = Vec::from_iter(unknown.iter().map(|&(position, _)| &queries[position]));
            let mut outcomes = Q::send_first(&asked, sweep.waiting());
            let answered = unknown.iter().zip(&outcomes);
            let responses =
                answered.filter_map(|((_, hash), outcome)| Some((hash.as_str(), outcome.as_ref().ok()?)));
            if let Err(error) = self.file.add_responses(responses) {
                outcomes = vec![Err(Failure::Server(format!("cannot write the resume file: {error}")))];
            }
            let is_final = outcomes.iter().any(|outcome| matches!(outcome, Err(Failure::Server(_))));
            let (sent, rest) = unknown.split_at(outcomes.len());
            for (&(position, _), outcome) in sent.iter().zip(outcomes) {
                results[position] = Some(outcome.map(Found::New));
            }
            unknown = if is_final { &[] } else { rest };
        }
        results.into_iter().map_while(|result| result).collect()
    }

    /// Gives the kept response to a request, if it is still good.
    fn recall<R: Response + DeserializeOwned>(&self, key: &str, hash: &str) -> Option<Found<R>> {
        let source = self.source.as_ref().filter(|_| self.file.has_indexed_responses())?;
        // Version 1 of eval's file hashed the fingerprint together with the request.
        let of_version_1 =
            || short_hash(&format!("{}\n{key}", source.fingerprint.as_deref().unwrap_or_default()));
        let (kept, place) = self.file.response(hash).or_else(|| self.file.response(&of_version_1()))?;
        source.accepts(&Source::of(&kept)).then_some(Found::Kept(kept.response, place))
    }
}
