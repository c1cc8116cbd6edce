//! Gathers a sheet's cells into rows, and stores each as it is finished.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{BufWriter, Write};

use anyhow::{Result, ensure};

use super::cells::Cell;
use crate::input::table::RawRow;

/// A sheet's million rows could each have a thousand characters.
const MAX_SHEET_BYTES: usize = 1 << 30;
pub const TOO_LARGE: &str = "a sheet may hold 1 GiB of text, and this has more; save it as CSV or Parquet";
/// A row has no more in any spreadsheet.
pub const MAX_COLUMNS: u32 = 1 << 14;

/// Rows are padded no further, so that a stray cell far to the right does not slow down every other row.
const MAX_PADDED_CELLS: usize = 256;

/// A row as it is stored. Its empty cells are left out, so a stray cell far to the right costs nothing.
#[derive(serde::Serialize, serde::Deserialize)]
pub struct StoredRow {
    line: usize,
    /// By column. A formula with no result has no text.
    cells: Vec<(usize, Option<String>)>,
}

/// How many rows a sheet has, and its first and last columns that hold anything.
#[derive(Clone, Copy)]
pub struct Bounds {
    pub rows: usize,
    left: usize,
    right: usize,
}

pub struct RowWriter {
    file: BufWriter<File>,
    first_line: usize,
    /// The last row of each range that is merged downwards, by the place of its first cell.
    merged: HashMap<(u32, u32), u32>,
    /// By column: a merged cell that reaches into later rows, and its last row.
    carried: BTreeMap<u32, (Cell, u32)>,
    row: u32,
    cells: BTreeMap<u32, Cell>,
    bounds: Bounds,
    bytes: usize,
}

impl RowWriter {
    /// The rows above `first_line` are left out.
    pub fn new(first_line: usize) -> Result<Self> {
        Ok(Self {
            file: BufWriter::new(tempfile::tempfile()?),
            first_line,
            merged: HashMap::new(),
            carried: BTreeMap::new(),
            row: 0,
            cells: BTreeMap::new(),
            bounds: Bounds { rows: 0, left: usize::MAX, right: 0 },
            bytes: 0,
        })
    }

    /// Says that a cell which is yet to come reaches down to `last_row`.
    pub fn merge_down(&mut self, row: u32, column: u32, last_row: u32) {
        if last_row > row {
            self.merged.insert((row, column), last_row);
        }
    }

    pub fn add(&mut self, row: u32, column: u32, cell: Cell) -> Result<()> {
        if cell.is_empty() {
            return Ok(());
        }
        ensure!(column < MAX_COLUMNS, "it is damaged: a cell lies beyond the last column");
        if row != self.row {
            self.store_row()?;
            self.row = row;
            self.carried.retain(|_, (_, last_row)| *last_row >= row);
        }
        if let Some(last_row) = self.merged.remove(&(row, column)) {
            self.carried.insert(column, (cell.clone(), last_row));
        }
        self.bounds.left = self.bounds.left.min(column as usize);
        self.bounds.right = self.bounds.right.max(column as usize);
        self.cells.insert(column, cell);
        Ok(())
    }

    pub fn finish(mut self) -> Result<(File, Bounds)> {
        self.store_row()?;
        Ok((self.file.into_inner()?, self.bounds))
    }

    fn store_row(&mut self) -> Result<()> {
        let mut cells = std::mem::take(&mut self.cells);
        let line = self.row as usize + 1;
        if cells.is_empty() || line < self.first_line {
            return Ok(());
        }
        for (&column, (cell, _)) in &self.carried {
            cells.entry(column).or_insert_with(|| cell.clone());
        }
        let stored =
            |(column, cell)| (column as usize, if let Cell::Text(text) = cell { Some(text) } else { None });
        let mut json =
            serde_json::to_vec(&StoredRow { line, cells: cells.into_iter().map(stored).collect() })?;
        json.push(b'\n');
        self.bytes += json.len();
        ensure!(self.bytes <= MAX_SHEET_BYTES, TOO_LARGE);
        self.bounds.rows += 1;
        Ok(self.file.write_all(&json)?)
    }
}

impl StoredRow {
    /// Gives the row with its empty cells, as the sheet's CSV would have it.
    pub fn spread(self, Bounds { left, right, .. }: Bounds) -> RawRow {
        let mut row = RawRow { line: self.line, last_line: self.line, ..RawRow::default() };
        for (column, text) in self.cells {
            row.cells.resize(column - left, String::new());
            if text.is_none() {
                row.uncomputed.push(column - left);
            }
            row.cells.push(text.unwrap_or_default());
        }
        row.cells.resize(row.cells.len().max(MAX_PADDED_CELLS.min(right + 1 - left)), String::new());
        row
    }
}
