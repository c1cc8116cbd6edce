//! What `fit` needs of the server: the features of every text, and the model's own answers for a sample.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, bail};
use gavel_protocol::Content;
use gavel_protocol::fitted::{Basis, FeaturesResponse, Floats, MAX_FEATURE_QUESTIONS};
use serde::{Deserialize, Serialize};

use super::label_sets::{Item, LabelSet};
use super::texts::{Role, Text};
use crate::answer::object;
use crate::features::{self, Asked};
use crate::journal::Journal;
use crate::query::{Outcome, Place, Query};
use crate::server::{Body, Failure, Heads, Reply, Server};
use crate::source::Response;
use crate::terminal::{self, counted, note};

const CHANGED: &str = "the server's model, precision or heads changed during the fit";

pub struct Collector<'a> {
    server: &'a Server,
    workers: usize,
    pub basis: Basis,
    width: usize,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kept {
    /// One for each question of the request.
    Features(Vec<Floats>),
    Unfitted(Reply),
}

/// By the number of a set and the role of a text. A text that the server refused has none.
pub type Features = HashMap<(usize, Role), Floats>;

/// A request for one text's features.
#[derive(Clone)]
struct FeaturesQuery<'a> {
    collector: &'a Collector<'a>,
    text: &'a Text<'a>,
    /// Some of the text's sets, each with its question.
    sets: &'a [(usize, Asked<'a>)],
}

/// A request for the model's own answer to one label's question.
#[derive(Clone)]
struct UnfittedQuery<'a> {
    collector: &'a Collector<'a>,
    item: &'a Item<'a>,
}

impl<'a> Collector<'a> {
    pub fn new(
        server: &'a Server,
        set: &LabelSet,
        workers: usize,
        journal: &mut Journal<Kept>,
    ) -> Result<Self> {
        let probe = features::probe(server, (&set.question.id, set.written))?;
        let width = probe.response.features.first().map(|(_, features)| features.len());
        let width = width.filter(|&width| width > 0).context("the server sent no features; check --url")?;
        let basis = probe.response.basis.clone();
        journal.observe(&probe.map(Kept::from));
        Ok(Self { server, workers, basis, width })
    }

    /// Gets the features of the texts, and counts the labelled rows that were refused.
    pub fn features(&self, texts: &[Text], journal: &mut Journal<Kept>) -> Result<(Features, usize)> {
        // A text's questions go together, so that it is computed once.
        let most = if features::is_embedding(&self.basis) { usize::MAX } else { MAX_FEATURE_QUESTIONS };
        let mut queries = Vec::new();
        for text in texts {
            queries.extend(text.sets.chunks(most).map(|sets| FeaturesQuery { collector: self, text, sets }));
        }
        note(format!(
            "Reading {} with {}.",
            counted(texts.len(), "text"),
            terminal::printable(&self.basis.model)
        ));
        let (outcomes, finished) = journal.collect(&queries, self.workers, |_, outcome| outcome);
        finished?;

        let is_sound = |vector: &Floats| vector.len() == self.width && vector.are_finite();
        let mut features = Features::new();
        let mut refused = 0;
        for (query, outcome) in queries.iter().zip(outcomes) {
            match outcome {
                Ok(Kept::Features(vectors))
                    if vectors.len() == query.questions().len() && vectors.iter().all(is_sound) =>
                {
                    let keys = query.sets.iter().map(|&(set, _)| (set, query.text.role));
                    features.extend(keys.zip(vectors.into_iter().cycle()));
                }
                _ if !query.text.role.is_labelled() => {}
                Ok(_) => bail!(
                    "the features for line {} are damaged; --fresh reads them again",
                    query.place().line
                ),
                Err(_) => refused += 1,
            }
        }
        Ok((features, refused))
    }

    /// Finds for each item whether the model's own answer is right, or why it gave none.
    pub fn unfitted(
        &self,
        items: &[&Item],
        journal: &mut Journal<Kept>,
    ) -> Result<Vec<Result<bool, String>>> {
        let queries = Vec::from_iter(items.iter().map(|item| UnfittedQuery { collector: self, item }));
        let fingerprint = journal.fingerprint();
        let (verdicts, finished) = journal.collect(&queries, self.workers, |query, outcome| {
            let Item { case, label, .. } = query.item;
            match outcome? {
                Kept::Unfitted(reply) => Ok(case.question(*label).answer_in(&reply)?.pick() == label.option),
                Kept::Features(_) => Err("the kept answer is damaged".into()),
            }
        });
        finished?;
        // A head is judged against the model whose features it learned from.
        if journal.fingerprint() != fingerprint {
            return Err(journal.with_advice(anyhow!(CHANGED)));
        }
        Ok(verdicts)
    }

    /// Puts the basis before a request, since the kept response does not say what it came from.
    fn key(&self, request: &str) -> String {
        let Basis { digest, layout, precision, .. } = &self.basis;
        format!("{digest} {layout} {precision}\n{request}")
    }
}

impl FeaturesQuery<'_> {
    fn questions(&self) -> Vec<Asked<'_>> {
        let needed = if features::is_embedding(&self.collector.basis) { 1 } else { self.sets.len() };
        self.sets[..needed].iter().map(|&(_, asked)| asked).collect()
    }

    fn body(&self) -> String {
        features::body(self.collector.server, self.text.state, &self.questions())
    }
}

impl Query for FeaturesQuery<'_> {
    type Response = Kept;

    fn place(&self) -> Place<'_> {
        self.text.place
    }

    fn key(&self) -> Result<String, String> {
        Ok(self.collector.key(&self.body()))
    }

    fn send(&self, waiting: impl FnMut(&str)) -> Outcome<Kept> {
        let stamped = self.collector.server.features(&self.body(), waiting)?;
        if stamped.response.basis != self.collector.basis {
            return Err(Failure::Server(CHANGED.into()));
        }
        Ok(stamped.map(Kept::from))
    }

    fn reports(&self, _refusal: &str) -> bool {
        !matches!(self.text.role, Role::Outsider(_))
    }
}

impl UnfittedQuery<'_> {
    fn body(&self) -> String {
        let Item { case, label, .. } = self.item;
        let mut fields = case.request.about(case.state.clone());
        let written = case.request.written_question(label.question).clone();
        fields.insert("questions".into(), Content::Object(object([(&case.question(*label).id, written)])));
        self.collector.server.body(fields)
    }
}

impl Query for UnfittedQuery<'_> {
    type Response = Kept;

    fn place(&self) -> Place<'_> {
        self.item.entry.place()
    }

    fn key(&self) -> Result<String, String> {
        Ok(self.collector.key(&Heads::Bypassed.key(&self.body())))
    }

    fn send(&self, waiting: impl FnMut(&str)) -> Outcome<Kept> {
        let question = std::slice::from_ref(self.item.case.question(self.item.label));
        Ok(self
            .collector
            .server
            .answer(&self.body(), Heads::Bypassed, question, waiting)?
            .map(Kept::Unfitted))
    }

    /// A refusal here is no fault of the record: a question may be too long only with its options.
    fn reports(&self, _refusal: &str) -> bool {
        false
    }
}

impl From<FeaturesResponse> for Kept {
    fn from(response: FeaturesResponse) -> Self {
        Self::Features(response.features.into_values().map(Floats::from_iter).collect())
    }
}

impl Response for Kept {
    /// The key holds the model, and no head has a part in these.
    fn body(&self) -> Option<&Body> {
        None
    }
}
