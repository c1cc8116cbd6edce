//! A table's records, each an object of text by column name, found below its titles and its header.

use std::borrow::Cow;
use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use gavel_protocol::{Content, excerpt};

use super::Record;

/// How many records decide the delimiter and the header.
pub const SAMPLE_SIZE: usize = 200;
/// A cell with more words than this is more likely a value than a column's name.
const MAX_NAME_WORDS: usize = 3;

pub struct Table {
    pub columns: Vec<String>,
    pub records: Vec<Record>,
    /// The header's line, if text above it was taken for a title.
    pub guessed_header: Option<usize>,
}

/// A record that is not empty, before it is known to be a title, the header or data.
pub struct RawRecord<'a> {
    pub line: usize,
    pub text: Cow<'a, str>,
    /// They are trimmed, and never read as numbers.
    pub cells: Vec<String>,
    /// False if a cell opens with a quote and does not end with one. `cells` is then empty.
    pub well_quoted: bool,
}

impl Table {
    pub fn new(raw: &[RawRecord], begins_with_header: bool) -> Result<Self> {
        let titles = if begins_with_header { 0 } else { count_titles(raw) };
        let (header, body) = raw[titles..].split_first().context("there is no header row")?;
        let columns = column_names(header, body)?;
        let records =
            body.iter().map(|record| Record::new(record.line, &record.text, record.by_column(&columns)));
        Ok(Self { records: records.collect(), columns, guessed_header: (titles > 0).then_some(header.line) })
    }
}

impl RawRecord<'_> {
    /// The number of cells up to the last that holds something.
    pub fn extent(&self) -> usize {
        self.cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1)
    }

    fn could_be_names(&self) -> bool {
        let is_value = |cell: &String| {
            cell.starts_with(|c: char| c.is_ascii_digit()) || cell.split_whitespace().count() > MAX_NAME_WORDS
        };
        !self.cells.iter().any(is_value)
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

/// Counts the titles, which are the records above the header. The header is the first record that is at
/// least as wide as most are.
fn count_titles(records: &[RawRecord]) -> usize {
    let sample = &records[..records.len().min(SAMPLE_SIZE)];
    let Some((usual, _)) = most_common(sample.iter().map(RawRecord::extent).filter(|&extent| extent > 0))
    else {
        return 0;
    };
    let titles = sample.iter().position(|record| record.extent() >= usual).unwrap_or(0);
    let [.., last, wide] = &sample[..=titles] else { return 0 };
    if last.extent() <= 1 || last.line + 1 < wide.line {
        return titles;
    }
    // A narrower record with several cells lies directly above. If it has fewer cells, it is the real header, and
    // the records below it have too many.
    if last.cells.len() < usual {
        return 0;
    }
    // Otherwise it is a title, or a header whose last columns have no names. Taking a title for the header loses no
    // record, so it counts as one only if the wide record stands out from those below it.
    let below = &sample[titles + 1..];
    let stands_out =
        wide.could_be_names() && (!last.could_be_names() || !below.iter().any(RawRecord::could_be_names));
    if stands_out { titles } else { titles - 1 }
}

/// The smallest of the most common values, and how often it occurs.
pub fn most_common(values: impl Iterator<Item = usize>) -> Option<(usize, usize)> {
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
