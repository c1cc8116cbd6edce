//! What `fit` needs of the server: every record's features, and the model's own answers for a sample.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, anyhow, bail};
use gavel_protocol::Content;
use gavel_protocol::fitted::{self, Basis, FeaturesResponse, Floats, MAX_FEATURE_QUESTIONS};
use serde::{Deserialize, Serialize};

use super::lessons::{Item, Lesson};
use crate::answer::object;
use crate::journal::{Journal, Query};
use crate::labelled::{Case, Labelled};
use crate::server::{Body, Failure, Heads, Reply, Server};
use crate::source::{Response, Stamped};
use crate::sweep::Sweep;
use crate::terminal::{self, counted, note};

const CHANGED: &str = "the server's model, precision or heads changed during the fit";

pub struct Collector<'a> {
    server: &'a Server,
    labelled: &'a Labelled,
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

/// By the index of an entry, and of a question in its request.
pub type Features = HashMap<(usize, usize), Floats>;

/// A request for one record's features.
struct FeaturesQuery<'a> {
    collector: &'a Collector<'a>,
    entry: usize,
    case: &'a Case,
    questions: Vec<usize>,
}

/// A request for the model's own answer to one label's question.
struct UnfittedQuery<'a> {
    collector: &'a Collector<'a>,
    item: &'a Item<'a>,
}

impl<'a> Collector<'a> {
    /// Asks about an empty state first, so that a server that cannot be fitted is known at once.
    pub fn new(
        server: &'a Server,
        labelled: &'a Labelled,
        lesson: &Lesson,
        workers: usize,
        journal: &mut Journal<Kept>,
    ) -> Result<Self> {
        let body = features_body(server, &"".into(), [(lesson.question.id.as_str(), lesson.written)]);
        let no_bar = indicatif::ProgressBar::hidden();
        let probe = server.features(&body, |cause| terminal::show_wait(&no_bar, cause));
        let probe =
            probe.map_err(|failure| anyhow!("{}", failure.message())).context("cannot get features")?;
        let width = probe.response.features.first().map(|(_, features)| features.len());
        let width = width.filter(|&width| width > 0).context("the server sent no features; check --url")?;
        let basis = probe.response.basis.clone();
        journal.observe(&probe.map(Kept::from));
        Ok(Self { server, labelled, workers, basis, width })
    }

    /// Gets the features of every label, and counts the requests that were refused. Their records have none.
    pub fn features(&self, lessons: &[Lesson], journal: &mut Journal<Kept>) -> Result<(Features, usize)> {
        let queries = self.features_queries(lessons);
        let model = terminal::printable(&self.basis.model);
        note(format!("Reading {} with {model}.", counted(queries.len(), "row")));
        let is_sound =
            |vector: &Floats| vector.len() == self.width && vector.iter().all(|value| value.is_finite());
        let mut features = Features::new();
        let mut refused = 0;
        journal.gather(&queries, &Sweep::new(&self.labelled.name, self.workers), |query, outcome| {
            match outcome {
                Ok(Kept::Features(vectors))
                    if vectors.len() == query.questions.len() && vectors.iter().all(is_sound) =>
                {
                    let places = query.questions.iter().map(|&question| (query.entry, question));
                    features.extend(places.zip(vectors));
                }
                Ok(_) => {
                    bail!("the features for line {} are damaged; --fresh reads them again", query.line())
                }
                Err(_) => refused += 1,
            }
            Ok(())
        })?;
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
        let mut verdicts = Vec::new();
        // A refusal here is no fault of the record: a question may be too long only with its options.
        journal.gather(&queries, &Sweep::quiet(&self.labelled.name, self.workers), |query, outcome| {
            let Item { case, label, .. } = query.item;
            verdicts.push(outcome.and_then(|kept| match kept {
                Kept::Unfitted(reply) => Ok(case.question(*label).answer_in(&reply)?.pick() == label.option),
                Kept::Features(_) => Err("the kept answer is damaged".into()),
            }));
            Ok(())
        })?;
        // A head is judged against the model whose features it learned from.
        if journal.fingerprint() != fingerprint {
            return Err(journal.with_advice(anyhow!(CHANGED)));
        }
        Ok(verdicts)
    }

    /// Puts a record's questions together, so that its state is computed once.
    fn features_queries<'b>(&'b self, lessons: &[Lesson<'b>]) -> Vec<FeaturesQuery<'b>> {
        let mut by_entry = BTreeMap::new();
        for item in lessons.iter().flat_map(|lesson| &lesson.items) {
            by_entry.entry(item.entry).or_insert((item.case, Vec::new())).1.push(item.label.question);
        }
        let mut queries = Vec::new();
        for (entry, (case, questions)) in by_entry {
            let query =
                |chunk: &[usize]| FeaturesQuery { collector: self, entry, case, questions: chunk.into() };
            queries.extend(questions.chunks(MAX_FEATURE_QUESTIONS).map(query));
        }
        queries
    }

    /// Puts the basis before a request, since the kept response does not say what it came from.
    fn key(&self, request: &str) -> String {
        let Basis { digest, layout, precision, .. } = &self.basis;
        format!("{digest} {layout} {precision}\n{request}")
    }
}

impl FeaturesQuery<'_> {
    fn body(&self) -> String {
        let request = &self.case.request;
        let question =
            |&index: &usize| (request.questions[index].id.as_str(), request.written_question(index));
        features_body(self.collector.server, &self.case.state, self.questions.iter().map(question))
    }
}

impl Query for FeaturesQuery<'_> {
    type Response = Kept;

    fn line(&self) -> usize {
        self.collector.labelled.entries[self.entry].line
    }

    fn key(&self) -> Result<String, String> {
        Ok(self.collector.key(&self.body()))
    }

    fn send(&self, waiting: impl FnMut(&str)) -> Result<Stamped<Kept>, Failure> {
        let stamped = self.collector.server.features(&self.body(), waiting)?;
        if stamped.response.basis != self.collector.basis {
            return Err(Failure::Server(CHANGED.into()));
        }
        Ok(stamped.map(Kept::from))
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

    fn line(&self) -> usize {
        self.collector.labelled.entries[self.item.entry].line
    }

    fn key(&self) -> Result<String, String> {
        Ok(self.collector.key(&Heads::Bypassed.key(&self.body())))
    }

    fn send(&self, waiting: impl FnMut(&str)) -> Result<Stamped<Kept>, Failure> {
        let question = std::slice::from_ref(self.item.case.question(self.item.label));
        Ok(self
            .collector
            .server
            .answer(&self.body(), Heads::Bypassed, question, waiting)?
            .map(Kept::Unfitted))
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

/// Makes a request for the features of a state, in the form in which a served head will get it.
fn features_body<'a>(
    server: &Server,
    state: &Content,
    questions: impl IntoIterator<Item = (&'a str, &'a Content)>,
) -> String {
    let questions = questions.into_iter().map(|(id, question)| (id.to_owned(), question.clone())).collect();
    server.body(object([("state", fitted::plain(state).clone()), ("questions", Content::Object(questions))]))
}
