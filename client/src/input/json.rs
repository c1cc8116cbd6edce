//! Records from JSON Lines, from values that each span several lines, or from one array.

use std::io;

use gavel_protocol::Content;
use serde::de::IgnoredAny;

use super::Record;
use super::records::Emit;
use super::text::Text;

/// `opening` is the start of the text.
pub(super) fn read(mut text: Text, opening: &str, emit: Emit) -> io::Result<()> {
    if is_one_array(opening) {
        return read_array(text, emit);
    }
    while skip_space(&mut text)?.is_some() {
        // After a mistake, only a line's end can tell where the next record begins.
        let length = match measure_value(&mut text)? {
            Some(length) if ends_a_record(&text.pending()[length..]) => length,
            _ => text.first_line()?.len(),
        };
        if !emit(take_record(&mut text, length)) {
            break;
        }
    }
    Ok(())
}

/// Reads all the records of a text that is in memory.
pub fn records(text: &str) -> io::Result<Vec<Record>> {
    let mut records = Vec::new();
    read(Text::of(text), text, &mut |record| {
        records.push(record);
        true
    })?;
    Ok(records)
}

pub fn parse(text: &str) -> Result<Content, String> {
    Content::parse(text.as_bytes()).map_err(|error| error.message.trim_start_matches("the body: ").to_owned())
}

/// Lines that each hold an array begin in the same way, but more follows the first.
fn is_one_array(opening: &str) -> bool {
    let opening = opening.trim();
    opening.starts_with('[')
        && match first_value(opening) {
            Ok(length) => length == opening.len(),
            Err(error) => error.is_eof() || opening.lines().next().map(str::trim_end) == Some("["),
        }
}

fn read_array(mut text: Text, emit: Emit) -> io::Result<()> {
    let mistake = |text: &Text| {
        io::Error::other(format!("line {}: the array is not valid JSON from here on", text.line()))
    };
    skip_space(&mut text)?;
    text.consume(1);
    while skip_space(&mut text)? != Some(']') {
        let length = measure_value(&mut text)?.ok_or_else(|| mistake(&text))?;
        if !emit(take_record(&mut text, length)) {
            return Ok(());
        }
        match skip_space(&mut text)? {
            Some(',') => text.consume(1),
            Some(']') => {}
            _ => return Err(mistake(&text)),
        }
    }
    text.consume(1);
    skip_space(&mut text)?.map_or(Ok(()), |_| Err(mistake(&text)))
}

/// Consumes white space, and gives the character after it. Joined files may each begin with a byte order mark.
fn skip_space(text: &mut Text) -> io::Result<Option<char>> {
    loop {
        let rest = text.pending().trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        let next = rest.chars().next();
        text.consume(text.pending().len() - rest.len());
        if next.is_some() || !text.fill()? {
            return Ok(next);
        }
    }
}

/// Reads on until the pending text begins with a whole value, and gives its length. It gives `None` for a mistake.
fn measure_value(text: &mut Text) -> io::Result<Option<usize>> {
    loop {
        let known = text.pending().len();
        let measured = match first_value(text.pending()) {
            // A number at the very end may go on.
            Ok(length) if length < known => return Ok(Some(length)),
            Err(error) if !error.is_eof() => return Ok(None),
            unfinished => unfinished.ok(),
        };
        // Parsing again after every read would take a time that grows with the square of a value's length.
        let mut has_more = text.fill()?;
        while has_more && text.pending().len() < 2 * known && !text.pending().ends_with('\n') {
            has_more = text.fill()?;
        }
        if text.pending().len() == known {
            return Ok(measured);
        }
    }
}

fn first_value(text: &str) -> serde_json::Result<usize> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    values.next().transpose()?;
    Ok(values.byte_offset())
}

fn ends_a_record(after: &str) -> bool {
    after.trim_start_matches([' ', '\t']).chars().next().is_none_or(|next| "\n{[\u{feff}".contains(next))
}

fn take_record(text: &mut Text, length: usize) -> Record {
    let source = &text.pending()[..length];
    // The parser counts lines from the record's start, so its "line 1" would mislead.
    let content = parse(source).map_err(|problem| problem.replace(" line 1 column", " column"));
    let record = Record::new(text.line(), source, content);
    text.consume(length);
    record
}
