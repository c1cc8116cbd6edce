//! What a head expects of a question and a state.
//!
//! An unfitted answer can be far worse than the head's, and looks no different. So a request that was plainly
//! meant for a head and does not fit it is refused.

use std::borrow::Cow;
use std::collections::HashSet;

use super::key::{WordedOption, Wording};
use super::{QuestionKey, StateForms, UNFITTED_HEADER, states};
use crate::{Code, Content, Error, Question, QuestionType, excerpt, listed};

pub struct Expectation {
    /// The name and hash of the head's file.
    file: String,
    question: Question,
    wording: Wording,
    /// `None` takes any state as it is.
    states: Option<StateForms>,
}

impl Expectation {
    pub fn new(file: String, question: Question, states: Option<StateForms>) -> Self {
        Self { file, wording: Wording::of(&question), question, states }
    }

    pub fn file(&self) -> &str {
        &self.file
    }

    /// Any question with this key is answered by the head.
    pub fn key(&self) -> QuestionKey {
        QuestionKey::of(&self.question)
    }

    /// The instructions as they were fitted, white space and all. The head's prompt must hold these.
    pub fn instructions(&self) -> Option<&Content> {
        self.question.filled_instructions()
    }

    pub fn states(&self) -> Option<&StateForms> {
        self.states.as_ref()
    }

    /// Gives, for each of the head's logits, the index of its option in a question that has the head's key.
    pub fn order_in(&self, asked: &Question) -> Vec<usize> {
        let mut order = vec![0; self.wording.options.len()];
        for (own, asked) in self.wording.options.iter().zip(Wording::of(asked).options) {
            order[own.index] = asked.index;
        }
        order
    }

    /// Gives the state as the head's prompt must hold it, or refuses a state of another form.
    pub fn read_state<'a>(&self, state: &'a Content) -> Result<Cow<'a, Content>, Error> {
        let Some(forms) = &self.states else { return Ok(Cow::Borrowed(state)) };
        forms.arrange(state).ok_or_else(|| {
            not_fitted(format!(
                "state: is {}, and {} learned from {}; send the state in that form",
                states::describe(state),
                self.name(),
                forms.describe()
            ))
        })
    }

    /// Refuses a question that no head answers, if it shares two of this head's id, instructions and options.
    ///
    /// `field` is where the question stands in the request.
    pub fn refuse_near_miss(&self, asked: &Question, field: &str) -> Result<(), Error> {
        let kind = asked.criteria.question_type();
        if kind != self.question.criteria.question_type() {
            return Ok(());
        }
        let wording = Wording::of(asked);
        // Every noul has the same options, so two that both lack instructions have nothing in common.
        let instructions_say_nothing = kind == QuestionType::Noul && wording.instructions.is_empty();
        let shared = [
            asked.id == self.question.id,
            wording.instructions == self.wording.instructions && !instructions_say_nothing,
            share_options(&self.wording, &wording),
        ];
        if shared.into_iter().filter(|&is_shared| is_shared).count() < 2 {
            return Ok(());
        }
        Err(not_fitted(format!(
            "{field}: is nearly the question of {}, but {}; ask the question as it was fitted",
            self.name(),
            differences(&self.wording, &wording).join(", and ")
        )))
    }

    fn name(&self) -> String {
        format!("the head `{}` in {}", excerpt(&self.question.id), self.file)
    }
}

fn not_fitted(problem: String) -> Error {
    let remedies = format!(
        "make a new head with `gavel fit`, or send the header `{UNFITTED_HEADER}: true` for the model's own answer"
    );
    Error::new(Code::NotFitted, format!("{problem}, {remedies}"))
}

/// Options are shared when at least three quarters of the longer list's names are.
fn share_options(a: &Wording, b: &Wording) -> bool {
    let (a, b) = (names(a), names(b));
    4 * a.intersection(&b).count() >= 3 * a.len().max(b.len())
}

fn names(wording: &Wording) -> HashSet<&str> {
    wording.options.iter().map(|option| option.name.as_str()).collect()
}

/// The head's own words are never quoted beyond its options' names, which any of its answers shows.
fn differences(fitted: &Wording, asked: &Wording) -> Vec<String> {
    let is_in = |wording: &Wording, option: &WordedOption| {
        wording.options.iter().any(|other| other.name == option.name)
    };
    let is_reworded = |option: &WordedOption| {
        let mut fitted = fitted.options.iter();
        fitted.any(|other| other.name == option.name && other.description != option.description)
    };
    let added = asked.options.iter().filter(|option| !is_in(fitted, option));
    let missing = fitted.options.iter().filter(|option| !is_in(asked, option));
    let reworded = asked.options.iter().filter(|option| is_reworded(option));

    let mut differences = Vec::new();
    if fitted.instructions != asked.instructions {
        differences.push("its instructions differ".to_owned());
    }
    let mut add = |what: &str, options: Vec<&WordedOption>| {
        if !options.is_empty() {
            differences.push(format!("{what} {}", listed(options.iter().map(|option| &option.name))));
        }
    };
    add("it adds", added.collect());
    add("it lacks", missing.collect());
    add("it has another description of", reworded.collect());
    if differences.is_empty() {
        differences.push("its options differ in order or number".into());
    }
    differences
}
