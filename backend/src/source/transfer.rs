//! Downloads one file of a repository into the cache.
//!
//! hf-hub's own transfer has no timeout, checks no hash, and fails on mirrors that name the commit only in
//! answer to HEAD. Here a file enters the cache only when it is whole, and an interrupted one resumes.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use gavel_protocol::link::Phase;

use super::hub::{Listed, Repository, Unreachable};
use super::integrity::{is_hex, sha256};

/// How many tries in a row may bring no new byte.
const ATTEMPTS: usize = 4;

impl Repository<'_> {
    pub(super) fn download(&self, commit: &str, file: &Listed) -> Result<()> {
        let link = self.snapshot(commit).join(&file.path);
        if link.exists() {
            return Ok(());
        }
        let id = file.lfs.as_ref().map_or(&file.oid, |large| &large.oid);
        ensure!(is_hex(id, 40) || is_hex(id, 64), "the hub gave no hash for {}", file.path);
        let blob = self.folder().join("blobs").join(id);
        let unwritable =
            || format!("the cache at {} cannot be written; set HF_HOME", self.cache.path().display());
        let _lock = self.lock(id, file).with_context(unwritable)?;
        if !blob.exists() {
            self.transfer(commit, file, &blob)?;
        }
        if !link.exists() {
            fs::create_dir_all(link.parent().unwrap_or(&link)).with_context(unwritable)?;
            // A link may outlive a deleted blob.
            let _ = fs::remove_file(&link);
            let target = format!("{}blobs/{id}", "../".repeat(2 + file.path.matches('/').count()));
            std::os::unix::fs::symlink(target, &link).with_context(unwritable)?;
        }
        Ok(())
    }

    /// Takes the lock that Python's client takes, waiting for another process that has the same download.
    fn lock(&self, id: &str, file: &Listed) -> std::io::Result<File> {
        let locks = self.cache.path().join(".locks").join(self.repo.folder_name());
        fs::create_dir_all(&locks)?;
        fs::create_dir_all(self.folder().join("blobs"))?;
        let lock = File::create(locks.join(format!("{id}.lock")))?;
        self.reporter.enter(Phase::Downloading);
        while let Err(refusal) = lock.try_lock() {
            if let fs::TryLockError::Error(error) = refusal {
                return Err(error);
            }
            let partial = self.folder().join(format!("blobs/{id}.incomplete")).metadata();
            self.reporter.advance_file(&file.path, partial.map_or(0, |partial| partial.len()), file.size);
            std::thread::sleep(Duration::from_millis(200));
        }
        Ok(lock)
    }

    fn transfer(&self, commit: &str, file: &Listed, blob: &Path) -> Result<()> {
        let url = format!("{}/{}/resolve/{commit}/{}", self.endpoint, self.id, file.path);
        let path = blob.with_extension("incomplete");
        let mut partial = File::options().create(true).append(true).open(&path)?;
        let mut failures = 0;
        loop {
            let before = partial.metadata()?.len();
            if before >= file.size {
                break;
            }
            let result = self.append(&url, file, &mut partial);
            failures = if partial.metadata()?.len() > before { 0 } else { failures + 1 };
            match result {
                Err(error) if !error.is::<Unreachable>() || failures == ATTEMPTS => {
                    return Err(error.context(format!("{} could not be downloaded", file.path)));
                }
                Ok(()) if failures == ATTEMPTS => {
                    bail!("the hub keeps cutting {} short; try again later", file.path)
                }
                _ => std::thread::sleep(Duration::from_millis(250) * failures as u32),
            }
        }
        let mut is_whole = partial.metadata()?.len() == file.size;
        if let Some(large) = &file.lfs {
            self.reporter.enter(Phase::Verifying);
            is_whole &= large.oid == sha256(&path, &file.path, self.reporter)?;
        }
        if !is_whole {
            fs::remove_file(&path)?;
            bail!(
                "the download of {} does not match the hub's size and SHA-256; start again to retry",
                file.path
            );
        }
        partial.sync_all()?;
        Ok(fs::rename(path, blob)?)
    }

    fn append(&self, url: &str, file: &Listed, partial: &mut File) -> Result<()> {
        let mut done = partial.metadata()?.len();
        let response = self.get(url, done)?;
        if response.status() != 206 {
            partial.set_len(0)?;
            done = 0;
        }
        let mut body = response.into_reader().take(file.size - done);
        let mut buffer = vec![0; 256 << 10];
        loop {
            self.reporter.advance_file(&file.path, done, file.size);
            let count = body.read(&mut buffer).map_err(|error| Unreachable(error.to_string()))?;
            if count == 0 {
                return Ok(());
            }
            partial
                .write_all(&buffer[..count])
                .context("the cache cannot be written; free some space or set HF_HOME")?;
            done += count as u64;
        }
    }
}
