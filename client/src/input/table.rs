//! Records from CSV, each an object of text by column name. Cells are trimmed and never read as numbers.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use gavel_protocol::{Content, excerpt};

use super::Record;

const DELIMITERS: [u8; 4] = *b",;\t|";
/// How many records decide the delimiter and the header.
const SAMPLE_SIZE: usize = 200;

pub struct Table {
    pub columns: Vec<String>,
    pub records: Vec<Record>,
    /// The header's line, if text above it was taken for a title.
    pub guessed_header: Option<usize>,
}

/// A record as it is split from the text, before it is known to be a title, the header or data.
struct RawRecord<'a> {
    line: usize,
    text: &'a str,
    cells: Vec<String>,
    /// False if a cell opens with a quote and does not end with one. `cells` is then empty.
    well_quoted: bool,
}

impl Table {
    pub fn parse(text: &str, delimiter: Option<u8>, header_line: Option<usize>) -> Result<Self> {
        // Excel names the delimiter in a first line such as `sep=;`.
        let hint = text.lines().next().and_then(|line| match line.trim_matches('"').as_bytes() {
            [b's', b'e', b'p', b'=', delimiter, ..] if delimiter.is_ascii() => Some(*delimiter),
            _ => None,
        });
        let first_line = header_line.unwrap_or(if hint.is_some() { 2 } else { 1 });
        let delimiter = delimiter.or(hint).unwrap_or_else(|| guess_delimiter(text, first_line));
        let raw: Vec<_> = raw_records(text, delimiter, first_line).collect();
        let titles = if header_line.is_some() { 0 } else { count_titles(&raw) };
        let (header, body) = raw[titles..].split_first().context("there is no header row")?;
        let columns = column_names(header, body)?;
        let records =
            body.iter().map(|record| Record::new(record.line, record.text, record.by_column(&columns)));
        Ok(Self { records: records.collect(), columns, guessed_header: (titles > 0).then_some(header.line) })
    }
}

impl RawRecord<'_> {
    /// The number of cells up to the last that holds something.
    fn extent(&self) -> usize {
        self.cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1)
    }

    fn by_column(&self, columns: &[String]) -> Result<Content, String> {
        let cells = self.cells.len();
        let expected = columns.len();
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

/// Splits the text from `first_line` on into records, and leaves out the empty ones. A record with a stray
/// quote ends with its line, not with the next quote.
///
/// The `csv` crate will not do here: it accepts any quoting, so one stray quote swallows later records.
fn raw_records(text: &str, delimiter: u8, first_line: usize) -> impl Iterator<Item = RawRecord<'_>> {
    debug_assert!(first_line >= 1);
    let mut rest = text.splitn(first_line, '\n').nth(first_line - 1).unwrap_or_default();
    let mut line = first_line;
    let next = move || {
        let first = rest.lines().next()?;
        let record = match cells(rest, delimiter.into()) {
            Some((cells, length)) => RawRecord { line, text: &rest[..length], cells, well_quoted: true },
            None => RawRecord { line, text: first, cells: Vec::new(), well_quoted: false },
        };
        line += record.text.matches('\n').count() + 1;
        rest = rest.get(record.text.len() + 1..).unwrap_or_default();
        Some(record)
    };
    std::iter::from_fn(next).filter(|record| record.extent() > 0 || !record.well_quoted)
}

/// The first record's cells and its length, unless a cell that opens with a quote does not end with one.
fn cells(text: &str, delimiter: char) -> Option<(Vec<String>, usize)> {
    let is_padding = |c: char| c == ' ' && c != delimiter;
    let mut cells = Vec::new();
    let mut rest = text;
    loop {
        if let Some(quoted) = rest.trim_start_matches(is_padding).strip_prefix('"') {
            let mut end = quoted.find('"')?;
            // Inside quotes, two quotes stand for one and do not end the cell.
            while quoted[end..].starts_with("\"\"") {
                end += 2 + quoted[end + 2..].find('"')?;
            }
            cells.push(quoted[..end].trim().replace("\"\"", "\""));
            rest = quoted[end + 1..].trim_start_matches(is_padding);
        } else {
            let end = rest.find([delimiter, '\n']).unwrap_or(rest.len());
            cells.push(rest[..end].trim().to_owned());
            rest = &rest[end..];
        }
        match rest.chars().next() {
            None | Some('\n') => return Some((cells, text.len() - rest.len())),
            _ => rest = rest.strip_prefix(delimiter)?,
        }
    }
}

/// The delimiter that splits most records into the same number of cells, or else a comma.
fn guess_delimiter(text: &str, first_line: usize) -> u8 {
    // Delimiters rank by the share of records that have the usual width, and then by that width.
    let regularity = |delimiter: u8| {
        let sample: Vec<_> = raw_records(text, delimiter, first_line).take(SAMPLE_SIZE).collect();
        let sound = sample.iter().filter(|record| record.well_quoted && record.cells.len() > 1);
        let (width, count) = most_common(sound.map(|record| record.cells.len()))?;
        (count * 2 > sample.len()).then_some((count * SAMPLE_SIZE / sample.len(), width))
    };
    // `max_by_key` takes the last of equals, so reversing lets the earliest delimiter win a tie.
    DELIMITERS.into_iter().rev().max_by_key(|&delimiter| regularity(delimiter)).unwrap_or(b',')
}

/// Counts the titles, which are the records above the header. The header is the first record that is at
/// least as wide as most are.
fn count_titles(records: &[RawRecord]) -> usize {
    let sample = &records[..records.len().min(SAMPLE_SIZE)];
    let Some((usual, _)) = most_common(sample.iter().map(RawRecord::extent).filter(|&extent| extent > 0))
    else {
        return 0;
    };
    let titles = sample.iter().position(|record| record.extent() >= usual).unwrap_or(0);
    let [.., last, header] = &sample[..=titles] else { return 0 };
    // If a narrower record with several cells lies directly above that one, it is the real header, and the
    // records below it have too many cells.
    let is_title = last.extent() <= 1 || last.cells.len() >= usual || last.line + 1 < header.line;
    if is_title { titles } else { 0 }
}

/// The smallest of the most common values, and how often it occurs.
fn most_common(values: impl Iterator<Item = usize>) -> Option<(usize, usize)> {
    let mut counts = BTreeMap::new();
    for value in values {
        *counts.entry(value).or_insert(0) += 1;
    }
    counts.into_iter().rev().max_by_key(|&(_, count)| count)
}

fn column_names(header: &RawRecord, body: &[RawRecord]) -> Result<Vec<String>> {
    ensure!(header.well_quoted, "line {}: a quote in the header is not closed", header.line);
    let used = body.iter().map(RawRecord::extent).fold(header.extent(), usize::max);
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
