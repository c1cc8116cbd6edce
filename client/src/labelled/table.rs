//! A labelled table: the same questions for every record, and a column of labels for some of them.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use gavel_protocol::{Content, excerpt};

use super::label::{Spelling, is_no_label};
use super::tags::Tags;
use super::{Case, Entry, Label, LabelledArgs};
use crate::answer::{Question, field, text};
use crate::aspect::{has_answers, holds_answers};
use crate::input::{EMPTY, Input, Record};
use crate::request::Request;
use crate::terminal::{counted, note};

/// How each record becomes a case.
struct Reading {
    request: Arc<Request>,
    state_columns: Vec<String>,
    label_columns: Vec<LabelColumn>,
    tags: Option<Tags>,
    id_column: Option<String>,
}

struct LabelColumn {
    /// An index into the request's questions.
    question: usize,
    name: String,
    spelling: Spelling,
}

pub fn read(
    mut input: Input,
    request: Arc<Request>,
    args: &LabelledArgs,
    is_one_of_several: bool,
) -> Result<Vec<Entry>> {
    let records = input.read_all()?;
    let reading = Reading::new(&input, &records, request, args, is_one_of_several)?;
    if reading.state_columns.is_empty() {
        ensure!(
            !has_answers(&input.columns),
            "{} has columns from `gavel ask`, which would give the answers away; give --column NAME for the text",
            input.name
        );
        note("Each row is sent whole, without its labels; --column NAME would send only that.");
    }

    let mut entries = Vec::new();
    let (mut unlabelled, mut empty) = (Vec::new(), Vec::new());
    for record in records {
        match reading.case(&record) {
            Ok(None) => unlabelled.push(record.line),
            Err(problem) if problem == EMPTY => empty.push(record.line),
            case => entries.extend(case.transpose().map(|case| Entry {
                file: input.name.clone(),
                line: record.line,
                case,
            })),
        }
    }
    ensure!(!entries.is_empty(), "no row of {} has a label and a text", input.name);
    for (lines, lack) in [(unlabelled, "label"), (empty, "text")] {
        if let Some(first) = lines.first() {
            let rows = counted(lines.len(), "row");
            note(format!("{}: leaving out {rows} with no {lack}, the first at line {first}", input.name));
        }
    }
    Ok(entries)
}

/// Gives each labelled question's index and its column.
fn label_columns(
    input: &Input,
    request: &Request,
    flags: &[String],
    is_one_of_several: bool,
) -> Result<Vec<(usize, String)>> {
    let ids = || request.questions.iter().map(|question| question.id.as_str());
    let known = excerpt(&Vec::from_iter(ids()).join(", "));
    let mut columns: Vec<(usize, String)> = Vec::new();
    for flag in flags {
        // An id may itself hold `=`, so the flag is matched against the ids and not split.
        let matching = ids()
            .enumerate()
            .filter_map(|(index, id)| Some((index, flag.strip_prefix(id)?.strip_prefix('=')?)));
        let (question, column) = matching.min_by_key(|(_, column)| column.len()).with_context(|| {
            format!("--label {}: write QUESTION=COLUMN, where QUESTION is one of {known}", excerpt(flag))
        })?;
        let is_repeated = columns.iter().any(|(other, _)| *other == question);
        ensure!(!is_repeated, "--label: `{}` is given twice", excerpt(&request.questions[question].id));
        let id = &request.questions[question].id;
        let is_by_id =
            is_one_of_several && input.column_named(column).is_none() && input.column_named(id).is_some();
        columns.push((question, input.find_column("--label", if is_by_id { id } else { column })?));
    }
    if flags.is_empty() {
        for (question, id) in ids().enumerate().filter(|(_, id)| input.column_named(id).is_some()) {
            let column = input.find_column("the labels", id)?;
            ensure!(
                !holds_answers(&input.columns, &column),
                "`{column}` holds the answers of `gavel ask`, not labels; give --label {id}=COLUMN, or --label \
                 {id}={column} if you corrected them in place",
                id = excerpt(id),
                column = excerpt(&column)
            );
            columns.push((question, column));
        }
    }
    Ok(columns)
}

/// Gives a record's label in a column, if it has one.
fn label_in(record: &Record, column: &str, question: &Question) -> Option<String> {
    field(&record.content, column).map(text).filter(|cell| !is_no_label(question, cell))
}

impl Reading {
    fn new(
        input: &Input,
        records: &[Record],
        request: Arc<Request>,
        args: &LabelledArgs,
        is_one_of_several: bool,
    ) -> Result<Self> {
        let questions = &request.questions;
        let state_columns = match is_one_of_several {
            true => input.state_columns_or_state(&args.columns)?,
            false => input.state_columns(&args.columns)?,
        };
        let mut labelled = label_columns(input, &request, &args.labels, is_one_of_several)?;
        // A picked file has a column for each question, and none for tags.
        let has_tags = |column: &&String| {
            !is_one_of_several || labelled.is_empty() || input.column_named(column).is_some()
        };
        let tags = args
            .tags
            .as_ref()
            .filter(has_tags)
            .map(|column| Tags::new(input.find_column("--tags", column)?, questions));
        let mut tags = tags.transpose()?;
        if let Some(tags) = &mut tags {
            tags.note_unknown(&input.name, records);
            labelled.retain(|(_, name)| *name != tags.column);
            labelled.iter().for_each(|&(question, _)| tags.leave_out(question));
        }
        let ids = excerpt(&Vec::from_iter(questions.iter().map(|question| question.id.as_str())).join(", "));
        ensure!(
            !labelled.is_empty() || tags.is_some(),
            "no column is named as a question is ({ids}); give --label QUESTION=COLUMN, or --tags COLUMN"
        );
        let mut label_columns = Vec::new();
        for (question, name) in labelled {
            let cells = Vec::from_iter(
                records.iter().filter_map(|record| label_in(record, &name, &questions[question])),
            );
            let spelling =
                Spelling::of(&questions[question], &name, &cells, args.labels_from.map(usize::from))?;
            label_columns.push(LabelColumn { question, name, spelling });
        }
        let reading = Self {
            id_column: input.column_named("id").cloned(),
            request,
            state_columns,
            label_columns,
            tags,
        };
        if let Some(column) = reading.state_columns.iter().find(|column| reading.holds_labels(column)) {
            anyhow::bail!(
                "--column: `{}` holds the labels, so it would give the answer away",
                excerpt(column)
            );
        }
        Ok(reading)
    }

    fn holds_labels(&self, column: &str) -> bool {
        self.label_columns.iter().any(|labels| labels.name == column)
            || self.tags.as_ref().is_some_and(|tags| tags.column == column)
    }

    /// Gives `None` for a record that has no label.
    fn case(&self, record: &Record) -> Result<Option<Case>, String> {
        if let Some(problem) = &record.problem {
            return Err(problem.clone());
        }
        let mut cells = Vec::new();
        for column in &self.label_columns {
            record.cell(&column.name)?;
            cells.extend(
                label_in(record, &column.name, &self.request.questions[column.question])
                    .map(|cell| (column, cell)),
            );
        }
        if cells.is_empty() && self.tags.is_none() {
            return Ok(None);
        }
        let mut state = record.state(&self.state_columns)?;
        if let (Content::Object(cells), []) = (&mut state, &self.state_columns[..]) {
            cells.retain(|name, _| !self.holds_labels(name));
        }
        let mut labels = self.tags.as_ref().map_or(Ok(Vec::new()), |tags| tags.labels(record))?;
        for (&LabelColumn { question, spelling, .. }, cell) in cells {
            labels
                .push(Label { question, option: spelling.option(&self.request.questions[question], &cell)? });
        }
        let id = self.id_column.as_ref().and_then(|column| field(&record.content, column)).map(text);
        Ok(Some(Case { id, state, request: self.request.clone(), labels }))
    }
}
