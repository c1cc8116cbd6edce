//! Finding, fetching and checking a model's files, and saying what is wrong when they will not do.

mod caches;
mod check;
mod folders;
mod forms;
#[path = "../harness/mod.rs"]
mod harness;
mod hub;
mod hub_faults;
mod hub_privacy;
mod identity;
mod mock_hub;

use std::fs;
use std::path::Path;

use harness::{assert_contains, copy_of, files_of};
use sha2::{Digest, Sha256};

fn sha256(bytes: &[u8]) -> String {
    hex(&Sha256::digest(bytes))
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Changes one weight and nothing else.
fn flip_a_bit(file: &Path) {
    let mut bytes = fs::read(file).unwrap();
    let at = bytes.len() - 2;
    bytes[at] ^= 1;
    fs::write(file, bytes).unwrap();
}

/// A failed start gives its cause once, and no backtrace.
#[track_caller]
fn assert_says(log: &str, cause: &str, advice: &str) {
    assert_eq!(log.matches(cause).count(), 1, "expected `{cause}` once in: {log}");
    assert_contains(log, advice);
    assert!(!log.contains("panicked"), "{log}");
}
