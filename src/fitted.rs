//! Reading `--fitted` files. The front keeps their text, so that a respawn does not depend on the disk.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use gavel_protocol::fitted::{Fitted, Unreadable};
use gavel_protocol::link::FittedFile;

/// Sixty-four heads of 255 options on the widest model take less.
const MAX_BYTES: u64 = 512 << 20;
/// A fitted file names its format first, so this much tells it from any other.
const OPENING_BYTES: u64 = 4 << 10;

/// Reads each file, and refuses one that is damaged. The backend judges whether it suits the model.
pub fn read(paths: &[String]) -> Result<Vec<FittedFile>> {
    paths.iter().map(|path| read_one(Path::new(path)).with_context(|| format!("--fitted {path}"))).collect()
}

fn read_one(path: &Path) -> Result<FittedFile> {
    let metadata = path.metadata()?;
    ensure!(metadata.is_file() && metadata.len() <= MAX_BYTES, Unreadable::OtherFormat);
    let mut file = File::open(path)?;
    let mut bytes = Vec::new();
    file.by_ref().take(OPENING_BYTES).read_to_end(&mut bytes)?;
    ensure!(Fitted::seems_to_be(&String::from_utf8_lossy(&bytes)), Unreadable::OtherFormat);
    file.read_to_end(&mut bytes)?;
    let text = String::from_utf8(bytes).map_err(|error| Unreadable::Damaged(error.to_string()))?;
    Fitted::parse(&text)?;
    Ok(FittedFile { path: path.into(), text: text.into() })
}
