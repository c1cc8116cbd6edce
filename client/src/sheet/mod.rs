//! Writing a table, as CSV or as a workbook. Users' text stays text in both.

mod delimited;
pub mod formula;
mod workbook;

use std::fmt::Display;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, bail};

pub use delimited::Dialect;

pub enum Cell {
    Text(String),
    Number(f64),
}

/// What kind of file a name asks for.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    JsonLines,
    Delimited(Dialect),
    Workbook,
}

/// A file's draft, or standard output.
pub struct Sink<'a> {
    writer: &'a mut dyn Write,
    name: String,
}

pub enum Sheet<'a> {
    Delimited(Sink<'a>, Dialect),
    Workbook(Sink<'a>, Box<workbook::Draft>),
}

impl Form {
    pub fn named_by(path: &Path) -> Result<Self> {
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        Ok(match extension.to_str() {
            Some("csv") => Self::Delimited(Dialect::plain(b',')),
            Some("tsv") => Self::Delimited(Dialect::plain(b'\t')),
            Some("xlsx") => Self::Workbook,
            Some("xls" | "xlsm" | "xlsb" | "ods") => {
                bail!("cannot write {}: a workbook's name must end in .xlsx", path.display())
            }
            _ => Self::JsonLines,
        })
    }
}

impl<'a> Sink<'a> {
    pub fn new(writer: &'a mut dyn Write, name: impl Display) -> Self {
        Self { writer, name: name.to_string() }
    }

    pub fn put(&mut self, bytes: &[u8]) -> Result<()> {
        self.writer.write_all(bytes).with_context(|| format!("cannot write {}", self.name))
    }
}

impl<'a> Sheet<'a> {
    pub fn delimited(mut sink: Sink<'a>, dialect: Dialect, header: Vec<String>) -> Result<Self> {
        sink.put(&dialect.first_line(header)?)?;
        Ok(Self::Delimited(sink, dialect))
    }

    /// `rows` is how many will follow the header.
    pub fn workbook(sink: Sink<'a>, header: Vec<String>, rows: usize) -> Result<Self> {
        let draft =
            workbook::Draft::new(header, rows).with_context(|| format!("cannot write {}", sink.name))?;
        Ok(Self::Workbook(sink, Box::new(draft)))
    }

    /// Gives a message for each cell that is too long to be written. Such a cell holds that message instead.
    pub fn add_row(&mut self, cells: Vec<Cell>) -> Result<Vec<String>> {
        match self {
            Self::Delimited(sink, dialect) => sink.put(&dialect.line(cells)?).map(|()| Vec::new()),
            Self::Workbook(_, draft) => draft.add_row(cells),
        }
    }

    /// A workbook is written only now.
    pub fn finish(self) -> Result<()> {
        match self {
            Self::Delimited(..) => Ok(()),
            Self::Workbook(mut sink, draft) => sink.put(&draft.into_bytes()?),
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
