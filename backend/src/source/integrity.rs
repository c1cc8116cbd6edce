//! Checks files against the hashes that came with them.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use gavel_protocol::link::Level;
use serde::{Deserialize, Serialize};
use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::Source;
use super::sums::{SUMS, Sums};
use crate::report::Reporter;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Hashing {
    Everything,
    /// Leaves out the weights that have no published hash.
    WhatCanBeChecked,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hashed {
    /// The path from the checkpoint's root.
    pub name: String,
    sha256: String,
}

/// A file in the hub's cache, which is named by the hash of its contents.
struct Blob {
    path: PathBuf,
    hash: String,
}

impl Blob {
    /// Finds the blob that a link points to. Only the first link is followed. A blob may itself be a link to
    /// a shared file, named by another kind of hash.
    fn behind(link: &Path) -> Option<Self> {
        let target = link.parent()?.join(fs::read_link(link).ok()?);
        let hash =
            target.file_name()?.to_str().filter(|name| is_hex(name, 40) || is_hex(name, 64))?.to_owned();
        let folder = target.parent().filter(|folder| folder.ends_with("blobs"))?;
        Some(Self { path: folder.canonicalize().ok()?.join(&hash), hash })
    }
}

/// Checks each file that has a published hash. Gives every file's own hash, if none was left out.
pub fn verify(
    source: &Source,
    files: &[String],
    sums: &Sums,
    hashing: Hashing,
) -> Result<Option<Vec<Hashed>>> {
    let mut hashed = Vec::new();
    for name in files {
        let unreadable = || format!("{name} cannot be read");
        let path = source.place.root.join(name);
        let on_hub = hub_blob(source, name)?;
        if name.ends_with(".safetensors") && !sums.contains_key(name) && on_hub.is_none() {
            if !sums.is_empty() {
                source
                    .reporter
                    .log(Level::Warn, format!("{SUMS} does not list {name}, so it was not checked"));
            }
            if hashing == Hashing::WhatCanBeChecked {
                continue;
            }
        }
        let actual = sha256(&path, name, source.reporter).with_context(unreadable)?;
        if let Some(expected) = sums.get(name) {
            ensure!(
                *expected == actual,
                "{name} does not match its SHA-256 in {SUMS} (it has {actual}, not {expected}); copy it again"
            );
        }
        // The file is not downloaded again without asking, since the difference may be somebody's edit.
        if let Some(Blob { path: stored, hash }) = on_hub {
            let (kind, found) = if is_hex(&hash, 64) {
                ("SHA-256", actual.clone())
            } else {
                ("git hash", git_hash(&path).with_context(unreadable)?)
            };
            ensure!(
                hash == found,
                "{name} does not match the hub's {kind}; delete {} and run `gavel pull` to download it again, or to \
                 serve an edit, give --model a copy of the folder (`cp -rL`)",
                stored.display()
            );
        }
        hashed.push(Hashed { name: name.clone(), sha256: actual });
    }
    Ok((hashed.len() == files.len()).then_some(hashed))
}

/// Finds the hash that the hub gives a file, and where the file is stored. A folder inside the hub's cache has
/// no list of files, but its links name the hashes.
fn hub_blob(source: &Source, name: &str) -> Result<Option<Blob>> {
    let path = source.place.root.join(name);
    let blob = Blob::behind(&path);
    let Some(snapshot) = source.snapshot else { return Ok(blob) };
    let hash = snapshot.hash_of(name).with_context(|| {
        format!(
            "{name} is in the cache, but not in the hub's commit; delete {}, or to serve it, give --model a copy of \
             the folder (`cp -rL`)",
            path.display()
        )
    })?;
    Ok(Some(blob.filter(|blob| blob.hash == hash).unwrap_or(Blob { path, hash: hash.into() })))
}

/// Gives one hash of some files: that of the lines which `sha256sum` prints for them.
pub fn digest<'a>(files: impl IntoIterator<Item = &'a Hashed>) -> String {
    let mut digest = Sha256::new();
    for Hashed { name, sha256 } in files {
        digest.update(format!("{sha256}  {name}\n"));
    }
    hex::encode(digest.finalize())
}

/// Gives a hash that changes whenever one of the files is written or replaced.
pub fn stamp(root: &Path, files: &[String]) -> Result<String> {
    let mut stamp = Sha256::new();
    for name in files {
        let file = root.join(name).metadata().with_context(|| format!("{name} cannot be read"))?;
        let times = [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()];
        stamp.update(format!("{name} {} {} {times:?}\n", file.ino(), file.len()));
    }
    Ok(hex::encode(stamp.finalize()))
}

pub fn sha256(path: &Path, name: &str, reporter: &Reporter) -> std::io::Result<String> {
    let mut file = File::open(path)?;
    let mut hasher = Sha256::new();
    let mut buffer = vec![0; 256 << 10];
    let mut done = 0;
    let total = file.metadata()?.len();
    loop {
        let count = file.read(&mut buffer)?;
        if count == 0 {
            return Ok(hex::encode(hasher.finalize()));
        }
        hasher.update(&buffer[..count]);
        done += count as u64;
        reporter.advance_file(name, done, total);
    }
}

/// Computes what `git hash-object` gives. The hub keeps only small files in git itself.
pub fn git_hash(path: &Path) -> std::io::Result<String> {
    let contents = fs::read(path)?;
    Ok(hex::encode(
        Sha1::new_with_prefix(format!("blob {}\0", contents.len())).chain_update(contents).finalize(),
    ))
}

pub fn is_hex(text: &str, length: usize) -> bool {
    text.len() == length && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
