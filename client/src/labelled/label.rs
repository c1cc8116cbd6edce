//! Which option a label names.

use gavel_protocol::{Content, QuestionType, excerpt};

use crate::answer::{Question, text};

/// A table's cell is always text, so a name wins. It can be an index only where no name is a number.
pub fn of_cell(question: &Question, cell: &str) -> Result<usize, String> {
    if let Some(index) = named_option(question, cell) {
        return Ok(index);
    }
    if question.options.iter().any(|name| name.trim().parse::<f64>().is_ok()) {
        return Err(problem(
            question,
            cell,
            &format!("not one of {}", excerpt(&question.options.join(", "))),
        ));
    }
    of_json(question, &cell.into())
}

/// A label is an option's name or its index from 0. One that could be either of two options is refused.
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
        (QuestionType::Noul, "false" | "no" | "n") => Some(0),
        (QuestionType::Noul, "true" | "yes" | "y") => Some(1),
        _ => index_by_name(&question.options, label),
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
