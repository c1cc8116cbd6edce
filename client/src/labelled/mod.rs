//! Labelled records, which `eval` and `fit` both read: whole requests as JSON, or a table and a file of questions.

mod label;
mod requests;
mod table;
mod tags;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use gavel_protocol::Content;

use crate::input::{Input, ReadingArgs, STATE, UserFile};
use crate::query::Place;
use crate::request::Request;

#[derive(clap::Args)]
#[command(next_help_heading = "The labelled file")]
pub struct LabelledArgs {
    /// A JSON file of questions by id. With it, FILE is a table: a workbook, CSV, Parquet, or JSON objects
    #[arg(short, long, value_name = "FILE")]
    questions: Option<PathBuf>,
    /// Send only this column as the state; may be repeated [default: every column that holds no label]
    #[arg(long = "column", visible_alias = "field", value_name = "NAME", requires = "questions")]
    columns: Vec<String>,
    /// The column that holds a question's label; may be repeated [default: the column named as the question is]
    #[arg(long = "label", value_name = "QUESTION=COLUMN", requires = "questions")]
    labels: Vec<String>,
    /// A column of tags, separated by commas or semicolons: each yes-or-no question is yes if its id is listed
    #[arg(long, value_name = "COLUMN", requires = "questions")]
    tags: Option<String>,
    /// The number of the first option, where labels are numbers [default: what the labels show]
    #[arg(long, value_name = "0|1", requires = "questions", value_parser = clap::value_parser!(u8).range(0..=1))]
    labels_from: Option<u8>,
    #[command(flatten)]
    pub reading: ReadingArgs,
}

/// A record that has a label, or that could not be read.
pub struct Entry {
    /// As messages give it.
    pub file: Arc<str>,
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
    /// Gives the text of the file, unless it is to be read as a table.
    pub fn read_json(&self, file: &UserFile) -> Result<Option<String>> {
        self.questions.is_none().then(|| requests::read_text(file)).transpose()
    }

    /// Reads the file of questions, if there is one.
    pub fn request(&self) -> Result<Option<Arc<Request>>> {
        self.questions.as_deref().map(|path| Ok(Request::of_file(path)?.into())).transpose()
    }

    /// Reads one file. `json` is what [`Self::read_json`] gave, and `request` what [`Self::request`] gave.
    ///
    /// One of several files may name its columns as `gavel pick` does, and not as the flags do.
    pub fn entries(
        &self,
        file: UserFile,
        json: Option<String>,
        request: Option<Arc<Request>>,
        is_one_of_several: bool,
    ) -> Result<Vec<Entry>> {
        match request {
            Some(request) => table::read(self.input(file)?, request, self, is_one_of_several),
            None => requests::parse(file.name, &json.unwrap_or_default()),
        }
    }

    /// Opens a file of rows that need no labels, and finds the columns of their states.
    pub fn unlabelled(&self, path: &Path) -> Result<(Input, Vec<String>)> {
        let input = self.input(self.reading.open(path)?)?;
        let is_of_requests = self.questions.is_none() && input.columns.contains(STATE);
        let columns =
            if is_of_requests { vec![STATE.into()] } else { input.state_columns_or_state(&self.columns)? };
        Ok((input, columns))
    }

    fn input(&self, file: UserFile) -> Result<Input> {
        Input::new(file, &self.reading, &self.columns)
    }

    /// The file of questions, which no output may replace.
    pub fn questions_file(&self) -> Option<&Path> {
        self.questions.as_deref()
    }
}

impl Entry {
    pub fn place(&self) -> Place<'_> {
        Place { file: &self.file, line: self.line }
    }
}

impl Case {
    pub fn question(&self, label: Label) -> &crate::answer::Question {
        &self.request.questions[label.question]
    }
}
