//! The resume file: a private log of responses and of the outputs made from them. docs/ask.md has the format.

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, Read};
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::source::Stamped;

/// Version 1 had no fingerprints and no outputs. Its lines are valid in version 2.
const VERSION: u8 = 2;
/// Responses and features reveal much of the users' text.
const PRIVATE: u32 = 0o600;
/// A header is far shorter than this, so a large file of another kind is not read to its end.
const MAX_HEADER_BYTES: u64 = 256;

pub struct ResumeFile {
    /// `None` for a file with no name, which lasts only for this run.
    path: Option<PathBuf>,
    file: File,
    length: u64,
    /// Where the latest response to each request lies, by the request's hash.
    responses: HashMap<String, Range<u64>>,
    /// How many answers each output had, by its digest.
    outputs: HashMap<String, usize>,
}

#[derive(Serialize, Deserialize)]
struct Header {
    format: String,
    version: u8,
}

#[derive(Serialize)]
struct ResponseLine<'a, R> {
    request: &'a str,
    #[serde(flatten)]
    stamped: &'a Stamped<R>,
}

#[derive(Serialize)]
struct OutputLine<'a> {
    output: &'a str,
    answered: usize,
}

/// As much of either kind of line as the index needs.
#[derive(Default, Deserialize)]
struct Line {
    request: Option<String>,
    output: Option<String>,
    answered: Option<usize>,
}

impl ResumeFile {
    /// Opens or creates the resume file of a `command`, such as `ask`. With `fresh`, its responses are discarded.
    pub fn open(command: &str, path: &Path, fresh: bool) -> Result<Self> {
        let name = path.display();
        let cannot_write = || format!("cannot write {name}");
        let foreign = || format!("{name} is not a resume file of `gavel {command}`; move it away");
        ensure!(path.is_file() || !path.exists(), foreign());
        let opened =
            File::options().read(true).write(true).create(true).truncate(false).mode(PRIVATE).open(path);
        let file = opened.with_context(cannot_write)?;
        if let Err(fs::TryLockError::WouldBlock) = file.try_lock() {
            bail!("another `gavel {command}` is writing {name}");
        }
        let format = format!("gavel-{command}-resume");
        let header = line_of(&Header { format: format.clone(), version: VERSION });
        let mut reader = BufReader::new(file.try_clone().with_context(cannot_write)?);
        let mut first = Vec::new();
        (&mut reader).take(MAX_HEADER_BYTES).read_until(b'\n', &mut first).with_context(cannot_write)?;
        // A run that was killed at once leaves only the start of a header.
        if !header.starts_with(&first) {
            let found = serde_json::from_slice::<Header>(&first).ok().filter(|found| found.format == format);
            let is_readable = (1..=VERSION).contains(&found.with_context(foreign)?.version);
            ensure!(
                fresh || (is_readable && first.len() == header.len()),
                "{name} is not in a format that this gavel reads; --fresh discards it"
            );
        }

        let mut resume = Self::empty(file);
        resume.length = header.len() as u64;
        resume.index(reader).with_context(|| format!("cannot read {name}"))?;
        resume.path = Some(path.into());
        resume.begin(&header, fresh).with_context(cannot_write)?;
        Ok(resume)
    }

    pub fn nameless() -> Result<Self> {
        Ok(Self::empty(tempfile::tempfile().context("cannot write a temporary file")?))
    }

    fn empty(file: File) -> Self {
        Self { path: None, file, length: 0, responses: HashMap::new(), outputs: HashMap::new() }
    }

    fn index(&mut self, mut reader: impl BufRead) -> io::Result<()> {
        let mut bytes = Vec::new();
        // An interruption may have cut the last line short, and then it does not count.
        while reader.read_until(b'\n', &mut bytes)? > 0 && bytes.ends_with(b"\n") {
            let place = self.length..self.length + bytes.len() as u64;
            self.length = place.end;
            let line: Line = serde_json::from_slice(&bytes).unwrap_or_default();
            self.responses.extend(line.request.map(|request| (request, place)));
            self.outputs.extend(line.output.zip(line.answered));
            bytes.clear();
        }
        Ok(())
    }

    /// Makes the file ready for new lines. The headers of all versions have one length, so an old one is overwritten.
    fn begin(&mut self, header: &[u8], fresh: bool) -> io::Result<()> {
        if fresh {
            self.responses.clear();
            self.length = header.len() as u64;
        }
        // Some file systems have no permissions to set, and a new file has the right ones already.
        let _ = self.file.set_permissions(Permissions::from_mode(PRIVATE));
        self.file.write_all_at(header, 0)?;
        self.file.set_len(self.length)?;
        if fresh {
            // An output is still the command's own when the answers behind it are gone.
            for (digest, answered) in std::mem::take(&mut self.outputs) {
                self.add_output(&digest, answered)?;
            }
        }
        Ok(())
    }

    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    pub fn has_responses(&self) -> bool {
        !self.responses.is_empty()
    }

    pub fn has_response(&self, request: &str) -> bool {
        self.responses.contains_key(request)
    }

    /// Reads the latest response to a request. A damaged one counts as none.
    pub fn response<R: DeserializeOwned>(&self, request: &str) -> Option<Stamped<R>> {
        let place = self.responses.get(request)?;
        let mut bytes = vec![0; (place.end - place.start) as usize];
        self.file.read_exact_at(&mut bytes, place.start).ok()?;
        serde_json::from_slice(&bytes).ok()
    }

    pub fn add_response(&mut self, request: String, stamped: &Stamped<impl Serialize>) -> io::Result<()> {
        let place = self.append(&ResponseLine { request: &request, stamped })?;
        self.responses.insert(request, place);
        Ok(())
    }

    /// Gives how many answers the output with this digest had, if it was made from this file.
    pub fn output(&self, digest: &str) -> Option<usize> {
        self.outputs.get(digest).copied()
    }

    pub fn add_output(&mut self, digest: &str, answered: usize) -> io::Result<()> {
        self.append(&OutputLine { output: digest, answered })?;
        self.outputs.insert(digest.into(), answered);
        Ok(())
    }

    pub fn remove(mut self) -> Result<()> {
        let Some(path) = self.path.take() else { return Ok(()) };
        fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))
    }

    fn append(&mut self, line: &impl Serialize) -> io::Result<Range<u64>> {
        let bytes = line_of(line);
        self.file.write_all_at(&bytes, self.length)?;
        let start = self.length;
        self.length += bytes.len() as u64;
        Ok(start..self.length)
    }
}

impl Drop for ResumeFile {
    /// Removes a file that has nothing to resume from.
    fn drop(&mut self) {
        if let Some(path) =
            self.path.as_ref().filter(|_| self.responses.is_empty() && self.outputs.is_empty())
        {
            let _ = fs::remove_file(path);
        }
    }
}

fn line_of(value: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(value).expect("a line has string keys");
    line.push(b'\n');
    line
}
