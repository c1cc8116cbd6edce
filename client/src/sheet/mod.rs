//! Writing a table, as CSV, a workbook or Parquet. Users' text stays text in each.

mod arrow;
mod delimited;
pub mod formula;
mod parquet;
mod workbook;

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result, bail};

pub use delimited::Dialect;
pub use workbook::MAX_ROWS as MAX_WORKBOOK_ROWS;

use crate::destination::Draft;
use crate::input::ParquetFile;

/// A file with one of these names is expected to be something that no command writes.
const FOREIGN_EXTENSIONS: [&str; 33] = [
    "7z", "accdb", "arrow", "avro", "br", "bz2", "db", "doc", "docx", "dta", "duckdb", "feather", "gz", "h5",
    "lz4", "mdb", "numbers", "ods", "orc", "pdf", "pickle", "pkl", "rar", "sav", "sqlite", "tar", "tgz",
    "xls", "xlsb", "xlsm", "xz", "zip", "zst",
];

pub enum Cell {
    Text(String),
    Number(f64),
}

#[derive(Clone)]
pub struct Column {
    /// No other column has it.
    pub key: String,
    /// What a header shows, which two columns may share.
    pub name: String,
    pub holds_numbers: bool,
}

/// What kind of file a name asks for.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    JsonLines,
    Table(TableForm),
}

#[derive(Clone, Copy, PartialEq)]
pub enum TableForm {
    Delimited(Dialect),
    Workbook,
    Parquet,
}

/// A file's draft, or standard output.
pub struct Sink {
    draft: Option<Draft>,
    name: String,
}

pub enum Sheet {
    Delimited(Sink, Box<delimited::Writer>),
    Workbook(Sink, Box<workbook::Draft>),
    Parquet(Box<parquet::Writer>),
}

impl Form {
    pub fn named_by(path: &Path) -> Result<Self> {
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        Ok(Self::Table(match extension.to_str().unwrap_or_default() {
            "csv" => TableForm::Delimited(Dialect::plain(b',')),
            "tsv" => TableForm::Delimited(Dialect::plain(b'\t')),
            "xlsx" => TableForm::Workbook,
            "parquet" | "pq" => TableForm::Parquet,
            other if FOREIGN_EXTENSIONS.contains(&other) => {
                bail!(
                    "cannot write {}: its name must end in .xlsx, .csv, .tsv, .parquet or .jsonl",
                    path.display()
                )
            }
            _ => return Ok(Self::JsonLines),
        }))
    }
}

impl Column {
    pub fn of_text(name: &str) -> Self {
        Self { key: name.into(), name: name.into(), holds_numbers: false }
    }
}

impl Sink {
    pub fn of_draft(draft: Draft, name: impl Display) -> Self {
        Self { draft: Some(draft), name: name.to_string() }
    }

    pub fn standard_output() -> Self {
        Self { draft: None, name: "standard output".into() }
    }

    pub fn put(&mut self, bytes: &[u8]) -> Result<()> {
        self.write_all(bytes).with_context(|| format!("cannot write {}", self.name))
    }

    /// # Panics
    /// If this is standard output.
    pub fn into_draft(self) -> Draft {
        self.draft.expect("a file's sink has a draft")
    }
}

impl Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.draft {
            Some(draft) => draft.write(bytes),
            None => io::stdout().write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.draft.as_mut().map_or(Ok(()), Draft::flush)
    }
}

impl Sheet {
    /// Begins a table. If it is Parquet and has a row for each of `original`'s, that file's columns are copied in
    /// place of the first ones, with their types.
    pub fn new(
        mut sink: Sink,
        form: TableForm,
        columns: &[Column],
        original: Option<&ParquetFile>,
    ) -> Result<Self> {
        let cannot_write = format!("cannot write {}", sink.name);
        let header = Vec::from_iter(columns.iter().map(|column| column.name.clone()));
        Ok(match form {
            TableForm::Delimited(dialect) => {
                let mut writer = delimited::Writer::new(dialect);
                sink.put(&writer.first_line(header)?)?;
                Self::Delimited(sink, writer.into())
            }
            TableForm::Workbook => {
                Self::Workbook(sink, workbook::Draft::new(header).context(cannot_write)?.into())
            }
            TableForm::Parquet => {
                Self::Parquet(parquet::Writer::new(sink, columns, original).context(cannot_write)?.into())
            }
        })
    }

    /// Gives a message for each cell that is too long to be written. Such a cell holds that message instead.
    pub fn add_row(&mut self, cells: Vec<Cell>) -> Result<Vec<String>> {
        match self {
            Self::Delimited(sink, writer) => sink.put(&writer.line(cells)?)?,
            Self::Workbook(_, draft) => return draft.add_row(cells),
            Self::Parquet(writer) => writer.add_row(cells).context("cannot write the Parquet file")?,
        }
        Ok(Vec::new())
    }

    /// A workbook is written only now.
    pub fn finish(self) -> Result<Sink> {
        match self {
            Self::Delimited(sink, _) => Ok(sink),
            Self::Workbook(mut sink, draft) => sink.put(&draft.into_bytes()?).map(|()| sink),
            Self::Parquet(writer) => writer.finish().context("cannot write the Parquet file"),
        }
    }
}

impl Cell {
    pub fn empty() -> Self {
        Self::Text(String::new())
    }
}

impl From<&str> for Cell {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}
