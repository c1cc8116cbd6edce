//! Reading `--fitted` files. The front keeps their text, so that a respawn does not depend on the disk.

use std::path::Path;

use gavel_protocol::link::FittedFile;

/// Sixty-four heads of 255 options on the widest model take less.
const MAX_BYTES: u64 = 512 << 20;

/// Only the backend judges what a file holds.
pub fn read_fitted<'a>(paths: impl IntoIterator<Item = &'a Path>) -> Result<Vec<FittedFile>, String> {
    let read =
        |path: &Path| read_one(path).map_err(|problem| format!("--fitted {}: {problem}", path.display()));
    paths.into_iter().map(read).collect()
}

fn read_one(path: &Path) -> anyhow::Result<FittedFile> {
    let metadata = path.metadata()?;
    anyhow::ensure!(
        metadata.is_file() && metadata.len() <= MAX_BYTES,
        "it is not a file that `gavel fit` wrote"
    );
    // The link carries only UTF-8.
    anyhow::ensure!(path.to_str().is_some(), "its name is not UTF-8");
    Ok(FittedFile { path: path.into(), text: String::from_utf8_lossy(&std::fs::read(path)?).into() })
}
