//! Users' files as streams of numbered records, however they were saved.
//!
//! A record that cannot be read comes with its problem, so that it is reported and the others go on.
//!
//! Bytes come from an `origin`, and `text` decodes them. `delimited`, `json`, `workbook` and `parquet` each read a
//! format, and `table` finds the records among the rows of CSV or a sheet. `source` puts these together.

mod args;
mod delimited;
mod file;
mod header;
pub mod json;
mod origin;
mod parquet;
mod record;
mod records;
mod source;
mod table;
mod text;
mod workbook;

use std::path::Path;

use anyhow::{Result, ensure};

pub use self::parquet::ParquetFile;
pub use args::ReadingArgs;
pub use file::UserFile;
pub use record::{EMPTY, Record};
pub use records::Records;
pub use source::{Input, Kind, STATE};

/// Reads a file of UTF-8 that `--encoding` does not apply to, with `\n` line ends.
pub fn read_text(path: &Path) -> Result<String> {
    let file = UserFile::open(path, text::Decoding::UTF_8_ONLY)?;
    ensure!(file.is_text(), "{} is a workbook, an archive or Parquet, not text", file.name);
    file.whole_text()
}

/// Gives a path as messages give it.
pub fn name(path: &Path) -> String {
    if path == Path::new("-") { "standard input".into() } else { path.display().to_string() }
}
