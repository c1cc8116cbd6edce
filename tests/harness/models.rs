//! The real backend on a changed checkpoint, or in the least memory that it accepts.

use std::fs;
use std::path::Path;

use bytesize::ByteSize;
use serde_json::Value;
use tempfile::TempDir;
use walkdir::WalkDir;

use super::{Server, fixture};

/// The path of each file of a fixture from its folder, and its contents.
pub fn files_of(name: &str) -> Vec<(String, Vec<u8>)> {
    let root = fixture(name);
    let files =
        WalkDir::new(&root).into_iter().map(Result::unwrap).filter(|entry| entry.file_type().is_file());
    let name_of = |path: &Path| path.strip_prefix(&root).unwrap().to_str().unwrap().to_owned();
    files.map(|file| (name_of(file.path()), fs::read(file.path()).unwrap())).collect()
}

pub fn copy_of(name: &str) -> TempDir {
    let copy = TempDir::new().unwrap();
    copy_to(name, copy.path());
    copy
}

pub fn copy_to(name: &str, folder: &Path) {
    for (file, bytes) in files_of(name) {
        let path = folder.join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
}

/// A copy of a fixture, with some top-level settings of one JSON file replaced.
pub fn changed_fixture(name: &str, file: &str, settings: Value) -> TempDir {
    let copy = copy_of(name);
    let path = copy.path().join(file);
    let mut json: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    json.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    fs::write(path, json.to_string()).unwrap();
    copy
}

/// Starts with the cap that a refused start asks for, and `extra` bytes more.
pub fn under_smallest_cap(model: &Path, flags: &str, extra: u64) -> Server {
    let log = Server::real(model).flags(flags).flags("--memory-cap 8MiB").fail();
    let needed =
        log.split_once(" needs ").and_then(|(_, rest)| rest.split(',').next()?.parse::<ByteSize>().ok());
    // The figure in the message is rounded, and what the program itself takes varies by a few pages.
    let cap = needed.expect(&log).as_u64() + (512 << 10) + extra;
    Server::real(model).flags(flags).flags(&format!("--memory-cap {cap}")).start()
}
