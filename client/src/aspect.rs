//! The columns that `ask` gives each question in a table, and how to know them when the table is read again.

use gavel_protocol::QuestionType;
use indexmap::IndexSet;

use crate::answer::{Answer, Question};
use crate::sheet::Cell;

/// An added column gets this before its name, as often as it takes to find one that is free.
const PREFIX: &str = "gavel.";

#[derive(Clone, Copy)]
pub enum Aspect {
    Pick,
    Probability,
    Score,
    Yes,
    Confidence,
    Second,
    Fitted,
    Familiarity,
}

impl Aspect {
    /// Gives a question's columns, in their order.
    pub fn all_of(kind: QuestionType) -> Vec<Self> {
        let own: &[Self] = match kind {
            QuestionType::Noul => &[Self::Yes],
            QuestionType::Choice => &[Self::Confidence, Self::Second],
            QuestionType::Score => &[Self::Score, Self::Confidence, Self::Second],
        };
        [&[Self::Pick, Self::Probability], own, &[Self::Fitted, Self::Familiarity]].concat()
    }

    pub fn is_number(self) -> bool {
        !matches!(self, Self::Pick | Self::Second | Self::Fitted)
    }

    /// What follows the question's id in the column's name.
    pub fn ending(self) -> &'static str {
        match self {
            Self::Pick => "",
            Self::Probability => ".probability",
            Self::Score => ".score",
            Self::Yes => ".yes",
            Self::Confidence => ".confidence",
            Self::Second => ".second",
            Self::Fitted => ".fitted",
            Self::Familiarity => ".familiarity",
        }
    }

    pub fn cell(self, question: &Question, answer: &Answer) -> Cell {
        match self {
            Self::Pick => question.options[answer.pick()].as_str().into(),
            Self::Probability => Cell::Number(answer.top_probability()),
            Self::Score => Cell::Number(answer.mean_level()),
            Self::Yes => Cell::Number(answer.probabilities[1]),
            Self::Confidence => Cell::Number(answer.confidence),
            Self::Second => question.options[answer.runner_up()].as_str().into(),
            Self::Fitted => answer.fitted.as_deref().unwrap_or_default().into(),
            Self::Familiarity => answer.familiarity.map_or_else(Cell::empty, Cell::Number),
        }
    }
}

/// Gives `name` with as many prefixes as it takes to differ from every name that is `taken`.
pub fn free_name(mut name: String, taken: &IndexSet<String>) -> String {
    // DuckDB and Spark take names that differ only in case for one.
    while taken.iter().any(|other| other.to_lowercase() == name.to_lowercase()) {
        name.insert_str(0, PREFIX);
    }
    name
}

/// Whether `gavel ask` wrote a table with these columns.
pub fn has_answers(columns: &IndexSet<String>) -> bool {
    columns.iter().any(|column| holds_answers(columns, column))
}

/// Whether `ask` filled this column with its answers.
///
/// Each run adds one column of answers and one of each aspect. Where the answers are the more, the input had a
/// column of that name before, and that one has the fewest prefixes.
pub fn holds_answers(columns: &IndexSet<String>, column: &str) -> bool {
    let id = column.trim_start_matches(PREFIX);
    let runs_with = |aspect: Aspect| {
        let name = format!("{id}{}", aspect.ending());
        columns.iter().filter(|other| other.trim_start_matches(PREFIX).eq_ignore_ascii_case(&name)).count()
    };
    let signs = [Aspect::Probability, Aspect::Yes, Aspect::Confidence, Aspect::Second, Aspect::Fitted];
    let runs = signs.map(runs_with).into_iter().max().unwrap_or(0);
    let is_later = |other: &&String| {
        other.trim_start_matches(PREFIX).eq_ignore_ascii_case(id) && other.len() > column.len()
    };
    columns.iter().filter(is_later).count() < runs
}
