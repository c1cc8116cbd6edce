//! The resume file: a private log of responses and of the outputs made from them. docs/ask.md has the format.

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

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
/// A line is read with this much room first, and with more only if that is too little.
const USUAL_LINE_BYTES: usize = 2048;

pub struct ResumeFile {
    /// `None` for a file with no name, which lasts only for this run.
    path: Option<PathBuf>,
    file: File,
    /// Writers take turns by this lock.
    length: Mutex<u64>,
    /// The start of each request's hash, and where its response lies, sorted. It covers the file up to `indexed`.
    ///
    /// Responses that are added are not entered at once, so a run that needs none of them again takes no memory.
    index: Vec<(u64, u64)>,
    indexed: u64,
    has_new_responses: AtomicBool,
    /// How many answers each output had, by its digest.
    outputs: HashMap<String, usize>,
}

#[derive(Serialize, Deserialize)]
struct Header {
    format: String,
    version: u8,
}

#[derive(Serialize, Deserialize)]
struct ResponseLine<'a, R> {
    request: &'a str,
    /// Version 1 lacks it.
    #[serde(default)]
    fingerprint: Option<String>,
    response: R,
}

#[derive(Serialize)]
struct OutputLine<'a> {
    output: &'a str,
    answered: usize,
}

/// As much of either kind of line as the index needs.
#[derive(Default, Deserialize)]
struct Line<'a> {
    request: Option<&'a str>,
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
        let mut first = Vec::new();
        BufReader::new(&file)
            .take(MAX_HEADER_BYTES)
            .read_until(b'\n', &mut first)
            .with_context(cannot_write)?;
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
        resume.indexed = header.len() as u64;
        resume.update_index().with_context(|| format!("cannot read {name}"))?;
        resume.path = Some(path.into());
        resume.begin(&header, fresh).with_context(cannot_write)?;
        Ok(resume)
    }

    pub fn nameless() -> Result<Self> {
        Ok(Self::empty(tempfile::tempfile().context("cannot write a temporary file")?))
    }

    fn empty(file: File) -> Self {
        Self {
            path: None,
            file,
            length: 0.into(),
            index: Vec::new(),
            indexed: 0,
            has_new_responses: false.into(),
            outputs: HashMap::new(),
        }
    }

    /// Makes the responses that have been added since the last call available.
    pub fn update_index(&mut self) -> io::Result<()> {
        let mut reader = BufReader::new(&self.file);
        reader.seek(SeekFrom::Start(self.indexed))?;
        let mut bytes = Vec::new();
        // An interruption may have cut the last line short, and then it does not count.
        while reader.read_until(b'\n', &mut bytes)? > 0 && bytes.ends_with(b"\n") {
            let line: Line = serde_json::from_slice(&bytes).unwrap_or_default();
            self.index.extend(line.request.and_then(prefix_of).map(|prefix| (prefix, self.indexed)));
            self.outputs.extend(line.output.zip(line.answered));
            self.indexed += bytes.len() as u64;
            bytes.clear();
        }
        self.index.sort_unstable();
        Ok(())
    }

    /// Makes the file ready for new lines. The headers of all versions have one length, so an old one is overwritten.
    fn begin(&mut self, header: &[u8], fresh: bool) -> io::Result<()> {
        if fresh {
            self.index = Vec::new();
            self.indexed = header.len() as u64;
        }
        // Some file systems have no permissions to set, and a new file has the right ones already.
        let _ = self.file.set_permissions(Permissions::from_mode(PRIVATE));
        self.file.write_all_at(header, 0)?;
        self.file.set_len(self.indexed)?;
        self.length = self.indexed.into();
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
        !self.index.is_empty() || self.has_new_responses.load(Relaxed)
    }

    pub fn has_response(&self, request: &str) -> bool {
        self.place_of(request).is_some()
    }

    pub fn has_indexed_responses(&self) -> bool {
        !self.index.is_empty()
    }

    pub fn indexed_length(&self) -> u64 {
        self.indexed
    }

    /// Reads the latest indexed response to a request, and gives its place too. A damaged one counts as none.
    pub fn response<R: DeserializeOwned>(&self, request: &str) -> Option<(Stamped<R>, u64)> {
        let place = self.place_of(request)?;
        let bytes = self.line_at(place).ok()?;
        let ResponseLine { request: found, fingerprint, response } = serde_json::from_slice(&bytes).ok()?;
        (found == request).then_some((Stamped { fingerprint, response }, place))
    }

    /// Appends responses, each with its request's hash, in one write.
    pub fn add_responses<'a, R: Serialize + 'a>(
        &self,
        responses: impl Iterator<Item = (&'a str, &'a Stamped<R>)>,
    ) -> io::Result<()> {
        let line = |(request, Stamped { fingerprint, response }): (&str, &Stamped<R>)| {
            line_of(&ResponseLine { request, fingerprint: fingerprint.clone(), response })
        };
        let lines = responses.map(line).collect::<Vec<_>>().concat();
        self.has_new_responses.fetch_or(!lines.is_empty(), Relaxed);
        self.append(&lines)
    }

    /// Gives how many answers the output with this digest had, if it was made from this file.
    pub fn output(&self, digest: &str) -> Option<usize> {
        self.outputs.get(digest).copied()
    }

    pub fn add_output(&mut self, digest: &str, answered: usize) -> io::Result<()> {
        self.append(&line_of(&OutputLine { output: digest, answered }))?;
        self.outputs.insert(digest.into(), answered);
        Ok(())
    }

    pub fn remove(mut self) -> Result<()> {
        let Some(path) = self.path.take() else { return Ok(()) };
        fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))
    }

    fn append(&self, lines: &[u8]) -> io::Result<()> {
        let mut length = self.length.lock().expect("a write does not panic");
        self.file.write_all_at(lines, *length)?;
        *length += lines.len() as u64;
        Ok(())
    }

    fn place_of(&self, request: &str) -> Option<u64> {
        let prefix = prefix_of(request)?;
        let up_to = &self.index[..self.index.partition_point(|&(other, _)| other <= prefix)];
        up_to.last().filter(|(other, _)| *other == prefix).map(|&(_, place)| place)
    }

    fn line_at(&self, place: u64) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; USUAL_LINE_BYTES];
        loop {
            let count = self.file.read_at(&mut bytes, place)?;
            let end = bytes[..count].iter().position(|&byte| byte == b'\n');
            if end.is_some() || count < bytes.len() {
                bytes.truncate(end.unwrap_or(count));
                return Ok(bytes);
            }
            bytes.resize(4 * count, 0);
        }
    }
}

impl Drop for ResumeFile {
    /// Removes a file that has nothing to resume from.
    fn drop(&mut self) {
        if let Some(path) = self.path.as_ref().filter(|_| !self.has_responses() && self.outputs.is_empty()) {
            let _ = fs::remove_file(path);
        }
    }
}

fn prefix_of(hash: &str) -> Option<u64> {
    u64::from_str_radix(hash.get(..16)?, 16).ok()
}

fn line_of(value: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(value).expect("a line has string keys");
    line.push(b'\n');
    line
}
