//! A table from one sheet of a workbook: .xlsx, .xlsm, .xlsb, .xls or .ods. A formula gives its stored value.

use std::io::Cursor;

use anyhow::{Context, Result, bail};
use calamine::{Data, ExcelDateTime, Range, Reader, SheetType, SheetVisible, Sheets};
use gavel_protocol::excerpt;

use super::table::{RawRecord, Table};
use crate::terminal::note;

/// An .xls workbook is an OLE file, and the others are zip archives. These are their first bytes.
const SIGNATURES: [&[u8]; 2] = [b"PK\x03\x04", b"\xd0\xcf\x11\xe0"];
const SECONDS_PER_DAY: f64 = 86_400.0;

type Workbook<'a> = Sheets<Cursor<&'a [u8]>>;

pub fn is_one(bytes: &[u8]) -> bool {
    SIGNATURES.iter().any(|signature| bytes.starts_with(signature))
}

pub fn parse(name: &str, bytes: &[u8], sheet: Option<&str>, header_line: Option<usize>) -> Result<Table> {
    let Ok(mut workbook) = calamine::open_workbook_auto_from_rs(Cursor::new(bytes)) else {
        bail!("it is damaged, has a password, or is an archive and not a workbook; save it as .xlsx or CSV");
    };
    let range = match sheet {
        Some(wanted) => named_sheet(&mut workbook, wanted)?,
        None => first_sheet(&mut workbook, name)?,
    };
    let first_line = range.start().map_or(1, |(row, _)| row as usize + 1);
    let mut raw = Vec::new();
    for (line, row) in (first_line..).zip(range.rows()) {
        let cells: Vec<_> = row.iter().map(cell_text).collect();
        let record = RawRecord { line, text: cells.join("\t").into(), cells, well_quoted: true };
        if record.extent() > 0 && line >= header_line.unwrap_or(1) {
            raw.push(record);
        }
    }
    Table::new(&raw, header_line.is_some())
}

fn named_sheet(workbook: &mut Workbook, wanted: &str) -> Result<Range<Data>> {
    let names = workbook.sheet_names();
    let Some(name) = names.iter().find(|name| name.to_lowercase() == wanted.to_lowercase()) else {
        bail!("--sheet: it has no sheet `{}`; it has [{}]", excerpt(wanted), listed(&names));
    };
    read_sheet(workbook, name)
}

fn first_sheet(workbook: &mut Workbook, file: &str) -> Result<Range<Data>> {
    let sheets = workbook.sheets_metadata().iter();
    let shown =
        sheets.filter(|sheet| sheet.typ == SheetType::WorkSheet && sheet.visible == SheetVisible::Visible);
    let names: Vec<_> = shown.map(|sheet| sheet.name.clone()).collect();
    for name in &names {
        let range = read_sheet(workbook, name)?;
        if range.is_empty() {
            continue;
        }
        if names.len() > 1 {
            note(format!(
                "{file}: reading the sheet `{}`; --sheet names one of [{}]",
                excerpt(name),
                listed(&names)
            ));
        }
        return Ok(range);
    }
    bail!("every sheet that is shown is empty")
}

fn read_sheet(workbook: &mut Workbook, name: &str) -> Result<Range<Data>> {
    workbook.worksheet_range(name).with_context(|| format!("the sheet `{}` is damaged", excerpt(name)))
}

fn listed(names: &[String]) -> String {
    Vec::from_iter(names.iter().map(|name| format!("`{}`", excerpt(name)))).join(", ")
}

/// As near as can be to what the same cell holds once the sheet is saved as CSV.
fn cell_text(cell: &Data) -> String {
    match cell {
        Data::String(text) => super::with_line_feeds(text.trim()),
        // A spreadsheet shows fifteen digits, so that 0.1 + 0.2 is 0.3.
        Data::Float(number) => format!("{number:.14e}").parse().unwrap_or(*number).to_string(),
        Data::Bool(true) => "TRUE".into(),
        Data::Bool(false) => "FALSE".into(),
        Data::DateTime(moment) => moment_text(moment),
        other => other.to_string(),
    }
}

fn moment_text(moment: &ExcelDateTime) -> String {
    let days = moment.as_f64();
    // A time of day is stored as a moment of day zero.
    if moment.is_duration() || days < 1.0 {
        let seconds = (days.abs() * SECONDS_PER_DAY).round() as u64;
        let sign = if days < 0.0 { "-" } else { "" };
        return format!("{sign}{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
    }
    match moment.as_datetime() {
        Some(moment) if days.fract() == 0.0 => moment.date().to_string(),
        Some(moment) => moment.to_string(),
        None => days.to_string(),
    }
}
