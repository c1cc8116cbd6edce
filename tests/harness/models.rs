//! The real backend on a changed checkpoint, or in the least memory that it accepts.

use std::fs;
use std::path::Path;

use bytesize::ByteSize;
use serde_json::Value;
use tempfile::TempDir;

use super::{Server, fixture};

/// A copy of a fixture, with some top-level settings of one JSON file replaced.
pub fn changed_fixture(name: &str, file: &str, settings: Value) -> TempDir {
    let copy = TempDir::new().unwrap();
    for entry in fs::read_dir(fixture(name)).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), copy.path().join(entry.file_name())).unwrap();
    }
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
