//! A user's file, known by its first bytes to be text, compressed text, a workbook or Parquet.

use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use flate2::read::MultiGzDecoder;
use gavel_protocol::decisions;
use serde::Deserialize;

use super::origin::{Origin, Reading};
use super::text::{Decoding, Text, count_lines};
use super::{Records, json};

const BUFFER_BYTES: usize = 64 << 10;
/// The opening has this many bytes, or as many more as it takes to hold a few lines.
const OPENING_BYTES: usize = 256 << 10;
const OPENING_LINES: usize = 8;
const MAX_OPENING_BYTES: usize = 8 << 20;
/// xz, bzip2, 7z, PDF, Arrow, Avro and SQLite; and a workbook or Parquet inside a compressed file.
const BINARY_SIGNATURES: [&[u8]; 9] = [
    b"\xfd7zXZ",
    b"BZh91AY",
    b"7z\xbc\xaf",
    b"%PDF-",
    b"ARROW1",
    b"Obj\x01",
    b"SQLite format",
    b"PK\x03\x04",
    b"PAR1",
];

#[derive(Clone)]
pub struct UserFile {
    /// As messages give it.
    pub name: Arc<str>,
    pub(super) origin: Arc<Origin>,
    pub(super) container: Container,
    decoding: Decoding,
    /// The start of its text, which decides how the rest is read. It ends with a line if it holds a whole one.
    pub(super) opening: Arc<str>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Container {
    Plain,
    Gzip,
    Zstd,
    Workbook,
    Parquet,
}

#[derive(Deserialize)]
struct Label {
    format: String,
    version: u32,
}

impl UserFile {
    pub(super) fn open(path: &Path, decoding: Decoding) -> Result<Self> {
        let name: Arc<str> = super::name(path).into();
        let cannot_read = || format!("cannot read {name}");
        let origin = Origin::open(path).with_context(cannot_read)?;
        let mut signature = Vec::new();
        origin.reading().take(4).read_to_end(&mut signature).with_context(cannot_read)?;
        let container = match signature[..] {
            [0x1f, 0x8b, ..] => Container::Gzip,
            // The second is a skippable frame, with which pzstd begins.
            [0x28, 0xb5, 0x2f, 0xfd] | [0x50, 0x2a, 0x4d, 0x18] => Container::Zstd,
            // An .xls workbook is an OLE file, and the others are zip archives.
            [b'P', b'K', 3, 4] | [0xd0, 0xcf, 0x11, 0xe0] => Container::Workbook,
            [b'P', b'A', b'R', b'1'] => Container::Parquet,
            _ => Container::Plain,
        };
        let mut file = Self { name: name.clone(), origin, container, decoding, opening: "".into() };
        if !file.is_text() {
            file.origin.drain().with_context(cannot_read)?;
            return Ok(file);
        }
        ensure!(
            !file.is_binary(),
            "{name} is not text, or is UTF-16 without a byte order mark; unpack it, or save it as UTF-8"
        );
        file.opening = file.read_opening().map_err(|error| file.failure(error))?.into();
        Ok(file)
    }

    pub fn is_text(&self) -> bool {
        matches!(self.container, Container::Plain | Container::Gzip | Container::Zstd)
    }

    /// Whether `gavel serve --decision-log` wrote it. It fails if that was a later gavel, with another format.
    pub fn is_decision_log(&self) -> Result<bool> {
        // The first line may have been cut off, by `tail -c` or by a crash.
        let mut labels = self.opening.lines().take(2).flat_map(serde_json::from_str::<Label>);
        let Some(Label { version, .. }) = labels.find(|label| label.format == decisions::FORMAT) else {
            return Ok(false);
        };
        ensure!(
            version <= decisions::VERSION,
            "{} has format version {version}, and this gavel reads versions up to {}",
            self.name,
            decisions::VERSION
        );
        Ok(true)
    }

    pub fn whole_text(&self) -> Result<String> {
        let mut whole = String::new();
        self.scan(|piece| whole.push_str(piece))?;
        Ok(whole)
    }

    /// Decodes all of a file, so that bad bytes stop a run before it begins, and counts the lines.
    ///
    /// A pipe is left alone, since its end may be far off.
    pub fn check_text(&self) -> Result<Option<usize>> {
        if self.origin.is_pipe() {
            return Ok(None);
        }
        let mut lines = 0;
        self.scan(|piece| lines += count_lines(piece))?;
        Ok(Some(lines))
    }

    /// Reads it as JSON records, for the last time.
    pub fn json_records(&self) -> Records {
        let file = self.clone();
        Records::spawn(self.name.clone(), move |emit| {
            let text = file.text(file.origin.last_reading())?;
            Ok(json::read(text, &file.opening, emit)?)
        })
    }

    pub(super) fn text(&self, reading: Reading) -> io::Result<Text> {
        Ok(Text::new(self.bytes(reading)?, self.decoding))
    }

    fn bytes(&self, reading: Reading) -> io::Result<Box<dyn BufRead + Send>> {
        fn buffered(bytes: impl Read + Send + 'static) -> Box<dyn BufRead + Send> {
            Box::new(BufReader::with_capacity(BUFFER_BYTES, bytes))
        }
        Ok(match self.container {
            Container::Gzip => buffered(MultiGzDecoder::new(reading)),
            Container::Zstd => buffered(zstd::Decoder::new(reading)?),
            _ => buffered(reading),
        })
    }

    fn scan(&self, mut take: impl FnMut(&str)) -> Result<()> {
        let mut scan = || {
            let mut text = self.text(self.origin.reading())?;
            while text.fill()? {
                take(text.pending());
                text.consume(text.pending().len());
            }
            Ok(())
        };
        scan().map_err(|error| self.failure(error))
    }

    /// Whether it begins as no text does. Read as a legacy code page, any bytes would pass for text.
    fn is_binary(&self) -> bool {
        let Ok(mut bytes) = self.bytes(self.origin.reading()) else { return false };
        let Ok(start) = bytes.fill_buf() else { return false };
        let is_wide = self.decoding.is_wide_for(start);
        (!is_wide && start.iter().take(2).any(|&byte| byte == 0))
            || BINARY_SIGNATURES.iter().any(|other| start.starts_with(other))
    }

    fn read_opening(&self) -> io::Result<String> {
        let mut text = self.text(self.origin.reading())?;
        while text.fill()? {
            let opening = text.pending();
            let lines = count_lines(opening);
            let is_enough =
                opening.len() >= if lines >= OPENING_LINES { OPENING_BYTES } else { MAX_OPENING_BYTES };
            // A table needs its header and a row, and JSON only one line.
            let has_a_record = lines >= if opening.starts_with('{') { 1 } else { 2 };
            if is_enough || (has_a_record && self.origin.is_idle()) {
                return Ok(opening[..opening.rfind('\n').map_or(opening.len(), |end| end + 1)].into());
            }
        }
        Ok(text.pending().into())
    }

    fn failure(&self, error: io::Error) -> anyhow::Error {
        super::records::failure_of(&self.name, &error.into())
    }
}
