//! The responses so far, kept in a private file until a run is over. docs/ask.md describes the format.
//!
//! A response is found by its request's fingerprint, so records may be mended, added or moved between runs,
//! and the response to another question or state is never reused.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::fingerprint;
use crate::server::Failure;
use crate::terminal::{counted, note};

pub struct Journal<Response> {
    path: PathBuf,
    file: Mutex<File>,
    /// The responses that earlier runs got, by the fingerprint of their request.
    earlier: HashMap<String, Response>,
}

#[derive(Serialize, Deserialize)]
struct Entry<Response> {
    request: String,
    response: Response,
}

impl<Response: Clone + Serialize + DeserializeOwned> Journal<Response> {
    /// The journal of the `command`, such as `ask`, that writes `output`.
    pub fn open(command: &str, output: &Path, start_afresh: bool) -> Result<Self> {
        let header = format!("{{\"format\":\"gavel-{command}-resume\",\"version\":1}}\n");
        let path = path_beside(output);
        let name = path.display();
        let cannot_write = || format!("cannot write {name}");
        let opened = File::options().read(true).append(true).create(true).mode(0o600).open(&path);
        let mut file = opened.with_context(cannot_write)?;
        if let Err(fs::TryLockError::WouldBlock) = file.try_lock() {
            bail!("another `gavel {command}` is writing {}", output.display());
        }
        let mut earlier = HashMap::new();
        let mut whole_bytes = 0;
        let mut reader = BufReader::new(&file);
        if !start_afresh {
            while let Some(line) = whole_line(&mut reader).with_context(|| format!("cannot read {name}"))? {
                ensure!(
                    whole_bytes > 0 || line == header.as_bytes(),
                    "{name} is not in a format that this gavel reads; --overwrite starts afresh"
                );
                whole_bytes += line.len() as u64;
                if let Ok(Entry { request, response }) = serde_json::from_slice(&line) {
                    earlier.insert(request, response);
                }
            }
        }
        file.set_len(whole_bytes).with_context(cannot_write)?;
        if whole_bytes == 0 {
            file.write_all(header.as_bytes()).with_context(cannot_write)?;
        }
        Ok(Self { path, file: file.into(), earlier })
    }

    /// Says how many of this run's requests need not be sent again.
    pub fn announce(&self, requests: impl Iterator<Item = String>) {
        if self.earlier.is_empty() {
            return;
        }
        let name = self.path.display();
        match requests.filter(|request| self.earlier.contains_key(&fingerprint(request))).count() {
            0 => note(format!("Starting afresh: the answers in {name} are for other requests.")),
            count => note(format!("Resuming with {} from {name}.", counted(count, "answer"))),
        }
    }

    /// The response that an earlier run got, or else the one from `ask`, which is then kept.
    pub fn recall_or(
        &self,
        request: &str,
        ask: impl FnOnce() -> Result<Response, Failure>,
    ) -> Result<Response, Failure> {
        let request = fingerprint(request);
        if let Some(response) = self.earlier.get(&request) {
            return Ok(response.clone());
        }
        let entry = Entry { request, response: ask()? };
        let line = serde_json::to_string(&entry).expect("an entry has string keys") + "\n";
        let written = self.file.lock().expect("a write does not panic").write_all(line.as_bytes());
        written.map_err(|error| Failure::Server(format!("cannot write {}: {error}", self.path.display())))?;
        Ok(entry.response)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn remove(self) -> Result<()> {
        fs::remove_file(&self.path).with_context(|| format!("cannot remove {}", self.path.display()))
    }
}

pub fn path_beside(output: &Path) -> PathBuf {
    output.with_added_extension("resume")
}

/// An interruption may have cut the last line short, and then it does not count.
fn whole_line(reader: &mut impl BufRead) -> std::io::Result<Option<Vec<u8>>> {
    let mut line = Vec::new();
    reader.read_until(b'\n', &mut line)?;
    Ok(line.ends_with(b"\n").then_some(line))
}
