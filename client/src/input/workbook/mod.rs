//! One sheet of a workbook: .xlsx, .xlsm, .xlsb, .xls or .ods.
//!
//! The sheet is read cell by cell into a temporary file of rows, so memory does not grow with it.

mod cells;
mod ods;
mod rows;

use std::io::{BufRead, BufReader};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use calamine::{Reader, SheetType, SheetVisible, Sheets};
use gavel_protocol::excerpt;

use super::header::SAMPLE_SIZE;
use super::origin::{Origin, Reading};
use super::table::{RawRow, Table};
use super::{ReadingArgs, UserFile};
use crate::terminal::note;
use ods::Ods;
use rows::{Bounds, RowWriter, StoredRow};

/// These parts of a workbook are held in memory, and a zip archive can hide any size.
const MAX_HELD_BYTES: u64 = 1 << 30;
const HELD_PARTS: [&str; 2] = ["sharedStrings", "styles"];

enum Workbook {
    Excel(Box<Sheets<Reading>>),
    Ods(Ods),
}

#[derive(Clone)]
pub struct Sheet {
    /// A line of JSON for each row.
    stored: Arc<Origin>,
    pub bounds: Bounds,
}

impl Sheet {
    /// Reads the sheet that `--sheet` names, or else the first that is shown and has the `wanted` columns.
    pub fn choose(file: &UserFile, args: &ReadingArgs, wanted: &[String]) -> Result<(Self, Table)> {
        let mut workbook = open(file)?;
        let sheets = workbook.sheets()?;
        let all = Vec::from_iter(sheets.iter().map(|(name, _)| name.clone()));
        let names = match &args.sheet {
            None => sheets.into_iter().filter_map(|(name, is_shown)| is_shown.then_some(name)).collect(),
            Some(given) => {
                let name = all.iter().find(|name| name.to_lowercase() == given.to_lowercase());
                let missing =
                    || format!("--sheet: it has no sheet `{}`; it has [{}]", excerpt(given), listed(&all));
                vec![name.with_context(missing)?.clone()]
            }
        };
        let mut chosen = None;
        for name in &names {
            let first_line = args.header_line.map_or(1, usize::from);
            let sheet = Self::read(&mut workbook, name, first_line);
            let sheet = sheet.with_context(|| format!("the sheet `{}`", excerpt(name)))?;
            let sample = sheet.rows().take(SAMPLE_SIZE).collect::<Result<Vec<_>>>()?;
            if sample.is_empty() {
                continue;
            }
            let table = Table::new(&sample, args.header_line.is_some(), wanted, false)?;
            let has_wanted = table.header().has_cells_named(wanted);
            if has_wanted || chosen.is_none() {
                chosen = Some((name, sheet, table));
            }
            if has_wanted {
                break;
            }
        }
        let (name, sheet, table) = chosen.context("every sheet that is shown is empty")?;
        if names.len() > 1 {
            let (name, names) = (excerpt(name), listed(&names));
            note(format!("{}: reading the sheet `{name}`; --sheet names one of [{names}]", file.name));
        }
        Ok((sheet, table))
    }

    pub fn rows(&self) -> impl Iterator<Item = Result<RawRow>> + use<> {
        let bounds = self.bounds;
        let lines = BufReader::new(self.stored.reading()).lines();
        lines.map(move |line| Ok(serde_json::from_str::<StoredRow>(&line?)?.spread(bounds)))
    }

    fn read(workbook: &mut Workbook, name: &str, first_line: usize) -> Result<Self> {
        let mut writer = RowWriter::new(first_line)?;
        match workbook {
            Workbook::Ods(ods) => ods.read(name, &mut writer)?,
            Workbook::Excel(excel) => {
                for range in cells::merged_ranges(excel, name)? {
                    writer.merge_down(range.start.0, range.start.1, range.end.0);
                }
                cells::read(excel, name, &mut |row, column, cell| writer.add(row, column, cell))?;
            }
        }
        let (file, bounds) = writer.finish()?;
        Ok(Self { stored: Origin::of_file(file)?, bounds })
    }
}

fn open(file: &UserFile) -> Result<Workbook> {
    if let Ok(mut archive) = zip::ZipArchive::new(file.origin.reading()) {
        for index in 0..archive.len() {
            let part = archive.by_index_raw(index)?;
            let is_held =
                HELD_PARTS.iter().any(|held| String::from_utf8_lossy(part.name_raw()).contains(held));
            ensure!(!is_held || part.size() <= MAX_HELD_BYTES, rows::TOO_LARGE);
        }
        if let Some(ods) = Ods::open(archive) {
            return Ok(Workbook::Ods(ods));
        }
    }
    let Ok(workbook) = calamine::open_workbook_auto_from_rs(file.origin.reading()) else {
        bail!("it is damaged, has a password, or is an archive and not a workbook; save it as .xlsx or CSV");
    };
    Ok(Workbook::Excel(workbook.into()))
}

impl Workbook {
    /// Gives each sheet's name, and whether it is one of cells that is shown.
    fn sheets(&mut self) -> Result<Vec<(String, bool)>> {
        let describe = |sheet: &calamine::Sheet| {
            (sheet.name.clone(), sheet.typ == SheetType::WorkSheet && sheet.visible == SheetVisible::Visible)
        };
        match self {
            Self::Excel(excel) => Ok(excel.sheets_metadata().iter().map(describe).collect()),
            Self::Ods(ods) => ods.sheets(),
        }
    }
}

fn listed(names: &[String]) -> String {
    Vec::from_iter(names.iter().map(|name| format!("`{}`", excerpt(name)))).join(", ")
}
