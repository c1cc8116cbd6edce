//! An .xlsx workbook of one sheet, held in memory until it is whole.

use anyhow::{Result, ensure};
use gavel_protocol::excerpt;
use rust_xlsxwriter::{Format, Workbook, Worksheet};

use super::Cell;

/// Below the header.
pub const MAX_ROWS: usize = (1 << 20) - 1;
const MAX_COLUMNS: usize = 1 << 14;
/// In UTF-16 code units.
const MAX_CELL_LENGTH: usize = 32_767;
/// A long message must not push the answers off the screen.
const MAX_COLUMN_PIXELS: u32 = 500;

pub struct Draft {
    sheet: Worksheet,
    header: Vec<String>,
    rows: u32,
    /// With this format, a cell stays text even when someone edits it.
    text: Format,
}

impl Draft {
    pub fn new(header: Vec<String>) -> Result<Self> {
        ensure!(
            header.len() <= MAX_COLUMNS,
            "a sheet holds {MAX_COLUMNS} columns; write CSV or Parquet instead"
        );
        let mut sheet = Worksheet::new();
        let bold = Format::new().set_bold();
        for (column, name) in (0..).zip(&header) {
            sheet.write_string_with_format(0, column, name, &bold)?;
        }
        Ok(Self { sheet, header, rows: 1, text: Format::new().set_num_format("@") })
    }

    pub fn add_row(&mut self, cells: Vec<Cell>) -> Result<Vec<String>> {
        ensure!(
            self.rows as usize <= MAX_ROWS,
            "a sheet holds {MAX_ROWS} rows; write CSV or Parquet instead"
        );
        let mut problems = Vec::new();
        for ((column, name), cell) in (0..).zip(&self.header).zip(cells) {
            match cell {
                Cell::Number(number) => self.sheet.write_number(self.rows, column, number)?,
                Cell::Text(text) if text.is_empty() => continue,
                Cell::Text(mut text) => {
                    let length = text.encode_utf16().count();
                    if length > MAX_CELL_LENGTH {
                        let problem = format!(
                            "`{}` has {length} characters and a workbook's cell holds {MAX_CELL_LENGTH}, so it is \
                             left out; CSV and JSON Lines hold it whole",
                            excerpt(name)
                        );
                        text = format!("[{problem}]");
                        problems.push(problem);
                    }
                    self.sheet.write_string_with_format(self.rows, column, text, &self.text)?
                }
            };
        }
        self.rows += 1;
        Ok(problems)
    }

    pub fn into_bytes(mut self) -> Result<Vec<u8>> {
        self.sheet.set_freeze_panes(1, 0)?;
        self.sheet.autofilter(0, 0, self.rows - 1, self.header.len() as u16 - 1)?;
        self.sheet.set_autofit_max_width(MAX_COLUMN_PIXELS).autofit();
        let mut workbook = Workbook::new();
        workbook.push_worksheet(self.sheet);
        Ok(workbook.save_to_buffer()?)
    }
}
