//! The real backend's own promises: its structure, its proof of life, its planners and its memory.

mod folders;
#[path = "../harness/mod.rs"]
mod harness;
mod memory;
mod planning;
mod stalls;

use std::fs;

use harness::{Server, fixture};
use serde_json::Value;
use tempfile::TempDir;

/// A copy of a fixture, with some top-level settings of one JSON file replaced.
fn changed_fixture(name: &str, file: &str, settings: Value) -> TempDir {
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

fn passes(server: &Server) -> u64 {
    let metrics = server.get("/metrics").text;
    metrics.lines().find_map(|line| line.strip_prefix("gavel_pass_tokens_count ")?.parse().ok()).unwrap()
}
