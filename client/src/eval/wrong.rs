//! `--wrong`: a file of the answers that are not their label, beside the text that they were about.

use std::collections::HashMap;

use anyhow::Result;
use gavel_protocol::Content;
use serde_json::{Map, Value};

use super::graded::Graded;
use crate::answer::text;
use crate::sheet::{Cell, Column, Form, Sheet, Sink};

const HEADER: [&str; 9] = [
    "line",
    "id",
    "question",
    "expected",
    "answer",
    "confidence",
    "probability",
    "expected_probability",
    "text",
];
const NUMBERS: [&str; 4] = ["line", "confidence", "probability", "expected_probability"];

/// Writes the mistakes, the most confident first, since those are often wrong labels. `states` are by their hash.
///
/// Gives the sink back, with a line and a message for each cell that could not be written.
pub fn write(
    mut sink: Sink,
    form: Form,
    mut mistakes: Vec<&Graded>,
    states: &HashMap<String, &Content>,
) -> Result<(Sink, Vec<(usize, String)>)> {
    mistakes.sort_by(|a, b| b.answer.confidence.total_cmp(&a.answer.confidence));
    let rows = mistakes.iter().map(|graded| (graded.line, cells(graded, states.get(&graded.state).copied())));
    let Form::Table(form) = form else {
        sink.put(rows.map(|(_, cells)| json_line(cells)).collect::<String>().as_bytes())?;
        return Ok((sink, Vec::new()));
    };
    let column = |name| Column { holds_numbers: NUMBERS.contains(&name), ..Column::of_text(name) };
    let mut sheet = Sheet::new(sink, form, &HEADER.map(column), None)?;
    let mut problems = Vec::new();
    for (line, cells) in rows {
        problems.extend(sheet.add_row(cells)?.into_iter().map(|problem| (line, problem)));
    }
    Ok((sheet.finish()?, problems))
}

fn cells(graded: &Graded, state: Option<&Content>) -> Vec<Cell> {
    vec![
        Cell::Number(graded.line as f64),
        graded.id.as_deref().unwrap_or_default().into(),
        graded.question.id.as_str().into(),
        graded.question.options[graded.expected].as_str().into(),
        graded.picked().into(),
        Cell::Number(graded.answer.confidence),
        Cell::Number(graded.answer.top_probability()),
        Cell::Number(graded.answer.probabilities[graded.expected]),
        Cell::Text(state.map(text).unwrap_or_default()),
    ]
}

fn json_line(cells: Vec<Cell>) -> String {
    let values = cells.into_iter().map(|cell| match cell {
        Cell::Text(text) => Value::from(text),
        Cell::Number(number) if number.fract() == 0.0 => Value::from(number as u64),
        Cell::Number(number) => Value::from(number),
    });
    format!("{}\n", Value::from(Map::from_iter(HEADER.map(String::from).into_iter().zip(values))))
}
