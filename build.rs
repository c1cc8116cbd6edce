//! Names this build by its sources, so that `gavel` can tell whether `gavel-backend` was built with it.
//!
//! The name reaches both programs as `env!("BUILD_ID")`. It is made here, in the package that links them,
//! so that a change in one crate does not rebuild the others. It needs no git, which a Docker build lacks.

use std::path::PathBuf;
use std::{fs, io};

use sha2::{Digest, Sha256};
use walkdir::{DirEntry, WalkDir};

/// What counts as a crate's source. Its tests and examples are not in the programs.
const SOURCES: [&str; 4] = ["Cargo.toml", "Cargo.lock", "build.rs", "src"];
const SHOWN_BYTES: usize = 6;

fn main() -> io::Result<()> {
    let mut hasher = Sha256::new();
    for source in sources()? {
        println!("cargo::rerun-if-changed={}", source.display());
        for entry in WalkDir::new(source).sort_by_file_name().into_iter().filter_entry(is_visible) {
            let path = entry?.into_path();
            if path.is_file() {
                hasher.update(path.as_os_str().as_encoded_bytes());
                hasher.update(Sha256::digest(fs::read(&path)?));
            }
        }
    }
    let hash = hex::encode(&hasher.finalize()[..SHOWN_BYTES]);
    println!("cargo::rustc-env=BUILD_ID={}+{hash}", env!("CARGO_PKG_VERSION"));
    Ok(())
}

/// The paths are relative to the workspace, so the name does not depend on where that lies.
fn sources() -> io::Result<Vec<PathBuf>> {
    let mut crates = vec![PathBuf::from(".")];
    for entry in fs::read_dir(".")? {
        let folder = entry?.path();
        if folder.join("Cargo.toml").is_file() {
            crates.push(folder);
        }
    }
    crates.sort();
    let candidates = crates.iter().flat_map(|folder| SOURCES.map(|name| folder.join(name)));
    // Cargo would run this script at every build if it were told to watch a path that does not exist.
    Ok(candidates.filter(|path| path.exists()).collect())
}

/// Editors leave hidden files beside the sources.
fn is_visible(entry: &DirEntry) -> bool {
    !entry.file_name().as_encoded_bytes().starts_with(b".")
}
