//! `gavel ask` and `gavel eval`, clients of any server that has `POST /v1/systemone`.
//!
//! This crate knows the server only through HTTP. Results go to stdout, and everything else to stderr.
//!
//! A *record* is one entry of a user's file: a line of a table, or one JSON value. Messages and stored
//! formats call it a row, as users do. The code does not, because elsewhere in Gavel a row is a prompt.

mod answer;
pub mod ask;
pub mod eval;
mod input;
mod pool;
mod server;
mod terminal;

use sha2::{Digest, Sha256};

const FINGERPRINT_BYTES: usize = 16;

/// The start of a text's SHA-256, in hex. It stands for the text in the files that these commands read back.
fn fingerprint(text: &str) -> String {
    Sha256::digest(text)[..FINGERPRINT_BYTES].iter().map(|byte| format!("{byte:02x}")).collect()
}
