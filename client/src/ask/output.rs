//! Each input record beside its answers or its error, as JSON Lines or as a table.

use anyhow::Result;
use gavel_protocol::{Content, Style};

use super::columns::Columns;
use super::review::{NEEDS_REVIEW, Review};
use crate::answer::{Question, object};
use crate::input::{Record, RecordFile};
use crate::server::Reply;
use crate::sheet::{Form, Sheet, Sink};

pub enum Output<'a> {
    Lines(Sink<'a>, Option<&'a Review<'a>>),
    Table(Sheet<'a>, Columns<'a>),
}

impl<'a> Output<'a> {
    pub fn create(
        sink: Sink<'a>,
        form: Form,
        input: &'a RecordFile,
        questions: &'a [Question],
        review: Option<&'a Review<'a>>,
    ) -> Result<Self> {
        let columns = Columns::new(&input.columns, questions, review);
        Ok(match form {
            Form::JsonLines => Self::Lines(sink, review),
            Form::Delimited(dialect) => {
                Self::Table(Sheet::delimited(sink, dialect, columns.header())?, columns)
            }
            Form::Workbook => {
                Self::Table(Sheet::workbook(sink, columns.header(), input.records.len())?, columns)
            }
        })
    }

    /// Gives a message for each of the record's cells that could not be written.
    pub fn write(&mut self, record: &Record, outcome: Result<&Reply, &str>) -> Result<Vec<String>> {
        let (sink, review) = match self {
            Self::Table(sheet, columns) => return sheet.add_row(columns.cells(record, outcome)),
            Self::Lines(sink, review) => (sink, review),
        };
        let mut fields = object([("line", record.line.into()), ("input", record.content.clone())]);
        match outcome {
            Ok(reply) => fields.extend(reply.body.clone()),
            Err(error) => fields.extend(object([("error", error.into())])),
        }
        if let Some(review) = review {
            fields.insert(NEEDS_REVIEW.into(), Content::Bool(review.is_needed(outcome.ok())));
        }
        sink.put((Content::Object(fields).to_json(Style::Compact) + "\n").as_bytes())?;
        Ok(Vec::new())
    }

    pub fn finish(self) -> Result<()> {
        match self {
            Self::Lines(..) => Ok(()),
            Self::Table(sheet, _) => sheet.finish(),
        }
    }
}
