//! The hashes that a folder lists in `SHA256SUMS`.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Result, bail};

use super::integrity::is_hex;
use crate::folder::Folder;

pub const SUMS: &str = "SHA256SUMS";

/// SHA-256 hashes, by path from the checkpoint's root.
pub type Sums = HashMap<String, String>;

/// Reads the root's list and each subfolder's own.
pub fn read(root: &Path, subfolders: &[String]) -> Result<Sums> {
    let mut listed = Sums::new();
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
