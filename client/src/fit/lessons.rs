//! The labels of a file, sorted by the question that a head would answer, and checked before the model is asked.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use gavel_protocol::fitted::{self, QuestionKey, StateForms};
use gavel_protocol::{Content, Style, excerpt};
use indexmap::IndexMap;

use crate::answer::Question;
use crate::labelled::{Case, Label, Labelled};
use crate::short_hash;
use crate::terminal::{counted, note};

/// With fewer labels than this, an option is answered poorly.
const ENOUGH_LABELS: usize = 5;
/// How many bad records, questions or options are named, before the rest are only counted.
const LISTED: usize = 20;

/// All that one head learns from.
pub struct Lesson<'a> {
    pub question: &'a Question,
    /// The question as it was written.
    pub written: &'a Content,
    pub items: Vec<Item<'a>>,
}

pub struct Item<'a> {
    /// An index into the file's entries.
    pub entry: usize,
    pub case: &'a Case,
    /// The record's own form of the question, which may have another id and order of options.
    pub label: Label,
    /// An index into the options of the lesson's question.
    pub option: usize,
    /// The hash of the state, as the head reads it.
    pub state: String,
}

/// Fails if any record is bad, or if no question has labels to learn from.
pub fn gather(labelled: &Labelled) -> Result<Vec<Lesson<'_>>> {
    let mut lessons = IndexMap::<QuestionKey, Lesson>::new();
    let mut keys = HashMap::new();
    let mut problems = Vec::new();
    for (index, entry) in labelled.entries.iter().enumerate() {
        let case = match &entry.case {
            Ok(case) => case,
            Err(problem) => {
                problems.push((entry.line, problem.clone()));
                continue;
            }
        };
        let state = short_hash(&fitted::plain(&case.state).to_json(Style::Compact));
        for &label in &case.labels {
            let question = case.question(label);
            let written = case.request.written_question(label.question);
            let key = keys.entry((Arc::as_ptr(&case.request), label.question)).or_insert_with(|| {
                let parsed = fitted::parse_question(&question.id, written);
                parsed
                    .map(|parsed| QuestionKey::of(&parsed))
                    .inspect_err(|error| problems.push((entry.line, error.to_string())))
            });
            let Ok(key) = key else { continue };
            let lesson = lessons.entry(*key).or_insert(Lesson { question, written, items: Vec::new() });
            let option = lesson.question.same_option(question, label.option);
            lesson.items.push(Item { entry: index, case, label, option, state: state.clone() });
        }
    }
    for (line, problem) in problems.iter().take(LISTED) {
        note(format!("{}, line {line}: {problem}", labelled.name));
    }
    ensure!(
        problems.is_empty(),
        "{} of {} cannot be used, so nothing was fitted; mend them, or empty their labels",
        counted(problems.len(), "row"),
        labelled.name
    );
    keep_learnable(lessons.into_values().collect())
}

/// Leaves out, with a warning, the questions that have too few labels. It fails if that is all of them.
pub fn keep_learnable(lessons: Vec<Lesson>) -> Result<Vec<Lesson>> {
    let (learnable, others): (Vec<_>, Vec<_>) =
        lessons.into_iter().partition(|lesson| lesson.obstacle().is_none());
    let obstacles: Vec<_> = others.iter().take(LISTED).filter_map(Lesson::obstacle).collect();
    if learnable.is_empty() {
        bail!("{}", obstacles.join("\n"));
    }
    for obstacle in obstacles {
        note(format!("warning: {obstacle}"));
    }
    if others.len() > LISTED {
        note(format!("warning: nor can {}", counted(others.len() - LISTED, "other question")));
    }
    Ok(learnable)
}

impl Lesson<'_> {
    /// Gives the forms of the states that the head learns from.
    pub fn state_forms(&self) -> StateForms {
        let mut forms = StateForms::default();
        for item in &self.items {
            forms.include(&item.case.state);
        }
        forms
    }

    /// By option, how many different states have it as their label.
    fn distinct_labels(&self) -> Vec<usize> {
        let distinct: HashSet<_> = self.items.iter().map(|item| (item.option, &item.state)).collect();
        let mut counts = vec![0; self.question.options.len()];
        for (option, _) in distinct {
            counts[option] += 1;
        }
        counts
    }

    /// One label of an option must be there to learn from while another is held out.
    fn obstacle(&self) -> Option<String> {
        let counts = self.distinct_labels();
        if counts.iter().filter(|&&count| count >= 2).count() >= 2 {
            return None;
        }
        let labelled = self.named(&counts, |count| count > 0);
        Some(format!(
            "`{}` cannot be fitted: two options must each be the label of at least two different rows, and it has {}",
            excerpt(&self.question.id),
            if labelled.is_empty() { "no labels".into() } else { format!("only {labelled}") }
        ))
    }

    pub fn warn_of_rare_options(&self) {
        let id = excerpt(&self.question.id);
        let counts = self.distinct_labels();
        let absent = self.named(&counts, |count| count == 0);
        if !absent.is_empty() {
            note(format!(
                "warning: `{id}` has options with no labels, which its head will never answer: {absent}"
            ));
        }
        let rare = self.named(&counts, |count| (1..ENOUGH_LABELS).contains(&count));
        if !rare.is_empty() {
            note(format!("warning: `{id}` has options with too few labels, under {ENOUGH_LABELS}: {rare}"));
        }
    }

    /// The options whose count is wanted, each with that count.
    fn named(&self, counts: &[usize], is_wanted: impl Fn(usize) -> bool) -> String {
        let wanted = self.question.options.iter().zip(counts).filter(|&(_, &count)| is_wanted(count));
        let mut names: Vec<_> =
            wanted.map(|(option, count)| format!("`{}` ({count})", excerpt(option))).collect();
        if names.len() > LISTED {
            let more = names.split_off(LISTED).len();
            names.push(format!("and {more} more"));
        }
        names.join(", ")
    }
}
