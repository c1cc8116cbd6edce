//! Each input record beside its answers or its error, as JSON Lines or CSV, written as soon as it is known.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};
use gavel_protocol::{Content, QuestionType, Style};
use indexmap::IndexSet;

use super::batch::Format;
use crate::answer::{Question, field, object, text};
use crate::input::Record;
use crate::server::Reply;

/// Without this at the start of a CSV file, Excel reads UTF-8 as the local code page.
const BYTE_ORDER_MARK: &str = "\u{feff}";

pub struct Output<'a> {
    sink: Box<dyn Write>,
    name: String,
    /// The CSV delimiter, or `None` if the output is JSON Lines.
    delimiter: Option<u8>,
    columns: &'a IndexSet<String>,
    questions: &'a [Question],
}

impl<'a> Output<'a> {
    pub fn new(
        path: Option<&Path>,
        columns: &'a IndexSet<String>,
        questions: &'a [Question],
    ) -> Result<Self> {
        let Some(path) = path else {
            let name = "standard output".into();
            return Ok(Self { sink: Box::new(io::stdout()), name, delimiter: None, columns, questions });
        };
        let name = path.display().to_string();
        let sink = Box::new(File::create(path).with_context(|| format!("cannot write {name}"))?);
        let is_tsv = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("tsv"));
        let delimiter =
            (Format::named_by(path) == Some(Format::Csv)).then_some(if is_tsv { b'\t' } else { b',' });
        let mut output = Self { sink, name, delimiter, columns, questions };
        if let Some(delimiter) = delimiter {
            let header = csv_line(delimiter, output.header())?;
            output.put(&[BYTE_ORDER_MARK.as_bytes(), &header].concat())?;
        }
        Ok(output)
    }

    pub fn write(&mut self, record: &Record, outcome: Result<&Reply, &str>) -> Result<()> {
        if let Some(delimiter) = self.delimiter {
            return self.put(&csv_line(delimiter, self.cells(record, outcome))?);
        }
        let mut fields = object([("line", record.line.into()), ("input", record.content.clone())]);
        match outcome {
            Ok(reply) => fields.extend(reply.body.clone()),
            Err(error) => fields.extend(object([("error", error.into())])),
        }
        self.put((Content::Object(fields).to_json(Style::Compact) + "\n").as_bytes())
    }

    fn put(&mut self, bytes: &[u8]) -> Result<()> {
        self.sink.write_all(bytes).with_context(|| format!("cannot write {}", self.name))
    }

    /// The input's columns and then the added ones. An added name that is taken gets a prefix.
    fn header(&self) -> Vec<String> {
        let mut added = Vec::new();
        for Question { id, kind, .. } in self.questions {
            added.extend([id.clone(), format!("{id}.probability")]);
            if *kind == QuestionType::Score {
                added.push(format!("{id}.score"));
            }
        }
        let mut names = self.columns.clone();
        for mut name in added.into_iter().chain(["model", "error", "row"].map(String::from)) {
            while names.contains(&name) {
                name.insert_str(0, "gavel.");
            }
            names.insert(name);
        }
        names.into_iter().collect()
    }

    /// One cell for each name in the header.
    fn cells(&self, record: &Record, outcome: Result<&Reply, &str>) -> Vec<String> {
        let cell = |column: &String| field(&record.content, column).map(text).unwrap_or_default();
        let mut cells: Vec<String> = self.columns.iter().map(cell).collect();
        for question in self.questions {
            let answer = outcome.ok().and_then(|reply| question.answer_in(reply).ok());
            let answer = answer.as_ref();
            cells.push(answer.map(|answer| question.options[answer.pick()].clone()).unwrap_or_default());
            cells.push(answer.map(|answer| answer.top_probability().to_string()).unwrap_or_default());
            if question.kind == QuestionType::Score {
                cells.push(answer.map(|answer| answer.mean_level().to_string()).unwrap_or_default());
            }
        }
        cells.push(outcome.map_or("", Reply::model).into());
        cells.push(outcome.err().unwrap_or("").into());
        // A record that is not an object has no cells of its own, so the last column shows it whole.
        let is_object = matches!(record.content, Content::Object(_));
        cells.push(if is_object { String::new() } else { text(&record.content) });
        cells
    }
}

fn csv_line(delimiter: u8, cells: Vec<String>) -> Result<Vec<u8>> {
    let mut writer = csv::WriterBuilder::new().delimiter(delimiter).from_writer(Vec::new());
    writer.write_record(cells.into_iter().map(escape_formula))?;
    Ok(writer.into_inner()?)
}

/// A spreadsheet runs a cell that begins like a formula, unless an apostrophe marks it as text.
fn escape_formula(cell: String) -> String {
    let is_number = cell.parse::<f64>().is_ok_and(f64::is_finite);
    if cell.trim_start().starts_with(['=', '+', '-', '@']) && !is_number { format!("'{cell}") } else { cell }
}
