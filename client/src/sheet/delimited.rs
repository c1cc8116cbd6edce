//! Lines of CSV that a spreadsheet opens as they were meant.

use std::cell::RefCell;
use std::io::{self, Write};

use anyhow::Result;
use csv::{QuoteStyle, WriterBuilder};

use super::{Cell, formula};

/// Without this at the start of a CSV file, Excel reads UTF-8 as the local code page.
const BYTE_ORDER_MARK: &str = "\u{feff}";

#[derive(Clone, Copy, PartialEq)]
pub struct Dialect {
    delimiter: u8,
    has_decimal_comma: bool,
}

impl Dialect {
    pub fn plain(delimiter: u8) -> Self {
        Self { delimiter, has_decimal_comma: false }
    }

    /// A spreadsheet separates cells by semicolons where the comma is the decimal mark.
    pub fn of_spreadsheet_with(delimiter: u8) -> Self {
        Self { delimiter, has_decimal_comma: delimiter == b';' }
    }
}

pub struct Writer {
    dialect: Dialect,
    /// The first quotes only what it must, and the second all text.
    writers: [csv::Writer<Line>; 2],
}

/// Where a writer puts a line, from which it can be taken while the writer lives on.
#[derive(Default)]
struct Line(RefCell<Vec<u8>>);

impl Writer {
    pub fn new(dialect: Dialect) -> Self {
        let writer = |style| {
            WriterBuilder::new().delimiter(dialect.delimiter).quote_style(style).from_writer(Line::default())
        };
        Self { dialect, writers: [QuoteStyle::Necessary, QuoteStyle::NonNumeric].map(writer) }
    }

    pub fn first_line(&mut self, header: Vec<String>) -> Result<Vec<u8>> {
        Ok([BYTE_ORDER_MARK.as_bytes(), &self.line(header.into_iter().map(Cell::Text).collect())?].concat())
    }

    pub fn line(&mut self, cells: Vec<Cell>) -> Result<Vec<u8>> {
        // A writer quotes only for its own delimiter, but some spreadsheets split at all the usual ones at once.
        let could_split = |cell: &Cell| matches!(cell, Cell::Text(text) if text.contains([';', '\t']));
        let writer = &mut self.writers[usize::from(cells.iter().any(could_split))];
        let Dialect { delimiter, has_decimal_comma } = self.dialect;
        writer.write_record(cells.into_iter().map(|cell| match cell {
            Cell::Text(text) => formula::escape(&text, delimiter.into()),
            Cell::Number(number) if has_decimal_comma => number.to_string().replace('.', ","),
            Cell::Number(number) => number.to_string(),
        }))?;
        writer.flush()?;
        Ok(writer.get_ref().0.take())
    }
}

impl Write for Line {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.get_mut().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
