//! Checks files against the hashes that came with them.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use gavel_protocol::link::Level;
use sha1::Sha1;
use sha2::{Digest, Sha256};

use crate::folder::Folder;
use crate::report::Reporter;

const SUMS: &str = "SHA256SUMS";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Hashing {
    Everything,
    /// Leaves out the weights that have no published hash.
    WhatCanBeChecked,
}

/// A file in the hub's cache, which is named by the hash of its contents.
struct Blob {
    path: PathBuf,
    hash: String,
}

impl Blob {
    /// Only the first link is followed. A blob may itself be a link to a shared file, named by another kind of hash.
    fn behind(link: &Path) -> Option<Self> {
        let target = link.parent()?.join(fs::read_link(link).ok()?);
        let hash = target.file_name()?.to_str()?.to_owned();
        let folder = target.parent().filter(|folder| folder.ends_with("blobs"))?;
        Some(Self { path: folder.canonicalize().ok()?.join(&hash), hash })
    }
}

/// Checks each file that has a published hash. Gives one hash of all the files, if none was left out.
pub fn verify(
    root: &Path,
    files: &[String],
    subfolders: &[String],
    hashing: Hashing,
    reporter: &Reporter,
) -> Result<Option<String>> {
    let listed = listed_hashes(root, subfolders)?;
    let mut digest = Sha256::new();
    let mut is_whole = true;
    for name in files {
        let unreadable = || format!("{name} cannot be read");
        let path = root.join(name);
        let blob = Blob::behind(&path);
        let hub_sha256 = blob.as_ref().filter(|blob| is_hex(&blob.hash, 64));
        if name.ends_with(".safetensors") && !listed.contains_key(name) {
            if !listed.is_empty() {
                reporter.log(Level::Warn, format!("{SUMS} does not list {name}, so it was not checked"));
            }
            if hashing == Hashing::WhatCanBeChecked && hub_sha256.is_none() {
                is_whole = false;
                continue;
            }
        }
        let actual = sha256(&path, name, reporter).with_context(unreadable)?;
        if let Some(expected) = listed.get(name) {
            ensure!(
                *expected == actual,
                "{name} does not match its SHA-256 in {SUMS} (it has {actual}, not {expected}); copy it again"
            );
        }
        if let Some(Blob { path, hash }) = hub_sha256 {
            ensure!(
                *hash == actual,
                "{name} does not match the hub's SHA-256; delete {} and start again to download it",
                path.display()
            );
        }
        // People do edit settings in the cache, so this does not stop a start.
        if let Some(Blob { path, hash }) = blob.filter(|blob| is_hex(&blob.hash, 40))
            && git_hash(&path).with_context(unreadable)? != hash
        {
            let advice = format!("unless you edited it, delete {} and start again", path.display());
            reporter.log(Level::Warn, format!("{name} does not match the hub's git hash; {advice}"));
        }
        digest.update(format!("{actual}  {name}\n"));
    }
    Ok(is_whole.then(|| hex(&digest.finalize())))
}

/// One hash of some small files, which are checked against nothing. It is empty if there are none.
pub fn digest(root: &Path, files: &[String], reporter: &Reporter) -> Result<String> {
    let mut digest = Sha256::new();
    for name in files {
        let hash =
            sha256(&root.join(name), name, reporter).with_context(|| format!("{name} cannot be read"))?;
        digest.update(format!("{hash}  {name}\n"));
    }
    Ok(if files.is_empty() { String::new() } else { hex(&digest.finalize()) })
}

/// Changes whenever one of the files is written or replaced.
pub fn stamp(root: &Path, files: &[String]) -> Result<String> {
    let mut stamp = Sha256::new();
    for name in files {
        let file = root.join(name).metadata().with_context(|| format!("{name} cannot be read"))?;
        let times = [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()];
        stamp.update(format!("{name} {} {} {times:?}\n", file.ino(), file.len()));
    }
    Ok(hex(&stamp.finalize()))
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
            return Ok(hex(&hasher.finalize()));
        }
        hasher.update(&buffer[..count]);
        done += count as u64;
        reporter.advance_file(name, done, total);
    }
}

/// What `git hash-object` gives. The hub keeps only small files in git itself.
pub fn git_hash(path: &Path) -> std::io::Result<String> {
    let contents = fs::read(path)?;
    Ok(hex(&Sha1::new_with_prefix(format!("blob {}\0", contents.len())).chain_update(contents).finalize()))
}

pub fn is_hex(text: &str, length: usize) -> bool {
    text.len() == length && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// By path from the root, from the root's list and each subfolder's own.
fn listed_hashes(root: &Path, subfolders: &[String]) -> Result<HashMap<String, String>> {
    let mut listed = HashMap::new();
    for prefix in std::iter::once("").chain(subfolders.iter().map(String::as_str)) {
        let text = Folder::new(root).optional_text(&format!("{prefix}{SUMS}"))?.unwrap_or_default();
        for (line, number) in text.lines().map(str::trim).zip(1..) {
            match parse_line(line) {
                Some((hash, name)) => {
                    listed.insert(format!("{prefix}{name}"), hash);
                }
                None if line.is_empty() || line.starts_with('#') => {}
                None => bail!(
                    "line {number} of {prefix}{SUMS} is not a SHA-256 and a file name; write it with sha256sum"
                ),
            }
        }
    }
    Ok(listed)
}

/// Reads `HASH  NAME`, `HASH *NAME` or BSD's `SHA256 (NAME) = HASH`.
fn parse_line(line: &str) -> Option<(String, String)> {
    let (hash, name) = match line.strip_prefix("SHA256 (") {
        Some(rest) => rest.rsplit_once(") = ").map(|(name, hash)| (hash, name))?,
        None => line.split_once(char::is_whitespace)?,
    };
    let name = name.trim_start().trim_start_matches('*').replace('\\', "/");
    is_hex(hash, 64).then(|| (hash.to_ascii_lowercase(), name.trim_start_matches("./").to_owned()))
}
