//! A table from CSV, with any of the usual delimiters.

use anyhow::Result;

use super::table::{RawRecord, SAMPLE_SIZE, Table, most_common};

const DELIMITERS: [u8; 4] = *b",;\t|";

/// Also gives the delimiter.
pub fn parse(text: &str, delimiter: Option<u8>, header_line: Option<usize>) -> Result<(Table, u8)> {
    // Excel names the delimiter in a first line such as `sep=;`.
    let hint = text.lines().next().and_then(|line| match line.trim_matches('"').as_bytes() {
        [b's', b'e', b'p', b'=', delimiter, ..] if delimiter.is_ascii() => Some(*delimiter),
        _ => None,
    });
    let first_line = header_line.unwrap_or(if hint.is_some() { 2 } else { 1 });
    let delimiter = delimiter.or(hint).unwrap_or_else(|| guess_delimiter(text, first_line));
    let raw: Vec<_> = raw_records(text, delimiter, first_line).collect();
    Ok((Table::new(&raw, header_line.is_some())?, delimiter))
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
            Some((cells, length)) => {
                RawRecord { line, text: rest[..length].into(), cells, well_quoted: true }
            }
            None => RawRecord { line, text: first.into(), cells: Vec::new(), well_quoted: false },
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

pub fn parse_delimiter(given: &str) -> Result<u8, &'static str> {
    match given.as_bytes() {
        b"tab" | b"\\t" => Ok(b'\t'),
        [byte] if !b"\"\n".contains(byte) => Ok(*byte),
        _ => Err("give one ASCII character, or `tab`"),
    }
}
