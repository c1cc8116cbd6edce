//! Writing a result without losing the file that was there.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

/// Refuses to write results over a file that they are made from.
pub fn ensure_distinct(output: &Path, input: &Path) -> Result<()> {
    let same =
        output.canonicalize().is_ok_and(|output| input.canonicalize().is_ok_and(|input| input == output));
    ensure!(!same, "{} is an input of this command; write the results to another file", output.display());
    Ok(())
}

/// Finds out before a long run whether [`replace`] would succeed after it.
pub fn ensure_replaceable(flag: &str, path: &Path) -> Result<()> {
    let name = path.display();
    let is_file = path != Path::new("-") && (!path.exists() || path.is_file());
    ensure!(is_file, "{flag} needs a file, and {name} is not one");
    let draft = path.with_added_extension("new");
    fs::write(&draft, "")
        .and_then(|()| fs::remove_file(&draft))
        .with_context(|| format!("cannot write {name}"))
}

/// Replaces the file in one step, so that a full disk cannot cost the earlier one and no reader sees half of it.
pub fn replace(path: &Path, text: &str) -> Result<()> {
    let draft = path.with_added_extension("new");
    let saved = fs::write(&draft, text).and_then(|()| fs::rename(&draft, path));
    saved.with_context(|| format!("cannot write {}", path.display()))
}
