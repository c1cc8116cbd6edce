//! A labelled table: the same questions for every record, and a column of labels for some of them.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use gavel_protocol::{Content, excerpt};

use super::label::Spelling;
use super::{Case, Entry, Label, Labelled, LabelledArgs};
use crate::answer::{field, text};
use crate::aspect::holds_answers;
use crate::input::{Record, RecordFile};
use crate::request::Request;
use crate::terminal::{counted, note};

/// How each record becomes a case.
struct Reading<'a> {
    request: Arc<Request>,
    state_columns: Vec<&'a str>,
    label_columns: Vec<LabelColumn<'a>>,
    id_column: Option<&'a str>,
}

struct LabelColumn<'a> {
    /// An index into the request's questions.
    question: usize,
    name: &'a str,
    spelling: Spelling,
}

pub fn read(path: &Path, questions: &Path, args: &LabelledArgs) -> Result<Labelled> {
    let request = Arc::new(Request::of_file(questions)?);
    let file = RecordFile::read(path, &args.reading)?;
    let spelled = |(question, name)| {
        let cells = Vec::from_iter(file.records.iter().filter_map(|record| label_in(record, name)));
        let first = args.labels_from.map(usize::from);
        let spelling = Spelling::of(&request.questions[question], name, &cells, first)?;
        Ok(LabelColumn { question, name, spelling })
    };
    let reading = Reading {
        label_columns: label_columns(&file, &request, &args.labels)?
            .into_iter()
            .map(spelled)
            .collect::<Result<_>>()?,
        state_columns: file.state_columns(&args.columns)?,
        id_column: file.find_column("", "id").ok(),
        request,
    };
    for LabelColumn { name: column, .. } in &reading.label_columns {
        let is_in_state = reading.state_columns.contains(column);
        ensure!(
            !is_in_state,
            "--column: `{}` holds the labels, so it would give the answer away",
            excerpt(column)
        );
    }
    if args.columns.is_empty() {
        ensure!(
            !file.has_answers(),
            "{} has columns from `gavel ask`, which would give the answers away; give --column NAME for the text",
            file.name
        );
        note("Each row is sent whole, without its labels; --column NAME would send only that.");
    }

    let (labelled, unlabelled): (Vec<_>, Vec<_>) =
        file.records.iter().partition(|record| record.problem.is_some() || reading.has_label(record));
    ensure!(!labelled.is_empty(), "no row of {} has a label", file.name);
    if let Some(first) = unlabelled.first() {
        let rows = counted(unlabelled.len(), "row");
        note(format!("{}: leaving out {rows} with no label, the first at line {}", file.name, first.line));
    }
    file.warn_of_empty_states(labelled.iter().copied(), &reading.state_columns);
    let entries =
        labelled.iter().map(|record| Entry { line: record.line, case: reading.case(record) }).collect();
    Ok(Labelled { name: file.name.clone(), entries })
}

/// Gives each labelled question's index and its column.
fn label_columns<'a>(
    file: &'a RecordFile,
    request: &Request,
    flags: &[String],
) -> Result<Vec<(usize, &'a str)>> {
    let ids = || request.questions.iter().map(|question| question.id.as_str());
    let known = excerpt(&Vec::from_iter(ids()).join(", "));
    let mut columns: Vec<(usize, &str)> = Vec::new();
    for flag in flags {
        // An id may itself hold `=`, so the flag is matched against the ids and not split.
        let matching = ids()
            .enumerate()
            .filter_map(|(index, id)| Some((index, flag.strip_prefix(id)?.strip_prefix('=')?)));
        let (question, column) = matching.min_by_key(|(_, column)| column.len()).with_context(|| {
            format!("--label {}: write QUESTION=COLUMN, where QUESTION is one of {known}", excerpt(flag))
        })?;
        let is_repeated = columns.iter().any(|&(other, _)| other == question);
        ensure!(!is_repeated, "--label: `{}` is given twice", excerpt(&request.questions[question].id));
        columns.push((question, file.find_column("--label", column)?));
    }
    if flags.is_empty() {
        columns.extend(
            ids().enumerate().filter_map(|(index, id)| Some((index, file.find_column("", id).ok()?))),
        );
        for &(question, column) in &columns {
            ensure!(
                !holds_answers(&file.columns, column),
                "`{column}` holds the answers of `gavel ask`, not labels; give --label {id}=COLUMN, or --label \
                 {id}={column} if you corrected them in place",
                id = excerpt(&request.questions[question].id),
                column = excerpt(column)
            );
        }
    }
    ensure!(
        !columns.is_empty(),
        "no column is named as a question is ({known}); give --label QUESTION=COLUMN"
    );
    Ok(columns)
}

/// Gives a record's label in a column, if it has one.
fn label_in(record: &Record, column: &str) -> Option<String> {
    field(&record.content, column).filter(|cell| !cell.is_blank()).map(text)
}

impl Reading<'_> {
    fn has_label(&self, record: &Record) -> bool {
        self.label_columns.iter().any(|column| label_in(record, column.name).is_some())
    }

    fn case(&self, record: &Record) -> Result<Case, String> {
        let mut state = record.state(&self.state_columns)?;
        if let (Content::Object(cells), []) = (&mut state, &self.state_columns[..]) {
            cells.retain(|name, _| !self.label_columns.iter().any(|column| column.name == name));
        }
        let mut labels = Vec::new();
        for &LabelColumn { question, name, spelling } in &self.label_columns {
            if let Some(cell) = label_in(record, name) {
                labels.push(Label {
                    question,
                    option: spelling.option(&self.request.questions[question], &cell)?,
                });
            }
        }
        let id = self.id_column.and_then(|column| field(&record.content, column)).map(text);
        Ok(Case { id, state, request: self.request.clone(), labels })
    }
}
