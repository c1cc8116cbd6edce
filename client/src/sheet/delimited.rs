//! Lines of CSV that a spreadsheet opens as they were meant.

use anyhow::Result;

use super::Cell;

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
        let mut writer = csv::WriterBuilder::new().delimiter(self.delimiter).from_writer(Vec::new());
        writer.write_record(cells.into_iter().map(|cell| match cell {
            Cell::Text(text) => self.escape_formula(text),
            Cell::Number(number) if self.has_decimal_comma => number.to_string().replace('.', ","),
            Cell::Number(number) => number.to_string(),
        }))?;
        Ok(writer.into_inner()?)
    }

    /// A spreadsheet runs a cell that begins like a formula, unless an apostrophe marks it as text.
    fn escape_formula(self, cell: String) -> String {
        let with_point = if self.has_decimal_comma { cell.replace(',', ".") } else { cell.clone() };
        let is_number = with_point.parse::<f64>().is_ok_and(f64::is_finite);
        if cell.trim_start().starts_with(['=', '+', '-', '@']) && !is_number {
            format!("'{cell}")
        } else {
            cell
        }
    }
}
