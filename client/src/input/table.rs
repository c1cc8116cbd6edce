//! Rows from CSV, each an object of text by column name. Cells are trimmed and never read as numbers.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use gavel_protocol::{Content, excerpt};

use super::Row;

const DELIMITERS: [u8; 4] = *b",;\t|";
/// How many records decide the delimiter and the header.
const SAMPLE: usize = 200;

pub struct Table {
    pub columns: Vec<String>,
    pub rows: Vec<Row>,
    /// The header's line, if text above it was taken for a title.
    pub guessed_header: Option<usize>,
}

struct Record<'a> {
    line: usize,
    text: &'a str,
    cells: Vec<String>,
    well_quoted: bool,
}

impl Table {
    pub fn parse(text: &str, delimiter: Option<u8>, header_line: Option<usize>) -> Result<Self> {
        // Excel's own way to name the delimiter.
        let hint = text.lines().next().and_then(|line| match line.trim_matches('"').as_bytes() {
            [b's', b'e', b'p', b'=', delimiter, ..] if delimiter.is_ascii() => Some(*delimiter),
            _ => None,
        });
        let first_line = header_line.unwrap_or(if hint.is_some() { 2 } else { 1 });
        let delimiter = delimiter.or(hint).unwrap_or_else(|| guess_delimiter(text, first_line));
        let records: Vec<_> = records(text, delimiter, first_line).collect();
        let titles = if header_line.is_some() { 0 } else { count_titles(&records) };
        let (header, body) = records[titles..].split_first().context("there is no header row")?;
        let columns = column_names(header, body)?;
        let rows = body.iter().map(|record| Row::new(record.line, record.text, record.by_column(&columns)));
        Ok(Self { rows: rows.collect(), columns, guessed_header: (titles > 0).then_some(header.line) })
    }
}

impl Record<'_> {
    /// The number of cells up to the last that holds something.
    fn extent(&self) -> usize {
        self.cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1)
    }

    fn by_column(&self, columns: &[String]) -> Result<Content, String> {
        let (cells, expected) = (self.cells.len(), columns.len());
        if !self.well_quoted {
            return Err(
                "a cell opens with a quote and does not end with one; inside quotes, write \" as \"\"".into(),
            );
        }
        if cells < expected || self.extent() > expected {
            let advice = if cells > expected { "; quote any cell that holds the delimiter" } else { "" };
            return Err(format!("the header has {expected} columns and this row has {cells}{advice}"));
        }
        let cells = self.cells.iter().map(|cell| cell.as_str().into());
        Ok(Content::Object(columns.iter().cloned().zip(cells).collect()))
    }
}

/// The records that hold something. One with a stray quote ends with its line, not with the next quote.
///
/// The `csv` crate's reader will not do here: it accepts any quoting, so one stray quote swallows rows.
fn records(text: &str, delimiter: u8, first_line: usize) -> impl Iterator<Item = Record<'_>> {
    let mut rest = text.splitn(first_line, '\n').nth(first_line - 1).unwrap_or_default();
    let mut line = first_line;
    let next = move || {
        let first = rest.lines().next()?;
        let (well_quoted, (cells, length)) = match cells(rest, delimiter.into()) {
            Some(read) => (true, read),
            None => (false, (Vec::new(), first.len())),
        };
        let record = Record { line, text: &rest[..length], cells, well_quoted };
        line += record.text.matches('\n').count() + 1;
        rest = rest.get(length + 1..).unwrap_or_default();
        Some(record)
    };
    std::iter::from_fn(next).filter(|record| record.extent() > 0 || !record.well_quoted)
}

/// The first record's cells and its length, unless a cell that opens with a quote does not end with one.
fn cells(text: &str, delimiter: char) -> Option<(Vec<String>, usize)> {
    let is_padding = |c: char| c == ' ' && c != delimiter;
    let (mut cells, mut rest) = (Vec::new(), text);
    loop {
        let cell;
        if let Some(quoted) = rest.trim_start_matches(is_padding).strip_prefix('"') {
            let mut end = quoted.find('"')?;
            while quoted[end..].starts_with("\"\"") {
                end += 2 + quoted[end + 2..].find('"')?;
            }
            cells.push(quoted[..end].trim().replace("\"\"", "\""));
            rest = quoted[end + 1..].trim_start_matches(is_padding);
        } else {
            (cell, rest) = rest.split_at(rest.find([delimiter, '\n']).unwrap_or(rest.len()));
            cells.push(cell.trim().to_owned());
        }
        match rest.chars().next() {
            None | Some('\n') => return Some((cells, text.len() - rest.len())),
            _ => rest = rest.strip_prefix(delimiter)?,
        }
    }
}

/// The delimiter that splits most records into the same number of cells, or else a comma.
fn guess_delimiter(text: &str, first_line: usize) -> u8 {
    let regularity = |delimiter: u8| {
        let sample: Vec<_> = records(text, delimiter, first_line).take(SAMPLE).collect();
        let sound = sample.iter().filter(|record| record.well_quoted && record.cells.len() > 1);
        let (width, count) = most_common(sound.map(|record| record.cells.len()))?;
        (count * 2 > sample.len()).then_some((count * SAMPLE / sample.len(), width))
    };
    DELIMITERS.into_iter().rev().max_by_key(|&delimiter| regularity(delimiter)).unwrap_or(b',')
}

/// Records above the header, which is the first one that is as wide as most.
fn count_titles(records: &[Record]) -> usize {
    let sample = &records[..records.len().min(SAMPLE)];
    let Some((usual, _)) = most_common(sample.iter().map(Record::extent).filter(|&extent| extent > 0)) else {
        return 0;
    };
    let titles = sample.iter().position(|record| record.extent() >= usual).unwrap_or(0);
    let [.., last, header] = &sample[..=titles] else { return 0 };
    // Several names right above wider rows are the header, and it is the rows that are wrong.
    let is_title = last.extent() <= 1 || last.cells.len() >= usual || last.line + 1 < header.line;
    if is_title { titles } else { 0 }
}

/// The smallest of the most common values, and how often it occurs.
fn most_common(values: impl Iterator<Item = usize>) -> Option<(usize, usize)> {
    let mut counts = BTreeMap::new();
    values.for_each(|value| *counts.entry(value).or_insert(0) += 1);
    counts.into_iter().rev().max_by_key(|&(_, count)| count)
}

fn column_names(header: &Record, body: &[Record]) -> Result<Vec<String>> {
    ensure!(header.well_quoted, "line {}: a quote in the header is not closed", header.line);
    let used = body.iter().map(Record::extent).fold(header.extent(), usize::max);
    let mut names: Vec<String> = Vec::new();
    for (index, cell) in header.cells.iter().take(used).enumerate() {
        let name = if cell.is_empty() { format!("column {}", index + 1) } else { cell.clone() };
        ensure!(!names.contains(&name), "line {}: two columns are named `{}`", header.line, excerpt(&name));
        names.push(name);
    }
    Ok(names)
}

pub fn parse_delimiter(given: &str) -> Result<u8, &'static str> {
    match given.as_bytes() {
        b"tab" | b"\\t" => Ok(b'\t'),
        [byte] if !b"\"\n".contains(byte) => Ok(*byte),
        _ => Err("give one ASCII character, or `tab`"),
    }
}
