//! Users' files as numbered records, however they were saved.
//!
//! A record that cannot be read is kept with its problem, so that it is reported and the others go on.

mod delimited;
mod file;
pub mod json;
mod table;
pub mod workbook;

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Encoding, UTF_8};
use gavel_protocol::Content;

use crate::terminal::note;
pub use file::{Kind, ReadingArgs, RecordFile};

pub struct Record {
    /// Where the record begins, counting from 1 as an editor does.
    pub line: usize,
    /// The record's value, or its text if it could not be read.
    pub content: Content,
    /// Why the record could not be read.
    pub problem: Option<String>,
}

impl Record {
    fn new(line: usize, text: &str, content: Result<Content, String>) -> Self {
        match content {
            Ok(content) => Self { line, content, problem: None },
            Err(problem) => Self { line, content: text.into(), problem: Some(problem) },
        }
    }
}

/// `-` is standard input.
pub fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = match path.to_str() {
        Some("-") => std::io::stdin().read_to_end(&mut bytes),
        _ => std::fs::File::open(path).and_then(|mut file| file.read_to_end(&mut bytes)),
    };
    read.with_context(|| format!("cannot read {}", name(path)))?;
    Ok(bytes)
}

/// The text of a file that `--encoding` does not apply to, with `\n` line ends.
pub fn read_text(path: &Path) -> Result<String> {
    let name = name(path);
    let bytes = read_bytes(path)?;
    ensure!(!workbook::is_one(&bytes), "{name} is a workbook or an archive, not text");
    decode(&name, &bytes, None, "save it as UTF-8 if that is wrong")
}

/// The text of a file of records, with `\n` line ends.
pub fn decode_records(name: &str, bytes: &[u8], encoding: Option<&'static Encoding>) -> Result<String> {
    decode(name, bytes, encoding, "--encoding names another")
}

fn decode(name: &str, bytes: &[u8], encoding: Option<&'static Encoding>, remedy: &str) -> Result<String> {
    let assumed = encoding.unwrap_or_else(|| {
        let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
        detector.feed(bytes, true);
        detector.guess(domain_for(bytes), Utf8Detection::Allow)
    });
    // A byte order mark overrides the assumed encoding.
    let (text, used, damaged) = assumed.decode(bytes);
    let text = with_line_feeds(&text);
    if damaged && let Some(line) = text.lines().position(|line| line.contains(char::REPLACEMENT_CHARACTER)) {
        bail!("{name}, line {}: not {} text; mend it, or save the file as UTF-8", line + 1, used.name());
    }
    ensure!(
        !text.chars().take(2).any(|c| c == '\0'),
        "{name} is not text, or is UTF-16 without a byte order mark; save it as UTF-8"
    );
    if encoding.is_none() && used == assumed && used != UTF_8 {
        note(format!("{name} is not UTF-8; reading it as {}; {remedy}", used.name()));
    }
    Ok(text)
}

/// Without a Western domain the detector takes the `£` of a price for `Ł`. With one, it never finds Polish or Czech.
fn domain_for(bytes: &[u8]) -> Option<&'static [u8]> {
    bytes.windows(2).any(|pair| matches!(pair, [0xa3, b'0'..=b'9'])).then_some(b"uk")
}

fn with_line_feeds(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}

pub fn parse_encoding(label: &str) -> Result<&'static Encoding, &'static str> {
    Encoding::for_label(label.as_bytes()).ok_or("not an encoding such as windows-1252, shift_jis or utf-16le")
}

/// A path as messages give it.
pub fn name(path: &Path) -> String {
    if path == Path::new("-") { "standard input".into() } else { path.display().to_string() }
}
