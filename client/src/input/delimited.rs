//! The rows of CSV, with any of the usual delimiters.
//!
//! `csv::Reader` accepts any quoting, so one stray quote would swallow later rows. Each row is therefore compared
//! with the text that it came from, and after a bad one the reader begins again on the next line.

use std::io::{self, ErrorKind, Read};
use std::ops::Range;

use super::header::{SAMPLE_SIZE, most_common};
use super::table::RawRow;
use super::text::{Text, count_lines};

const DELIMITERS: [u8; 4] = *b",;\t|";

#[derive(Clone, Copy)]
pub struct Layout {
    pub delimiter: u8,
    /// The lines above this one are not read.
    pub first_line: usize,
}

/// The rows that are not empty.
pub struct Rows {
    /// It is `None` only while it is being replaced.
    reader: Option<csv::Reader<Lookahead>>,
    layout: Layout,
    cells: csv::StringRecord,
}

/// Hands the reader the pending text without consuming it.
struct Lookahead {
    text: Text,
    /// How many bytes of it the reader has been given.
    given: usize,
}

enum Quoting {
    Sound,
    /// These spaces come before an opening quote, which the reader therefore took for text.
    Padded(Range<usize>),
    Broken,
}

impl Layout {
    /// `opening` is the start of the text, and `wanted` are the columns that the user has named.
    pub fn of(opening: &str, delimiter: Option<u8>, header_line: Option<usize>, wanted: &[String]) -> Self {
        // Excel names the delimiter in a first line such as `sep=;`.
        let hint = opening.lines().next().and_then(|line| match line.trim_matches('"').as_bytes() {
            [b's', b'e', b'p', b'=', delimiter, ..] if delimiter.is_ascii() => Some(*delimiter),
            _ => None,
        });
        let first_line = header_line.unwrap_or(if hint.is_some() { 2 } else { 1 });
        let regularity = |&delimiter: &u8| {
            let sample = Self { delimiter, first_line }.sample(opening);
            let has_wanted =
                |row: &RawRow| !wanted.is_empty() && row.cells.len() > 1 && row.has_cells_named(wanted);
            (sample.iter().any(has_wanted), regularity(&sample))
        };
        // `max_by_key` takes the last of equals, so reversing lets the earliest delimiter win a tie.
        let guess = || DELIMITERS.into_iter().rev().max_by_key(regularity);
        Self { delimiter: delimiter.or(hint).or_else(guess).unwrap_or(b','), first_line }
    }

    pub fn sample(self, opening: &str) -> Vec<RawRow> {
        Rows::new(Text::of(opening), self).map_while(Result::ok).take(SAMPLE_SIZE).collect()
    }
}

/// Ranks a delimiter by the share of rows that it splits alike, and then by their width.
fn regularity(sample: &[RawRow]) -> Option<(usize, usize)> {
    // In a short table, a footer could outnumber the rows.
    let last_split = sample.iter().rposition(|row| row.cells.len() > 1)?;
    let has_footer =
        sample.get(last_split + 1).is_some_and(|row| row.follows_a_gap_after(&sample[last_split]));
    let sample = if has_footer { &sample[..=last_split] } else { sample };
    let widths = Vec::from_iter(sample.iter().map(|row| row.cells.len()).filter(|&width| width > 1));
    let first = sample.first()?.cells.len();
    // Some exports leave out the empty cells at a row's end, so a row may be narrower than the header.
    let fit_the_first = widths.iter().all(|&width| width <= first);
    let (width, count) = if fit_the_first { (first, widths.len()) } else { most_common(widths.into_iter())? };
    (count * 2 > sample.len()).then_some((count * SAMPLE_SIZE / sample.len(), width))
}

impl Rows {
    pub fn new(text: Text, layout: Layout) -> Self {
        Self { reader: Some(reader_of(text, layout.delimiter)), layout, cells: csv::StringRecord::new() }
    }

    fn read(&mut self) -> io::Result<Option<RawRow>> {
        while self.text().line() < self.layout.first_line && self.skip_line()?.is_some() {}
        loop {
            let reader = self.reader.as_mut().expect("it is always put back");
            let before = reader.position().byte();
            let length = match reader.read_record(&mut self.cells).map_err(into_io_error) {
                Ok(false) => return Ok(None),
                Ok(true) => (reader.position().byte() - before) as usize,
                // A quote that is never closed makes a row of all that follows it.
                Err(error) if error.kind() == ErrorKind::FileTooLarge => return self.skip_line(),
                Err(error) => return Err(error),
            };
            let Lookahead { text, given } = reader.get_mut();
            *given -= length;
            let skipped =
                text.pending()[..length].len() - skip_blank(&text.pending()[..length], before == 0).len();
            text.consume(skipped);
            let source = &text.pending()[..length - skipped];
            match check_quoting(source, &self.cells, self.layout.delimiter.into()) {
                Quoting::Broken => return self.skip_line(),
                Quoting::Padded(spaces) => {
                    text.delete(spaces);
                    self.restart();
                }
                Quoting::Sound => {
                    let shown = source.strip_suffix('\n').unwrap_or(source);
                    let row = RawRow {
                        line: text.line(),
                        last_line: text.line() + count_lines(shown),
                        text: shown.into(),
                        cells: self.cells.iter().map(|cell| cell.trim().to_owned()).collect(),
                        ..RawRow::default()
                    };
                    text.consume(length - skipped);
                    if row.extent() > 0 {
                        return Ok(Some(row));
                    }
                }
            }
        }
    }

    /// Consumes one line, and gives it as a row whose quoting is broken.
    fn skip_line(&mut self) -> io::Result<Option<RawRow>> {
        let text = self.text();
        let line = text.line();
        let skipped = text.first_line()?.to_owned();
        let length = text.pending().len().min(skipped.len() + 1);
        text.consume(length);
        self.restart();
        let row = RawRow {
            line,
            last_line: line,
            has_stray_quote: !skipped.is_empty(),
            text: skipped,
            ..RawRow::default()
        };
        Ok((length > 0).then_some(row))
    }

    /// Makes the reader forget what it has read ahead.
    fn restart(&mut self) {
        let text = self.reader.take().map(|reader| reader.into_inner().text);
        self.reader = text.map(|text| reader_of(text, self.layout.delimiter));
    }

    fn text(&mut self) -> &mut Text {
        &mut self.reader.as_mut().expect("it is always put back").get_mut().text
    }
}

impl Iterator for Rows {
    type Item = io::Result<RawRow>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            match self.read() {
                Ok(Some(row)) if row.text.is_empty() => continue,
                other => return other.transpose(),
            }
        }
    }
}

impl Read for Lookahead {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.given == self.text.pending().len() {
            self.text.fill()?;
        }
        let count = (&self.text.pending().as_bytes()[self.given..]).read(buffer)?;
        self.given += count;
        Ok(count)
    }
}

fn reader_of(text: Text, delimiter: u8) -> csv::Reader<Lookahead> {
    let mut builder = csv::ReaderBuilder::new();
    builder.has_headers(false).flexible(true).delimiter(delimiter).from_reader(Lookahead { text, given: 0 })
}

/// Skips what the reader skips before a row: empty lines, and at its own start a byte order mark.
fn skip_blank(source: &str, is_first: bool) -> &str {
    source.strip_prefix('\u{feff}').filter(|_| is_first).unwrap_or(source).trim_start_matches('\n')
}

/// Checks that `source` spells these cells: each as it is, or between quotes with its own quotes doubled.
fn check_quoting(source: &str, cells: &csv::StringRecord, delimiter: char) -> Quoting {
    let is_padding = |c: char| c == ' ' && c != delimiter;
    let mut rest = source;
    for cell in cells.iter().take_while(|_| source.contains('"')) {
        let unpadded = rest.trim_start_matches(is_padding);
        let after = match unpadded.strip_prefix('"') {
            None => rest.strip_prefix(cell),
            Some(_) if unpadded.len() < rest.len() => {
                return Quoting::Padded(source.len() - rest.len()..source.len() - unpadded.len());
            }
            Some(quoted) => quoted
                .strip_prefix(&cell.trim_end_matches(is_padding).replace('"', "\"\""))
                .and_then(|end| end.trim_start_matches(is_padding).strip_prefix('"'))
                .map(|after| after.trim_start_matches(is_padding)),
        };
        match after.and_then(|after| after.strip_prefix([delimiter, '\n']).or(after.is_empty().then_some("")))
        {
            Some(next) => rest = next,
            None => return Quoting::Broken,
        }
    }
    Quoting::Sound
}

fn into_io_error(error: csv::Error) -> io::Error {
    match error.into_kind() {
        csv::ErrorKind::Io(error) => error,
        other => io::Error::other(format!("{other:?}")),
    }
}
