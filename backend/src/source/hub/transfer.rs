//! Downloads one file of a repository into the cache.
//!
//! The hf-hub crate's transfer has no timeout, checks no hash, and fails on mirrors that name the commit only in
//! answer to HEAD. Here a file enters the cache only when it is whole, and an interrupted one resumes.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use gavel_protocol::link::Phase;

use super::cache::ListedFile;
use super::client::{ATTEMPTS, Client, PAUSE_PER_FAILURE};
use super::http::Unreachable;
use super::{Repository, Snapshot};
use crate::source::integrity::{git_hash, is_hex, sha256};

#[derive(Debug, thiserror::Error)]
#[error("{0} could not be downloaded")]
pub struct NotDownloaded(String);

struct Transfer<'a> {
    repository: &'a Repository<'a>,
    client: &'a Client<'a>,
    commit: &'a str,
    path: &'a str,
    file: &'a ListedFile,
}

impl Snapshot<'_> {
    /// Downloads a file. It does nothing for a file that is here already, or for a cached copy.
    pub fn download(&self, path: &str) -> Result<()> {
        let Some(client) = &self.client else { return Ok(()) };
        if self.root().join(path).exists() {
            return Ok(());
        }
        let file = self.tree.get(path).with_context(|| format!("the repository has no {path}"))?;
        let transfer = Transfer { repository: self.repository, client, commit: &self.commit, path, file };
        transfer.run().context(NotDownloaded(path.into()))
    }
}

impl Transfer<'_> {
    fn run(&self) -> Result<()> {
        let Repository { cache, environment, .. } = self.repository;
        let hash = self.file.hash();
        ensure!(is_hex(hash, 40) || is_hex(hash, 64), "the hub gave no hash for it");
        let unwritable =
            || format!("the cache at {} cannot be written; set HF_HOME", environment.cache.display());
        let _lock = self.lock().with_context(unwritable)?;
        if !cache.blob(hash).exists() {
            let partial = File::options().create(true).append(true).open(self.partial_path());
            self.fill(&mut partial.with_context(unwritable)?)?;
            self.check()?;
            fs::rename(self.partial_path(), cache.blob(hash)).with_context(unwritable)?;
        }
        if !cache.snapshot(self.commit).join(self.path).exists() {
            cache.link(self.commit, self.path, hash).with_context(unwritable)?;
        }
        Ok(())
    }

    fn partial_path(&self) -> PathBuf {
        self.repository.cache.blob(self.file.hash()).with_extension("incomplete")
    }

    /// Locks the download, and waits if another process has it.
    fn lock(&self) -> std::io::Result<File> {
        let lock = self.repository.cache.open_lock(self.file.hash())?;
        self.repository.reporter.enter(Phase::Downloading);
        while let Err(refusal) = lock.try_lock() {
            if let fs::TryLockError::Error(error) = refusal {
                return Err(error);
            }
            self.report(self.partial_path().metadata().map_or(0, |partial| partial.len()));
            std::thread::sleep(Duration::from_millis(200));
        }
        Ok(lock)
    }

    fn fill(&self, partial: &mut File) -> Result<()> {
        let mut failures = 0;
        loop {
            let before = partial.metadata()?.len();
            if before >= self.file.size {
                return Ok(partial.sync_all()?);
            }
            let result = self.append(partial);
            failures = if partial.metadata()?.len() > before { 0 } else { failures + 1 };
            match result {
                Err(error) if !error.is::<Unreachable>() || failures == ATTEMPTS => return Err(error),
                Ok(()) if failures == ATTEMPTS => {
                    // What has arrived may be another document, such as a proxy's page.
                    partial.set_len(0)?;
                    bail!("what arrives is shorter than the hub says; check any proxy, and try again later")
                }
                _ => std::thread::sleep(PAUSE_PER_FAILURE * failures),
            }
        }
    }

    fn append(&self, partial: &mut File) -> Result<()> {
        let Repository { id, environment, .. } = self.repository;
        let url = format!("{}/{id}/resolve/{}/{}", environment.endpoint, self.commit, self.path);
        let mut done = partial.metadata()?.len();
        self.report(done);
        let response = self.client.download(&url, done)?;
        if response.status() != 206 {
            partial.set_len(0)?;
            done = 0;
        }
        let mut body = response.into_reader().take(self.file.size - done);
        let mut buffer = vec![0; 256 << 10];
        loop {
            let count = self.client.read(&mut body, &mut buffer)?;
            if count == 0 {
                return Ok(());
            }
            partial
                .write_all(&buffer[..count])
                .context("the cache cannot be written; free some space or set HF_HOME")?;
            done += count as u64;
            self.report(done);
        }
    }

    fn check(&self) -> Result<()> {
        let reporter = self.repository.reporter;
        let partial = self.partial_path();
        let (kind, actual) = if self.file.lfs_sha256.is_some() {
            reporter.enter(Phase::Verifying);
            ("SHA-256", sha256(&partial, self.path, reporter)?)
        } else {
            ("git hash", git_hash(&partial)?)
        };
        if actual != self.file.hash() {
            fs::remove_file(partial)?;
            bail!("what arrived does not match the hub's {kind}; check any proxy, and start again to retry");
        }
        Ok(())
    }

    fn report(&self, done: u64) {
        self.repository.reporter.advance_file(self.path, done, self.file.size);
    }
}
