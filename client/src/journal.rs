//! The answers so far, kept beside the output until every record has one. docs/ask.md describes the format.
//!
//! An answer is found by its request's fingerprint, so records may be mended, added or moved between runs,
//! and an answer to another question or state is never reused.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use gavel_protocol::Content;
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use crate::fingerprint;
use crate::server::Reply;
use crate::terminal::counted;

const HEADER: &str = "{\"format\":\"gavel-ask-resume\",\"version\":1}\n";

pub struct Journal {
    path: PathBuf,
    file: Mutex<File>,
    /// The responses that earlier runs got, by the fingerprint of their request.
    earlier: HashMap<String, IndexMap<String, Content>>,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    request: String,
    response: IndexMap<String, Content>,
}

impl Journal {
    pub fn open(output: &Path, start_afresh: bool) -> Result<Self> {
        let path = output.with_added_extension("resume");
        let name = path.display();
        if let Ok(existing) = output.metadata() {
            let output = output.display();
            ensure!(existing.is_file(), "--output needs a file, and {output} is not one");
            let may_replace = start_afresh || existing.len() == 0 || path.exists();
            ensure!(may_replace, "{output} exists and no run of it is unfinished; --overwrite replaces it");
        }
        let cannot_write = || format!("cannot write {name}");
        let mut file =
            File::options().read(true).append(true).create(true).open(&path).with_context(cannot_write)?;
        if let Err(fs::TryLockError::WouldBlock) = file.try_lock() {
            bail!("another `gavel ask` is writing {}", output.display());
        }
        let mut bytes = Vec::new();
        if !start_afresh {
            file.read_to_end(&mut bytes).with_context(|| format!("cannot read {name}"))?;
        }
        // An interruption may have cut the last line short.
        bytes.truncate(bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1));
        ensure!(
            bytes.is_empty() || bytes.starts_with(HEADER.as_bytes()),
            "{name} is not in a format that this gavel reads; --overwrite starts afresh"
        );
        file.set_len(bytes.len() as u64).with_context(cannot_write)?;
        if bytes.is_empty() {
            file.write_all(HEADER.as_bytes()).with_context(cannot_write)?;
        }
        let entries = bytes.split(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok());
        let earlier: HashMap<_, _> = entries.map(|entry: Entry| (entry.request, entry.response)).collect();
        if !earlier.is_empty() {
            eprintln!("Resuming with {} from {name}.", counted(earlier.len(), "answer"));
        }
        Ok(Self { path, file: file.into(), earlier })
    }

    pub fn recall(&self, request: &str) -> Option<Reply> {
        Some(Reply { body: self.earlier.get(&fingerprint(request))?.clone(), latency: Duration::ZERO })
    }

    pub fn append(&self, request: &str, reply: &Reply) -> Result<(), String> {
        let entry = Entry { request: fingerprint(request), response: reply.body.clone() };
        let line = serde_json::to_string(&entry).expect("an entry has string keys") + "\n";
        let written = self.file.lock().expect("a write does not panic").write_all(line.as_bytes());
        written.map_err(|error| format!("cannot write {}: {error}", self.path.display()))
    }

    pub fn remove(self) -> Result<()> {
        fs::remove_file(&self.path).with_context(|| format!("cannot remove {}", self.path.display()))
    }
}
