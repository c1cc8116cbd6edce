//! Writing a table, as CSV or as a workbook. Users' text stays text in both.

mod delimited;
mod workbook;

use std::fs::File;
use std::io::{self, Write};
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

/// A file, or standard output.
pub struct Sink {
    writer: Box<dyn Write>,
    name: String,
}

pub enum Sheet {
    Delimited(Sink, Dialect),
    Workbook(Sink, Box<workbook::Draft>),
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

impl Sink {
    pub fn create(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else {
            return Ok(Self { writer: Box::new(io::stdout()), name: "standard output".into() });
        };
        let name = path.display().to_string();
        Ok(Self {
            writer: Box::new(File::create(path).with_context(|| format!("cannot write {name}"))?),
            name,
        })
    }

    pub fn put(&mut self, bytes: &[u8]) -> Result<()> {
        self.writer.write_all(bytes).with_context(|| format!("cannot write {}", self.name))
    }
}

impl Sheet {
    pub fn delimited(mut sink: Sink, dialect: Dialect, header: Vec<String>) -> Result<Self> {
        sink.put(&dialect.first_line(header)?)?;
        Ok(Self::Delimited(sink, dialect))
    }

    /// `rows` is how many will follow the header.
    pub fn workbook(sink: Sink, header: Vec<String>, rows: usize) -> Result<Self> {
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
