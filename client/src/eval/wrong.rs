//! `--wrong`: a file of the answers that are not their label, beside the text that they were about.

use std::collections::HashMap;
use std::path::Path;

use anyhow::Result;
use gavel_protocol::Content;
use serde_json::{Map, Value};

use super::graded::Graded;
use crate::answer::text;
use crate::sheet::{Cell, Form, Sheet, Sink};
use crate::terminal::{counted, note};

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

/// `states` are by the record's fingerprint. The most confident mistakes come first, since those are often wrong
/// labels. Gives whether every cell could be written.
pub fn write(path: &Path, answers: &[Graded], states: &HashMap<String, &Content>) -> Result<bool> {
    let mut wrong: Vec<_> = answers.iter().filter(|graded| !graded.is_right()).collect();
    wrong.sort_by(|a, b| b.answer.confidence.total_cmp(&a.answer.confidence));
    let rows = wrong.iter().map(|graded| (graded.line, cells(graded, states.get(&graded.state).copied())));
    let form = Form::named_by(path)?;
    let mut sink = Sink::create(Some(path))?;
    let header = HEADER.map(String::from).into();
    let mut is_whole = true;
    let sheet = match form {
        Form::Delimited(dialect) => Some(Sheet::delimited(sink, dialect, header)?),
        Form::Workbook => Some(Sheet::workbook(sink, header, wrong.len())?),
        Form::JsonLines => {
            sink.put(rows.clone().map(|(_, cells)| json_line(cells)).collect::<String>().as_bytes())?;
            None
        }
    };
    if let Some(mut sheet) = sheet {
        for (line, cells) in rows {
            for problem in sheet.add_row(cells)? {
                note(format!("{}, for line {line}: {problem}", path.display()));
                is_whole = false;
            }
        }
        sheet.finish()?;
    }
    note(format!("Wrote {} to {}.", counted(wrong.len(), "wrong answer"), path.display()));
    Ok(is_whole)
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
