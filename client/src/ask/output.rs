//! Each input record beside its answers or its error, as JSON Lines or as a table.

use anyhow::Result;
use gavel_protocol::{Content, Style};
use indexmap::IndexSet;

use super::columns::Columns;
use super::review::{NEEDS_REVIEW, Review};
use crate::answer::object;
use crate::input::{Kind, Record};
use crate::rows::Asking;
use crate::server::Reply;
use crate::sheet::{Form, Sheet, Sink};

pub enum Output<'a> {
    Lines(Sink, Option<&'a Review<'a>>),
    Table(Sheet, Columns<'a>),
}

impl<'a> Output<'a> {
    /// `own` are the input's columns.
    pub fn new(
        sink: Sink,
        form: Form,
        asking: &'a Asking,
        own: &IndexSet<String>,
        review: Option<&'a Review<'a>>,
    ) -> Result<Self> {
        let Form::Table(form) = form else { return Ok(Self::Lines(sink, review)) };
        let columns = Columns::new(own.clone(), &asking.request.questions, review);
        let original = if let Kind::Parquet(file) = asking.input.kind() { Some(file) } else { None };
        Ok(Self::Table(Sheet::new(sink, form, &columns.header(asking.input), original)?, columns))
    }

    /// Gives a message for each of the record's cells that could not be written.
    pub fn write(&mut self, record: Record, outcome: Result<Reply, String>) -> Result<Vec<String>> {
        let (sink, review) = match self {
            Self::Table(sheet, columns) => {
                return sheet.add_row(columns.cells(&record, outcome.as_ref().map_err(String::as_str)));
            }
            Self::Lines(sink, review) => (sink, review),
        };
        let needs_review = review.map(|review| review.is_needed(outcome.as_ref().ok()));
        let mut fields = object([("line", record.line.into()), ("input", record.content)]);
        fields.extend(
            outcome.map_or_else(|error| object([("error", Content::String(error))]), |reply| reply.body),
        );
        fields.extend(needs_review.map(|needs_review| (NEEDS_REVIEW.into(), Content::Bool(needs_review))));
        sink.put((Content::Object(fields).to_json(Style::Compact) + "\n").as_bytes())?;
        Ok(Vec::new())
    }

    pub fn finish(self) -> Result<Sink> {
        match self {
            Self::Lines(sink, _) => Ok(sink),
            Self::Table(sheet, _) => sheet.finish(),
        }
    }
}
