//! Lines of CSV that a spreadsheet opens as they were meant.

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

    pub(super) fn first_line(self, header: Vec<String>) -> Result<Vec<u8>> {
        Ok([BYTE_ORDER_MARK.as_bytes(), &self.line(header.into_iter().map(Cell::Text).collect())?].concat())
    }

    pub(super) fn line(self, cells: Vec<Cell>) -> Result<Vec<u8>> {
        // The writer quotes only for its own delimiter, but some spreadsheets split at all the usual ones at once.
        let could_split = |cell: &Cell| matches!(cell, Cell::Text(text) if text.contains([';', '\t']));
        let style =
            if cells.iter().any(could_split) { QuoteStyle::NonNumeric } else { QuoteStyle::Necessary };
        let mut writer =
            WriterBuilder::new().delimiter(self.delimiter).quote_style(style).from_writer(Vec::new());
        writer.write_record(cells.into_iter().map(|cell| match cell {
            Cell::Text(text) => formula::escape(&text, self.delimiter.into()),
            Cell::Number(number) if self.has_decimal_comma => number.to_string().replace('.', ","),
            Cell::Number(number) => number.to_string(),
        }))?;
        Ok(writer.into_inner()?)
    }
}
