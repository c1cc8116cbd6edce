//! Reading `--fitted` files. The front keeps their text, so that a respawn does not depend on the disk.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use gavel_protocol::link::FittedFile;

/// Sixty-four heads of 255 options on the widest model take less.
const MAX_BYTES: u64 = 512 << 20;

/// Only the backend judges what a file holds.
pub fn read(paths: &[String]) -> Result<Vec<FittedFile>> {
    paths.iter().map(|path| read_one(Path::new(path)).with_context(|| format!("--fitted {path}"))).collect()
}

fn read_one(path: &Path) -> Result<FittedFile> {
    let metadata = path.metadata()?;
    ensure!(metadata.is_file() && metadata.len() <= MAX_BYTES, "it is not a file that `gavel fit` wrote");
    Ok(FittedFile { path: path.into(), text: String::from_utf8_lossy(&std::fs::read(path)?).into() })
}
