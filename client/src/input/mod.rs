//! Users' files as numbered records, however they were saved.
//!
//! A record that cannot be read is kept with its problem, so that it is reported and the others go on.

pub mod json;
pub mod table;

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Encoding, UTF_8};
use gavel_protocol::Content;

/// An .xlsx workbook is a zip archive, and an .xls one is an OLE file. These are their first bytes.
const ZIP_SIGNATURE: &[u8] = b"PK\x03\x04";
const OLE_SIGNATURE: &[u8] = b"\xd0\xcf\x11\xe0";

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

/// A file's text with `\n` line ends. `-` is standard input.
pub fn read_text(path: &Path, encoding: Option<&'static Encoding>) -> Result<String> {
    let name = name(path);
    let mut bytes = Vec::new();
    let read = match path.to_str() {
        Some("-") => std::io::stdin().read_to_end(&mut bytes),
        _ => std::fs::File::open(path).and_then(|mut file| file.read_to_end(&mut bytes)),
    };
    read.with_context(|| format!("cannot read {name}"))?;
    ensure!(
        !bytes.starts_with(ZIP_SIGNATURE) && !bytes.starts_with(OLE_SIGNATURE),
        "{name} is a workbook or an archive, not text; save it as CSV"
    );
    let assumed = encoding.unwrap_or_else(|| guess_encoding(&bytes));
    // A byte order mark overrides the assumed encoding.
    let (text, used, damaged) = assumed.decode(&bytes);
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    if damaged && let Some(line) = text.lines().position(|line| line.contains(char::REPLACEMENT_CHARACTER)) {
        bail!("{name}, line {}: not {} text; mend it, or save the file as UTF-8", line + 1, used.name());
    }
    ensure!(
        !text.chars().take(2).any(|c| c == '\0'),
        "{name} is not text, or is UTF-16 without a byte order mark; save it as UTF-8"
    );
    if encoding.is_none() && used == assumed && used != UTF_8 {
        eprintln!("{name} is not UTF-8; reading it as {}", used.name());
    }
    Ok(text)
}

/// A file that holds any valid UTF-8 beyond ASCII is taken for UTF-8. Otherwise one damaged byte would make
/// it look like a legacy code page, and garble every record.
fn guess_encoding(bytes: &[u8]) -> &'static Encoding {
    if bytes.is_ascii() || bytes.utf8_chunks().any(|chunk| !chunk.valid().is_ascii()) {
        return UTF_8;
    }
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(bytes, true);
    detector.guess(None, Utf8Detection::Allow)
}

pub fn parse_encoding(label: &str) -> Result<&'static Encoding, &'static str> {
    Encoding::for_label(label.as_bytes()).ok_or("not an encoding such as windows-1252, shift_jis or utf-16le")
}

/// A path as messages give it.
pub fn name(path: &Path) -> String {
    if path == Path::new("-") { "standard input".into() } else { path.display().to_string() }
}

/// Refuses to write results over a file that they are made from.
pub fn ensure_distinct(output: &Path, input: &Path) -> Result<()> {
    let same =
        output.canonicalize().is_ok_and(|output| input.canonicalize().is_ok_and(|input| input == output));
    ensure!(!same, "{} is an input of this command; write the results to another file", output.display());
    Ok(())
}
