//! Which option a label names.

use anyhow::{Result, bail};
use gavel_protocol::{Content, QuestionType, excerpt};

use crate::answer::{Question, text};
use crate::sheet::formula;

/// What people and spreadsheets put in a cell that they have nothing for.
const PLACEHOLDERS: [&str; 7] = ["", "-", "–", "—", "n/a", "#n/a", "na"];

/// How the cells of one column name the options of its question.
#[derive(Clone, Copy)]
pub enum Spelling {
    Names,
    /// Numbers, of which this one is the first option.
    NumbersFrom(usize),
}

impl Spelling {
    /// Finds a column's spelling from all of its labels. `first` is what `--labels-from` gave.
    ///
    /// It fails if they are numbers and do not show where they begin, since a guess could shift every label.
    pub fn of(question: &Question, column: &str, cells: &[String], first: Option<usize>) -> Result<Self> {
        let options = &question.options;
        let numbers: Option<Vec<f64>> = cells.iter().map(|cell| number(cell)).collect();
        let Some(numbers) = numbers.filter(|numbers| is_worded(question) && !numbers.is_empty()) else {
            return Ok(Self::Names);
        };
        let count = options.len();
        match (first, numbers.contains(&0.0), numbers.contains(&(count as f64))) {
            (Some(first), ..) => Ok(Self::NumbersFrom(first)),
            (None, true, false) => Ok(Self::NumbersFrom(0)),
            (None, false, true) => Ok(Self::NumbersFrom(1)),
            (None, has_both, _) => bail!(
                "the labels in `{}` are numbers with {}, so they do not show whether `{}` is 0 or 1; give \
                 --labels-from 0 or --labels-from 1",
                excerpt(column),
                if has_both { format!("both a 0 and a {count}") } else { format!("no 0 and no {count}") },
                excerpt(&options[0])
            ),
        }
    }

    /// Gives the index of the option that a cell names.
    pub fn option(self, question: &Question, cell: &str) -> Result<usize, String> {
        let count = question.options.len();
        let (option, cause) = match self {
            Self::NumbersFrom(first) => (
                (0..count).find(|index| number(cell) == Some((first + index) as f64)),
                format!("the options are numbered {first} to {}", first + count - 1),
            ),
            // A name that looks like a formula keeps its mark when a CSV file is saved in another form.
            Self::Names => (
                named_option(question, cell).or_else(|| named_option(question, &formula::unescape(cell))),
                format!("not one of {}", excerpt(&question.options.join(", "))),
            ),
        };
        let is_stray_number = matches!(self, Self::Names) && is_worded(question) && number(cell).is_some();
        let advice =
            if is_stray_number { "; numbers count only if every label in the column is one" } else { "" };
        option.ok_or_else(|| problem(question, cell, &(cause + advice)))
    }
}

/// Reads a request's label: an option's name or its index from 0. One that could be either of two is refused.
pub fn of_json(question: &Question, label: &Content) -> Result<usize, String> {
    let options = &question.options;
    let spelled = text(label);
    let by_index = spelled.trim_end_matches(".0").parse().ok().filter(|&index: &usize| index < options.len());
    let by_name = named_option(question, &spelled);
    let problem = |cause: String| problem(question, &spelled, &cause);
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

fn problem(question: &Question, label: &str, cause: &str) -> String {
    format!("expected `{}` for `{}`: {cause}", excerpt(label), excerpt(&question.id))
}

fn named_option(question: &Question, label: &str) -> Option<usize> {
    match (question.kind, label.trim().to_lowercase().as_str()) {
        (QuestionType::Noul, "false" | "no" | "n" | "0" | "0.0") => Some(0),
        (QuestionType::Noul, "true" | "yes" | "y" | "1" | "1.0") => Some(1),
        _ => index_by_name(&question.options, label),
    }
}

/// Whether a cell says that the row has no label. It does not if an option has that name.
pub fn is_no_label(question: &Question, cell: &str) -> bool {
    cell.trim().is_empty() || (is_placeholder(cell) && index_by_name(&question.options, cell).is_none())
}

pub fn is_placeholder(cell: &str) -> bool {
    PLACEHOLDERS.contains(&cell.trim().to_lowercase().as_str())
}

/// Gives a name without what people vary as they type it: case, and spaces or hyphens for underscores.
pub fn loosely(name: &str) -> String {
    let name = name.trim().to_lowercase();
    // A sign at either end may be all that tells two options apart.
    let inner = |(at, c): (usize, char)| {
        if c == '_' || (c == '-' && at > 0 && at + 1 < name.len()) { ' ' } else { c }
    };
    Vec::from_iter(String::from_iter(name.char_indices().map(inner)).split_whitespace()).join(" ")
}

/// Finds the option with exactly this name, or else the only one that is spelt nearly so.
fn index_by_name(options: &[String], name: &str) -> Option<usize> {
    let only_alike = |simplify: fn(&str) -> String| {
        let name = simplify(name);
        let mut alike = (0..options.len()).filter(|&at| simplify(&options[at]) == name);
        alike.next().filter(|_| alike.next().is_none())
    };
    let exact = options.iter().position(|option| option == name);
    exact.or_else(|| only_alike(|text| text.trim().to_lowercase())).or_else(|| only_alike(loosely))
}

/// Whether no number names an option of this question. A noul's `0` and `1` do.
fn is_worded(question: &Question) -> bool {
    question.kind != QuestionType::Noul && question.options.iter().all(|name| number(name).is_none())
}

fn number(text: &str) -> Option<f64> {
    text.trim().parse().ok().filter(|number: &f64| number.is_finite())
}
