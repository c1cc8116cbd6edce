//! Labelled records, which `eval` and `fit` both read: whole requests as JSON, or a table and a file of questions.

mod label;
mod requests;
mod table;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use gavel_protocol::Content;

use crate::input::ReadingArgs;
use crate::request::Request;

#[derive(clap::Args)]
#[command(next_help_heading = "The labelled file")]
pub struct LabelledArgs {
    /// A JSON file of questions by id. With it, FILE is a table: a workbook, CSV, or JSON objects
    #[arg(short, long, value_name = "FILE")]
    questions: Option<PathBuf>,
    /// Send only this column as the state; may be repeated [default: every column that holds no label]
    #[arg(long = "column", visible_alias = "field", value_name = "NAME", requires = "questions")]
    columns: Vec<String>,
    /// The column that holds a question's label; may be repeated [default: the column named as the question is]
    #[arg(long = "label", value_name = "QUESTION=COLUMN", requires = "questions")]
    labels: Vec<String>,
    /// The number of the first option, where labels are numbers [default: what the labels show]
    #[arg(long, value_name = "0|1", requires = "questions", value_parser = clap::value_parser!(u8).range(0..=1))]
    labels_from: Option<u8>,
    #[command(flatten)]
    pub reading: ReadingArgs,
}

pub struct Labelled {
    /// The file, as messages give it.
    pub name: String,
    pub entries: Vec<Entry>,
}

/// A record that has a label, or that could not be read.
pub struct Entry {
    pub line: usize,
    pub case: Result<Case, String>,
}

pub struct Case {
    pub id: Option<String>,
    pub state: Content,
    /// All of the request but its state. Records that ask the same share it.
    pub request: Arc<Request>,
    pub labels: Vec<Label>,
}

#[derive(Clone, Copy)]
pub struct Label {
    /// An index into the request's questions.
    pub question: usize,
    /// An index into that question's options.
    pub option: usize,
}

impl LabelledArgs {
    /// The text of the file, unless it is to be read as a table.
    pub fn read_json(&self, path: &Path) -> Result<Option<String>> {
        if self.questions.is_some() {
            return Ok(None);
        }
        requests::read_text(path, self.reading.encoding).map(Some)
    }

    /// `json` is what [`Self::read_json`] gave.
    pub fn labelled(&self, path: &Path, json: Option<String>) -> Result<Labelled> {
        match (json, &self.questions) {
            (None, Some(questions)) => table::read(path, questions, self),
            (json, _) => requests::parse(path, &json.unwrap_or_default()),
        }
    }

    /// The file of questions, which no output may replace.
    pub fn questions_file(&self) -> Option<&Path> {
        self.questions.as_deref()
    }
}

impl Case {
    pub fn question(&self, label: Label) -> &crate::answer::Question {
        &self.request.questions[label.question]
    }
}
