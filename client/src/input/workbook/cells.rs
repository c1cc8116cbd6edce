//! A sheet's cells as text, as near as can be to what they hold once the sheet is saved as CSV.

use anyhow::Result;
use calamine::{Data, DataRef, Dimensions, ExcelDateTime, Reader, Sheets};

use crate::input::origin::Reading;
use crate::input::text::with_line_feeds;

const SECONDS_PER_DAY: f64 = 86_400.0;

#[derive(Clone)]
pub enum Cell {
    Text(String),
    /// A formula with no stored result, as programs that are not spreadsheets write them.
    Uncomputed,
}

impl Cell {
    pub fn is_empty(&self) -> bool {
        matches!(self, Self::Text(text) if text.is_empty())
    }
}

/// Hands `take` each cell with its row and column, counting from 0, row by row.
pub fn read(
    workbook: &mut Sheets<Reading>,
    name: &str,
    take: &mut dyn FnMut(u32, u32, Cell) -> Result<()>,
) -> Result<()> {
    match workbook {
        Sheets::Xlsx(workbook) => {
            let mut cells = workbook.worksheet_cells_reader(name)?;
            while let Some(cell) = cells.next_cell_with_formula_metadata()? {
                let is_uncomputed = cell.formula.is_some() && cell.value == DataRef::Empty;
                take(
                    cell.pos.0,
                    cell.pos.1,
                    if is_uncomputed { Cell::Uncomputed } else { text(&cell.value.into()) },
                )?;
            }
        }
        Sheets::Xlsb(workbook) => {
            let mut cells = workbook.worksheet_cells_reader(name)?;
            while let Some(cell) = cells.next_cell()? {
                let (row, column) = cell.get_position();
                take(row, column, text(&cell.get_value().clone().into()))?;
            }
        }
        // The library has read all of an .xls already. An .ods comes here only if it does not say that it is one.
        Sheets::Xls(_) | Sheets::Ods(_) => {
            let range = workbook.worksheet_range(name)?;
            let (top, left) = range.start().unwrap_or_default();
            for (row, column, value) in range.used_cells() {
                take(top + row as u32, left + column as u32, text(value))?;
            }
        }
    }
    Ok(())
}

pub fn merged_ranges(workbook: &mut Sheets<Reading>, name: &str) -> Result<Vec<Dimensions>> {
    Ok(match workbook {
        Sheets::Xlsx(workbook) => workbook.merge_cells_by_sheet_name(name)?,
        Sheets::Xlsb(workbook) => workbook.merge_cells_by_sheet_name(name)?,
        Sheets::Xls(workbook) => workbook.merge_cells_by_sheet_name(name)?,
        Sheets::Ods(_) => Vec::new(),
    })
}

pub fn text(value: &Data) -> Cell {
    Cell::Text(match value {
        Data::String(text) if text.contains('\r') => with_line_feeds(text.trim()),
        Data::String(text) => text.trim().into(),
        // A whole number may be an id, so it keeps every digit.
        Data::Float(number) if number.fract() == 0.0 => number.to_string(),
        // A spreadsheet shows fifteen digits, so that 0.1 + 0.2 is 0.3.
        Data::Float(number) => format!("{number:.14e}").parse().unwrap_or(*number).to_string(),
        Data::Bool(true) => "TRUE".into(),
        Data::Bool(false) => "FALSE".into(),
        Data::DateTime(moment) => moment_text(moment),
        Data::DateTimeIso(moment) => moment.trim_end_matches("T00:00:00").replacen('T', " ", 1),
        Data::DurationIso(duration) => seconds_in(duration).map_or_else(|| duration.clone(), clock_text),
        other => other.to_string(),
    })
}

fn moment_text(moment: &ExcelDateTime) -> String {
    let days = moment.as_f64();
    // A time of day is stored as a moment of day zero.
    if moment.is_duration() || days < 1.0 {
        return clock_text(days * SECONDS_PER_DAY);
    }
    match moment.as_datetime() {
        Some(moment) if days.fract() == 0.0 => moment.date().to_string(),
        Some(moment) => moment.to_string(),
        None => days.to_string(),
    }
}

/// Reads a duration as OpenDocument writes it, such as `PT10H30M00S`.
fn seconds_in(duration: &str) -> Option<f64> {
    let (sign, rest) = duration.split_once("PT")?;
    let (hours, rest) = rest.split_once('H')?;
    let (minutes, seconds) = rest.strip_suffix('S')?.split_once('M')?;
    let total = hours.parse::<f64>().ok()? * 3600.0
        + minutes.parse::<f64>().ok()? * 60.0
        + seconds.parse::<f64>().ok()?;
    Some(if sign == "-" { -total } else { total })
}

fn clock_text(seconds: f64) -> String {
    let sign = if seconds < 0.0 { "-" } else { "" };
    let seconds = seconds.abs().round() as u64;
    format!("{sign}{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}
