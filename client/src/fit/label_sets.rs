//! The labels of the files, sorted by the question that a head would answer, and checked before the model is asked.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use gavel_protocol::fitted::{self, QuestionKey, StateForms};
use gavel_protocol::{Content, Criteria, Style, excerpt};
use indexmap::IndexMap;

use crate::answer::{Question, text};
use crate::labelled::{Case, Entry, Label};
use crate::short_hash;
use crate::terminal::{counted, note};

/// With fewer labels than this, an option is answered poorly.
const ENOUGH_LABELS: usize = 5;
/// How many bad records, questions or options are named, before the rest are only counted.
const LISTED: usize = 20;

/// All that one head learns from.
pub struct LabelSet<'a> {
    /// It tells the set from the others, also after some have been left out.
    pub number: usize,
    pub question: &'a Question,
    /// The question as it was written.
    pub written: &'a Content,
    pub items: Vec<Item<'a>>,
    /// Texts that say what an option is about, each with its option. They count as examples on an embedding model.
    pub names: Vec<(Content, usize)>,
}

pub struct Item<'a> {
    /// An index into the entries.
    pub index: usize,
    pub entry: &'a Entry,
    pub case: &'a Case,
    /// The record's own form of the question, which may have another id and order of options.
    pub label: Label,
    /// An index into the options of the set's question.
    pub option: usize,
    /// The hash of the state, as the head reads it.
    pub state: String,
}

/// `entries` are those of each file in turn. It fails if any is bad, or if no question has labels to learn from.
pub fn gather(entries: &[Entry]) -> Result<Vec<LabelSet<'_>>> {
    let mut sets = IndexMap::<QuestionKey, LabelSet>::new();
    let mut keys = HashMap::new();
    let mut problems = Vec::new();
    for (index, entry) in entries.iter().enumerate() {
        let case = match &entry.case {
            Ok(case) => case,
            Err(problem) => {
                problems.push((entry, problem.clone()));
                continue;
            }
        };
        let state = hash_of(&case.state);
        for &label in &case.labels {
            let question = case.question(label);
            let written = case.request.written_question(label.question);
            let key = keys.entry((Arc::as_ptr(&case.request), label.question)).or_insert_with(|| {
                let parsed = fitted::parse_question(&question.id, written);
                let parsed = parsed.inspect_err(|error| problems.push((entry, error.to_string()))).ok()?;
                let key = QuestionKey::of(&parsed);
                let number = sets.len();
                let set = || LabelSet {
                    number,
                    question,
                    written,
                    items: Vec::new(),
                    names: names_in(&parsed.criteria),
                };
                sets.entry(key).or_insert_with(set);
                Some(key)
            });
            let Some(key) = key else { continue };
            let set = &mut sets[&*key];
            let option = set.question.same_option(question, label.option);
            set.items.push(Item { index, entry, case, label, option, state: state.clone() });
        }
    }
    for (Entry { file, line, .. }, problem) in problems.iter().take(LISTED) {
        note(format!("{file}, line {line}: {problem}"));
    }
    let rows = counted(problems.len(), "row");
    ensure!(
        problems.is_empty(),
        "{rows} cannot be used, so nothing was fitted; mend them, or empty their labels"
    );
    for set in sets.values_mut() {
        set.keep_latest_labels();
        set.warn_of_conflicts();
    }
    keep_learnable(sets.into_values().collect())
}

/// Gives the hash of a state, as a head reads it.
pub fn hash_of(state: &Content) -> String {
    short_hash(&fitted::plain(state).to_json(Style::Compact))
}

/// A noul's `yes` and `no` say nothing of what it asks, so it has only its descriptions.
fn names_in(criteria: &Criteria) -> Vec<(Content, usize)> {
    let by_option: Vec<Vec<String>> = match criteria {
        Criteria::Choice(options) => options
            .iter()
            .map(|(name, description)| vec![name.replace('_', " "), text(description)])
            .collect(),
        Criteria::Noul { no, yes } => [no, yes].map(|side| side.iter().map(text).collect()).into(),
        Criteria::Score(levels) => levels.iter().map(|level| vec![text(level)]).collect(),
    };
    let mut names = Vec::new();
    for (option, texts) in by_option.iter().enumerate() {
        let texts = texts.iter().map(|text| text.trim()).filter(|text| !text.is_empty());
        names.extend(texts.map(|text| (text.into(), option)));
    }
    names
}

/// Leaves out, with a warning, the questions that have too few labels. It fails if that is all of them.
pub fn keep_learnable(sets: Vec<LabelSet>) -> Result<Vec<LabelSet>> {
    let (learnable, others): (Vec<_>, Vec<_>) = sets.into_iter().partition(|set| set.obstacle().is_none());
    let obstacles: Vec<_> = others.iter().take(LISTED).filter_map(LabelSet::obstacle).collect();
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

impl LabelSet<'_> {
    /// Gives the forms of the states that the head learns from.
    pub fn state_forms(&self) -> StateForms {
        let mut forms = StateForms::default();
        for item in &self.items {
            forms.include(&item.case.state);
        }
        forms
    }

    /// By option, how many different states have it as their label.
    pub fn distinct_labels(&self) -> Vec<usize> {
        let distinct: HashSet<_> = self.items.iter().map(|item| (item.option, &item.state)).collect();
        let mut counts = vec![0; self.question.options.len()];
        for (option, _) in distinct {
            counts[option] += 1;
        }
        counts
    }

    /// Where several files label the same text, the last one counts.
    fn keep_latest_labels(&mut self) {
        let latest: HashMap<_, _> =
            self.items.iter().map(|item| (item.state.clone(), &item.entry.file)).collect();
        self.items.retain(|item| Arc::ptr_eq(latest[&item.state], &item.entry.file));
    }

    fn warn_of_conflicts(&self) {
        let mut first_of_text = HashMap::new();
        let mut conflicts = self.items.iter().filter_map(|item| {
            let first = *first_of_text.entry(&item.state).or_insert(item);
            (first.option != item.option).then_some((first, item))
        });
        let id = excerpt(&self.question.id);
        for (first, later) in conflicts.by_ref().take(LISTED) {
            let [was, is] = [first, later].map(|item| excerpt(&self.question.options[item.option]));
            note(format!(
                "warning: {}, lines {} and {}: the same text is labelled `{was}` and `{is}` for `{id}`; both count",
                first.entry.file, first.entry.line, later.entry.line
            ));
        }
        let more = conflicts.count();
        if more > 0 {
            note(format!("warning: `{id}` has {} of that kind", counted(more, "more row")));
        }
    }

    /// While one of an option's labels is held out, another or its name must be there to learn from.
    fn obstacle(&self) -> Option<String> {
        let counts = self.distinct_labels();
        let is_learnable = |&option: &usize| counts[option] >= if self.has_name(option) { 1 } else { 2 };
        if (0..counts.len()).filter(is_learnable).count() >= 2 {
            return None;
        }
        let labelled = self.named(&counts, |option| counts[option] > 0);
        Some(format!(
            "`{}` cannot be fitted: two options must each be the label of at least {}, and it has {}",
            excerpt(&self.question.id),
            if (0..counts.len()).all(|option| self.has_name(option)) {
                "one row"
            } else {
                "two different rows"
            },
            if labelled.is_empty() { "no labels".into() } else { format!("only {labelled}") }
        ))
    }

    pub fn warn_of_rare_options(&self) {
        let id = excerpt(&self.question.id);
        let counts = self.distinct_labels();
        let absent = self.named(&counts, |option| counts[option] == 0 && !self.has_name(option));
        if !absent.is_empty() {
            note(format!(
                "warning: `{id}` has options with no labels, which its head will never answer: {absent}"
            ));
        }
        let rare = self
            .named(&counts, |option| (1..ENOUGH_LABELS).contains(&counts[option]) && !self.has_name(option));
        if !rare.is_empty() {
            note(format!("warning: `{id}` has options with too few labels, under {ENOUGH_LABELS}: {rare}"));
        }
        let by_name = self.named(&counts, |option| counts[option] == 0 && self.has_name(option));
        if !by_name.is_empty() {
            note(format!(
                "`{id}` has options with no labels, which its head knows only by their words: {by_name}"
            ));
        }
    }

    fn has_name(&self, option: usize) -> bool {
        self.names.iter().any(|&(_, named)| named == option)
    }

    /// Lists the options that are wanted, each with its count.
    fn named(&self, counts: &[usize], is_wanted: impl Fn(usize) -> bool) -> String {
        let wanted =
            self.question.options.iter().zip(counts).enumerate().filter(|&(option, _)| is_wanted(option));
        let mut names: Vec<_> =
            wanted.map(|(_, (option, count))| format!("`{}` ({count})", excerpt(option))).collect();
        if names.len() > LISTED {
            let more = names.split_off(LISTED).len();
            names.push(format!("and {more} more"));
        }
        names.join(", ")
    }
}
