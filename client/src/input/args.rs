//! The flags that say how a file of records is read.

use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::Result;
use encoding_rs::Encoding;

use super::UserFile;
use super::text::Decoding;

#[derive(clap::Args)]
pub struct ReadingArgs {
    /// The format of a file of text [default: by its name, or else its first character]
    #[arg(long)]
    pub(super) format: Option<Format>,
    /// The encoding of a file of text that has no byte order mark, such as windows-1252 [default: utf-8]
    #[arg(long, value_parser = parse_encoding)]
    encoding: Option<&'static Encoding>,
    /// The CSV delimiter, if the guess is wrong
    #[arg(long, value_name = "CHARACTER", value_parser = parse_delimiter)]
    pub(super) delimiter: Option<u8>,
    /// The line of a table's header, if the guess is wrong
    #[arg(long, value_name = "N")]
    pub(super) header_line: Option<NonZeroUsize>,
    /// The sheet of a workbook [default: the first that is shown and has the --column]
    #[arg(long, value_name = "NAME")]
    pub(super) sheet: Option<String>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(super) enum Format {
    Csv,
    Jsonl,
}

impl ReadingArgs {
    /// Keeps only the encoding, for a file that the other flags are not about.
    pub fn for_another_file(&self) -> Self {
        Self { encoding: self.encoding, format: None, delimiter: None, header_line: None, sheet: None }
    }

    pub fn open(&self, path: &Path) -> Result<UserFile> {
        UserFile::open(path, Decoding::chosen_by_flag(self.encoding))
    }
}

impl Format {
    /// Goes by the extension, or by the one before that of a compressed file.
    pub fn named_by(name: &str) -> Option<Self> {
        let name = name.to_lowercase();
        match name.trim_end_matches(".gz").trim_end_matches(".zst").rsplit_once('.')?.1 {
            "csv" | "tsv" => Some(Self::Csv),
            "jsonl" | "ndjson" | "json" => Some(Self::Jsonl),
            _ => None,
        }
    }
}

fn parse_encoding(label: &str) -> Result<&'static Encoding, &'static str> {
    Encoding::for_label(label.as_bytes()).ok_or("not an encoding such as windows-1252, shift_jis or utf-16le")
}

fn parse_delimiter(given: &str) -> Result<u8, &'static str> {
    match given.as_bytes() {
        b"tab" | b"\\t" => Ok(b'\t'),
        [byte] if !b"\"\n".contains(byte) => Ok(*byte),
        _ => Err("give one ASCII character, or `tab`"),
    }
}
