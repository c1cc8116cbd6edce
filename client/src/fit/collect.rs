//! What `fit` needs of the server: every record's features, and the model's own answers for a sample.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use gavel_protocol::Content;
use gavel_protocol::fitted::{Basis, Floats, MAX_FEATURE_QUESTIONS};
use serde::{Deserialize, Serialize};

use super::lessons::{Item, Lesson};
use crate::answer::object;
use crate::journal::Journal;
use crate::labelled::{Case, Labelled};
use crate::server::{Failure, Reply, Server};
use crate::sweep::Sweep;
use crate::terminal::{self, counted, note};

pub struct Collector<'a> {
    server: &'a Server,
    labelled: &'a Labelled,
    workers: usize,
    pub basis: Basis,
    width: usize,
    pub journal: Journal<Kept>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kept {
    /// One for each question of the request.
    Features(Vec<Floats>),
    Unfitted(Reply),
}

/// By the index of an entry, and of a question in its request.
pub type Features = HashMap<(usize, usize), Floats>;

/// One request for features.
struct Errand<'a> {
    entry: usize,
    case: &'a Case,
    questions: Vec<usize>,
}

impl<'a> Collector<'a> {
    /// Asks about an empty state first, so that a server that cannot be fitted is known at once.
    pub fn new(
        server: &'a Server,
        labelled: &'a Labelled,
        lesson: &Lesson,
        workers: usize,
        output: &Path,
        start_afresh: bool,
    ) -> Result<Self> {
        let body = features_body(server, "".into(), [(lesson.question.id.as_str(), lesson.written)]);
        let no_bar = indicatif::ProgressBar::hidden();
        let probe = server.features(&body, |cause| terminal::show_wait(&no_bar, cause));
        let probe =
            probe.map_err(|failure| anyhow!("{}", failure.message())).context("cannot get features")?;
        let width = probe.features.first().map(|(_, features)| features.len()).filter(|&width| width > 0);
        let width = width.context("the server sent no features; check --url")?;
        let journal = Journal::open("fit", output, start_afresh)?;
        Ok(Self { server, labelled, workers, basis: probe.basis, width, journal })
    }

    /// Also gives how many requests the server refused. Their records have no features.
    pub fn features(&self, lessons: &[Lesson]) -> Result<(Features, usize)> {
        let errands = errands(lessons);
        self.journal.announce(errands.iter().map(|errand| self.key(&self.body_of(errand))));
        note(format!(
            "Reading {} with {}.",
            counted(errands.len(), "row"),
            terminal::printable(&self.basis.model)
        ));
        let sweep = Sweep::new(&self.labelled.name, errands.len());
        let ask = |errand: &Errand| {
            let body = self.body_of(errand);
            let send = || {
                let response = self.server.features(&body, sweep.waiting())?;
                if response.basis != self.basis {
                    return Err(Failure::Server("the server's model or precision has changed".into()));
                }
                Ok(Kept::Features(response.features.into_values().map(Floats::from_iter).collect()))
            };
            let is_sound =
                |vector: &Floats| vector.len() == self.width && vector.iter().all(|value| value.is_finite());
            match self.journal.recall_or(&self.key(&body), send)? {
                Kept::Features(vectors)
                    if vectors.len() == errand.questions.len() && vectors.iter().all(is_sound) =>
                {
                    Ok(vectors)
                }
                _ => Err(Failure::Server("these features are damaged; --overwrite starts afresh".into())),
            }
        };
        let mut features = Features::new();
        let mut refused = 0;
        sweep.run(
            &errands,
            self.workers,
            |errand| self.line_of(errand.entry),
            ask,
            |errand, outcome| {
                refused += usize::from(outcome.is_err());
                let places = errand.questions.iter().map(|&question| (errand.entry, question));
                features.extend(places.zip(outcome.unwrap_or_default()));
                Ok(())
            },
        )?;
        Ok((features, refused))
    }

    /// For each item, whether the model's own answer is right, or why it gave none.
    pub fn unfitted(&self, items: &[&Item]) -> Result<Vec<Result<bool, String>>> {
        let sweep = Sweep::new(&self.labelled.name, items.len());
        let ask = |item: &&Item| {
            let question = item.case.question(item.label);
            let mut fields = item.case.request.about(item.case.state.clone());
            let written = item.case.request.written_question(item.label.question);
            fields.insert("questions".into(), Content::Object(object([(&question.id, written.clone())])));
            let body = self.server.body(fields);
            let send = || self.server.answer_unfitted(&body, sweep.waiting()).map(Kept::Unfitted);
            // A refusal here is no fault of the record: a question may be too long only with its options.
            match self.journal.recall_or(&self.key(&format!("unfitted {body}")), send) {
                Ok(Kept::Unfitted(reply)) => {
                    Ok(question.answer_in(&reply).and_then(|answer| match answer.fitted {
                        None => Ok(answer.pick() == item.label.option),
                        Some(_) => Err("the server answered with a fitted head all the same".into()),
                    }))
                }
                Ok(Kept::Features(_)) => Ok(Err("the kept answer is damaged".into())),
                Err(Failure::Request(refusal)) => Ok(Err(refusal)),
                Err(failure) => Err(failure),
            }
        };
        let mut verdicts = Vec::new();
        sweep.run(
            items,
            self.workers,
            |item| self.line_of(item.entry),
            ask,
            |_, verdict| {
                verdicts.push(verdict.flatten());
                Ok(())
            },
        )?;
        Ok(verdicts)
    }

    fn line_of(&self, entry: usize) -> usize {
        self.labelled.entries[entry].line
    }

    /// What another model or precision gave is never reused.
    fn key(&self, body: &str) -> String {
        let Basis { digest, layout, precision, .. } = &self.basis;
        format!("{digest} {layout} {precision}\n{body}")
    }

    fn body_of(&self, errand: &Errand) -> String {
        let request = &errand.case.request;
        let question =
            |&index: &usize| (request.questions[index].id.as_str(), request.written_question(index));
        features_body(self.server, errand.case.state.clone(), errand.questions.iter().map(question))
    }
}

/// A record's questions go together, so that its state is computed once.
fn errands<'a>(lessons: &[Lesson<'a>]) -> Vec<Errand<'a>> {
    let mut by_entry = BTreeMap::new();
    for item in lessons.iter().flat_map(|lesson| &lesson.items) {
        by_entry.entry(item.entry).or_insert((item.case, Vec::new())).1.push(item.label.question);
    }
    let mut errands = Vec::new();
    for (entry, (case, questions)) in by_entry {
        errands.extend(questions.chunks(MAX_FEATURE_QUESTIONS).map(|chunk| Errand {
            entry,
            case,
            questions: chunk.into(),
        }));
    }
    errands
}

fn features_body<'a>(
    server: &Server,
    state: Content,
    questions: impl IntoIterator<Item = (&'a str, &'a Content)>,
) -> String {
    let questions = questions.into_iter().map(|(id, question)| (id.to_owned(), question.clone())).collect();
    server.body(object([("state", state), ("questions", Content::Object(questions))]))
}
