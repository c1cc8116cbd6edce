//! Each input row beside its answers or its error, as JSON Lines or CSV, written as soon as it is known.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};
use gavel_protocol::{Content, QuestionType, Style};
use indexmap::IndexSet;

use super::batch::Format;
use crate::answer::{Question, field, object, text};
use crate::input::Row;
use crate::server::Reply;

pub struct Output<'a> {
    sink: Box<dyn Write>,
    name: String,
    /// `None` for JSON Lines.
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
            // Without the byte order mark, Excel reads UTF-8 as the local code page.
            output.put(&["\u{feff}".as_bytes(), &csv_line(delimiter, output.header())?].concat())?;
        }
        Ok(output)
    }

    pub fn write(&mut self, row: &Row, outcome: Result<&Reply, &str>) -> Result<()> {
        if let Some(delimiter) = self.delimiter {
            return self.put(&csv_line(delimiter, self.cells(row, outcome))?);
        }
        let mut record = object([("line", row.line.into()), ("input", row.content.clone())]);
        match outcome {
            Ok(reply) => record.extend(reply.body.clone()),
            Err(error) => record.extend(object([("error", error.into())])),
        }
        self.put((Content::Object(record).to_json(Style::Compact) + "\n").as_bytes())
    }

    fn put(&mut self, bytes: &[u8]) -> Result<()> {
        self.sink.write_all(bytes).with_context(|| format!("cannot write {}", self.name))
    }

    fn header(&self) -> Vec<String> {
        let mut added = Vec::new();
        for Question { id, kind, .. } in self.questions {
            added.extend([id.clone(), format!("{id}.probability")]);
            added.extend((*kind == QuestionType::Score).then(|| format!("{id}.score")));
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

    fn cells(&self, row: &Row, outcome: Result<&Reply, &str>) -> Vec<String> {
        let cell = |column: &String| field(&row.content, column).map(text).unwrap_or_default();
        let mut cells: Vec<String> = self.columns.iter().map(cell).collect();
        for question in self.questions {
            let answer = outcome.ok().and_then(|reply| question.answer_in(reply).ok());
            let values = answer.map(|answer| {
                let (probability, score) = (answer.top_probability(), answer.mean_level());
                [question.options[answer.pick()].clone(), probability.to_string(), score.to_string()]
            });
            let count = if question.kind == QuestionType::Score { 3 } else { 2 };
            cells.extend(values.unwrap_or_default().into_iter().take(count));
        }
        let whole =
            if matches!(row.content, Content::Object(_)) { String::new() } else { text(&row.content) };
        cells.extend([outcome.map_or("", Reply::model).into(), outcome.err().unwrap_or("").into(), whole]);
        cells
    }
}

fn csv_line(delimiter: u8, cells: Vec<String>) -> Result<Vec<u8>> {
    let mut writer = csv::WriterBuilder::new().delimiter(delimiter).from_writer(Vec::new());
    writer.write_record(cells.into_iter().map(defused))?;
    Ok(writer.into_inner()?)
}

/// A spreadsheet runs a cell that begins like a formula, unless an apostrophe marks it as text.
fn defused(cell: String) -> String {
    let is_number = cell.parse::<f64>().is_ok_and(f64::is_finite);
    if cell.trim_start().starts_with(['=', '+', '-', '@']) && !is_number { format!("'{cell}") } else { cell }
}
