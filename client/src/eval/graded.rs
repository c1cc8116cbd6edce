//! An answer beside its label.

use gavel_protocol::{Content, Style};
use serde::{Deserialize, Serialize};

use crate::answer::{Answer, Question};
use crate::labelled::{Case, Label};
use crate::server::Reply;
use crate::short_hash;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Graded {
    pub line: usize,
    pub id: Option<String>,
    /// The hash of the state. It finds this record in another run, wherever the record has moved.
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

impl Graded {
    /// One for each label of the record at `line`.
    pub fn all(line: usize, case: &Case, reply: &Reply) -> Result<Vec<Self>, String> {
        let state = hash_of(&case.state);
        let grade = |&label: &Label| {
            Ok(Self {
                line,
                id: case.id.clone(),
                state: state.clone(),
                question: case.question(label).clone(),
                expected: label.option,
                answer: case.question(label).answer_in(reply)?,
                latency_ms: reply.latency.as_secs_f64() * 1e3,
            })
        };
        case.labels.iter().map(grade).collect()
    }

    pub fn is_right(&self) -> bool {
        self.answer.pick() == self.expected
    }

    pub fn picked(&self) -> &str {
        &self.question.options[self.answer.pick()]
    }

    /// Splits the records in two by their state, so that one state's questions are never on both sides.
    pub fn is_held_out(&self) -> bool {
        // The hash is in hex, so half of all states begin with one of 8 to f.
        self.state.starts_with(|digit| digit >= '8')
    }
}

pub fn hash_of(state: &Content) -> String {
    short_hash(&state.to_json(Style::Compact))
}
