//! The chosen rows, with the input's columns and an empty column for each question.

use anyhow::Result;
use gavel_protocol::{Content, Style, fitted};
use indexmap::{IndexMap, IndexSet};

use super::candidates::Candidate;
use crate::answer::{Question, text};
use crate::aspect::free_name;
use crate::destination::Draft;
use crate::input::{Input, Kind, STATE};
use crate::sheet::{Cell, Form, Sheet, Sink};
use crate::terminal::note;

type Row = IndexMap<String, Content>;

/// Gives the draft, and whether every cell fitted in it.
pub fn write(
    mut sink: Sink,
    form: Form,
    input: &Input,
    questions: &[Question],
    chosen: Vec<Candidate>,
) -> Result<(Draft, bool)> {
    let lines = Vec::from_iter(chosen.iter().map(|candidate| candidate.record.line));
    let rows = Vec::from_iter(chosen.into_iter().map(|candidate| row_of(candidate, input, form)));
    let mut columns: IndexSet<String> = rows.iter().flat_map(Row::keys).cloned().collect();
    for question in questions {
        // A column of that name that is empty here is where the labels belong.
        let is_filled =
            |column: &String| rows.iter().any(|row| row.get(column).is_some_and(|cell| !cell.is_blank()));
        let name = free_name(
            question.id.clone(),
            &columns.iter().filter(|column| is_filled(column)).cloned().collect(),
        );
        if name != question.id {
            let id = &question.id;
            note(format!(
                "`{id}` is filled already, so the labels go in `{name}`; fit with --label {id}={name}"
            ));
        }
        columns.insert(name);
    }

    let Form::Table(form) = form else {
        for mut row in rows {
            let cells = columns
                .iter()
                .map(|column| (column.clone(), row.swap_remove(column).unwrap_or(Content::Null)));
            sink.put((Content::Object(cells.collect()).to_json(Style::Line) + "\n").as_bytes())?;
        }
        return Ok((sink.into_draft(), true));
    };
    let mut sheet =
        Sheet::new(sink, form, &Vec::from_iter(columns.iter().map(|key| input.column(key))), None)?;
    let mut is_whole = true;
    for (row, line) in rows.iter().zip(lines) {
        let cells = columns.iter().map(|column| Cell::Text(row.get(column).map(text).unwrap_or_default()));
        for problem in sheet.add_row(cells.collect())? {
            note(format!("{}, line {line}: {problem}", input.name));
            is_whole = false;
        }
    }
    Ok((sheet.finish()?.into_draft(), is_whole))
}

/// A table's cell is text, so a logged state that is an object gets a column for each of its keys.
fn row_of(Candidate { record, state, .. }: Candidate, input: &Input, form: Form) -> Row {
    let Content::Object(mut row) = record.content else { return Row::from([(STATE.into(), state)]) };
    if matches!(input.kind(), Kind::DecisionLog) && form != Form::JsonLines {
        match fitted::plain(&state).clone() {
            Content::Object(fields) => {
                row.shift_remove(STATE);
                row.extend(fields);
            }
            plain => _ = row.insert(STATE.into(), plain),
        }
    }
    row
}
