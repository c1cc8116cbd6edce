//! The decision log's file. Only whole lines stay in it, and only its owner can read it.

use std::fs::{File, Permissions};
use std::io::{self, Seek, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use gavel_protocol::decisions::FORMAT;

/// The log holds users' text.
const PRIVATE: u32 = 0o600;

pub(super) struct LogFile {
    file: File,
    /// Whether the file ends in the middle of a line, which the next line must not continue.
    is_torn: bool,
}

impl LogFile {
    /// Creates the file, or opens one that is empty or a decision log already.
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            let file = File::options().read(true).append(true).create(true).mode(PRIVATE).open(path)?;
            let metadata = file.metadata()?;
            if !metadata.is_file() {
                return Ok(Self { file, is_torn: false });
            }
            let opening = format!(r#"{{"format":"{FORMAT}""#);
            let mut found = vec![0; opening.len()];
            let length = file.read_at(&mut found, 0)?;
            ensure!(
                opening.as_bytes().starts_with(&found[..length]),
                "it exists and is not a decision log; name another file"
            );
            file.set_permissions(Permissions::from_mode(PRIVATE)).context("it cannot be made private")?;
            let mut last = [b'\n'];
            file.read_at(&mut last, metadata.len().saturating_sub(1))?;
            Ok(Self { file, is_torn: last != [b'\n'] })
        };
        open().with_context(|| format!("--decision-log {}", path.display()))
    }

    /// Appends a line. If the disk takes only a part, that part is cut off again.
    pub fn append(&mut self, line: &str) -> io::Result<()> {
        if self.is_torn {
            self.file.write_all(b"\n")?;
            self.is_torn = false;
        }
        let written = self.file.write(line.as_bytes())?;
        let finished = self.file.write_all(&line.as_bytes()[written..]);
        if finished.is_err() {
            self.is_torn = self.cut_off(written as u64).is_err();
        }
        finished
    }

    fn cut_off(&mut self, bytes: u64) -> io::Result<()> {
        let end = self.file.stream_position()?;
        if end != self.file.metadata()?.len() {
            return Err(io::Error::other("another process has written since"));
        }
        self.file.set_len(end.saturating_sub(bytes))
    }
}
