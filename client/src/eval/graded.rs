//! One labelled record: the request to send, and the right option for each labelled question.

use gavel_protocol::{Content, QuestionType, Style, excerpt};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use crate::answer::{Answer, Question, field, object, text};
use crate::fingerprint;
use crate::input::Record;
use crate::server::Reply;

/// The id given to the question of a record that has only `question`.
const SOLE_QUESTION: &str = "decision";

pub struct Case {
    pub request: IndexMap<String, Content>,
    line: usize,
    id: Option<String>,
    /// Each question that has a label, with the index of its right option.
    labelled: Vec<(Question, usize)>,
}

/// An answer beside its label.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Graded {
    pub line: usize,
    pub id: Option<String>,
    /// The fingerprint of the state. It finds this record in another run, wherever the record has moved.
    pub state: String,
    #[serde(flatten)]
    pub question: Question,
    /// An index into the question's options.
    pub expected: usize,
    #[serde(flatten)]
    pub answer: Answer,
    /// How long the whole request took, with all its questions.
    pub latency_ms: f64,
}

impl Case {
    pub fn new(record: &Record) -> Result<Self, String> {
        if let Some(problem) = &record.problem {
            return Err(problem.clone());
        }
        let get = |name| field(&record.content, name).cloned();
        let required = |name| get(name).ok_or_else(|| format!("the row has no `{name}`"));
        let state = required("state")?;
        let expected = required("expected")?;
        let (questions, expected) = match (get("question"), expected) {
            (Some(question), expected) if get("questions").is_none() => {
                (Content::Object(object([(SOLE_QUESTION, question)])), object([(SOLE_QUESTION, expected)]))
            }
            (_, Content::Object(expected)) => (required("questions")?, expected),
            _ => return Err("`expected` must be an object of labels by question id".into()),
        };
        let asked = Question::all(&questions)?;
        let mut labelled = Vec::new();
        for (id, label) in expected.iter().filter(|(_, label)| **label != Content::Null) {
            let question = asked.iter().find(|question| question.id == *id);
            let question = question.ok_or_else(|| format!("expected.{}: no such question", excerpt(id)))?;
            labelled.push((question.clone(), option_index(question, label)?));
        }
        if labelled.is_empty() {
            return Err("`expected` labels no question".into());
        }
        let mut request = object([("state", state), ("questions", questions)]);
        if let Some(orderings) = get("orderings") {
            request.insert("orderings".to_owned(), orderings);
        }
        Ok(Self { request, line: record.line, id: get("id").as_ref().map(text), labelled })
    }

    pub fn grade(&self, reply: &Reply) -> Result<Vec<Graded>, String> {
        let state = fingerprint(&self.request["state"].to_json(Style::Compact));
        let grade = |(question, expected): &(Question, usize)| {
            Ok(Graded {
                line: self.line,
                id: self.id.clone(),
                state: state.clone(),
                question: question.clone(),
                expected: *expected,
                answer: question.answer_in(reply)?,
                latency_ms: reply.latency.as_secs_f64() * 1e3,
            })
        };
        self.labelled.iter().map(grade).collect()
    }
}

impl Graded {
    pub fn is_right(&self) -> bool {
        self.answer.pick() == self.expected
    }

    pub fn picked(&self) -> &str {
        &self.question.options[self.answer.pick()]
    }

    /// Splits the records in two by their state, so that one state's questions are never on both sides.
    pub fn is_held_out(&self) -> bool {
        // The fingerprint is in hex, so half of all states begin with one of 8 to f.
        self.state.starts_with(|digit| digit >= '8')
    }
}

/// A label is an option's name or its index from 0. One that could be either of two options is refused.
fn option_index(question: &Question, label: &Content) -> Result<usize, String> {
    let options = &question.options;
    let spelled = text(label);
    let by_index = spelled.trim_end_matches(".0").parse().ok().filter(|&index: &usize| index < options.len());
    let by_name = match (question.kind, spelled.trim().to_lowercase().as_str()) {
        (QuestionType::Noul, "false" | "no") => Some(0),
        (QuestionType::Noul, "true" | "yes") => Some(1),
        _ => index_by_name(options, &spelled),
    };
    let problem =
        |problem| format!("expected `{}` for `{}`: {problem}", excerpt(&spelled), excerpt(&question.id));
    // A label in the form that answers use is never ambiguous: a string for a choice, a number for a score.
    match (question.kind, label, by_name, by_index) {
        (QuestionType::Choice, Content::String(_), Some(index), _) => Ok(index),
        (QuestionType::Score, Content::Number(_), _, Some(index)) => Ok(index),
        (QuestionType::Score, Content::Number(_), _, None) => {
            Err(problem(format!("levels are numbered 0 to {}", options.len() - 1)))
        }
        (.., Some(named), Some(indexed)) if named != indexed => Err(problem(
            "one option's name and another's index; give a choice's name as a string, a level's index as a number".into(),
        )),
        _ => by_name.or(by_index).ok_or_else(|| {
            let names = excerpt(&options.join(", "));
            let last = options.len() - 1;
            problem(format!("not one of {names}, or an index from 0 to {last}"))
        }),
    }
}

/// Finds the option with exactly this name, or else the only one that matches apart from case and padding.
fn index_by_name(options: &[String], name: &str) -> Option<usize> {
    if let Some(index) = options.iter().position(|option| option == name) {
        return Some(index);
    }
    let loosely = |text: &str| text.trim().to_lowercase();
    let alike: Vec<_> = (0..options.len()).filter(|&at| loosely(&options[at]) == loosely(name)).collect();
    match alike[..] {
        [only] => Some(only),
        _ => None,
    }
}
