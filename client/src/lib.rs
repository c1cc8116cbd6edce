//! `gavel ask` and `gavel eval`, clients of any server that has `POST /v1/systemone`.
//!
//! This crate knows the server only through HTTP. Results go to stdout, and everything else to stderr.

mod answer;
pub mod ask;
pub mod eval;
mod input;
mod pool;
mod server;
mod terminal;

use sha2::{Digest, Sha256};

/// Names a text in the files that these commands read back: 128 bits of its SHA-256, in hex.
fn fingerprint(text: &str) -> String {
    Sha256::digest(text)[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}
