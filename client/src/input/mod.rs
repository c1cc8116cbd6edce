//! Users' files as numbered rows, however they were saved. A row that cannot be read is still a row.

pub mod json;
pub mod table;

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Encoding, UTF_8};
use gavel_protocol::Content;

pub struct Row {
    /// Where the row begins, counting from 1 as an editor does.
    pub line: usize,
    /// For a row that could not be read, its text.
    pub content: Content,
    pub problem: Option<String>,
}

impl Row {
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
        !bytes.starts_with(b"PK\x03\x04") && !bytes.starts_with(b"\xd0\xcf\x11\xe0"),
        "{name} is a workbook or an archive, not text; save it as CSV"
    );
    let assumed = encoding.unwrap_or_else(|| guess_encoding(&bytes));
    let (text, used, damaged) = assumed.decode(&bytes);
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    if let Some(line) = text.lines().position(|line| damaged && line.contains('�')) {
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

/// A file with any UTF-8 beyond ASCII is UTF-8, so that one damaged byte cannot garble every row.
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
