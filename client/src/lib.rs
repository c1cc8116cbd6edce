//! `gavel ask` and `gavel eval`, clients of any server that has `POST /v1/systemone`, and `gavel fit`, which
//! also needs `POST /v1/features`.
//!
//! This crate knows the server only through HTTP. Results go to stdout, and everything else to stderr.
//!
//! A *record* is one entry of a user's file: a line of a table, or one JSON value. Messages and stored
//! formats call it a row, as users do. The code does not, because elsewhere in Gavel a row is a prompt.

// `println!` and `eprintln!` panic when the reader has gone, as after `| head`.
#![deny(clippy::print_stdout, clippy::print_stderr)]

mod answer;
pub mod ask;
mod calibration;
pub mod eval;
mod files;
pub mod fit;
mod input;
mod journal;
mod labelled;
mod pool;
mod request;
mod server;
mod sheet;
mod sweep;
mod terminal;

const FINGERPRINT_DIGITS: usize = 32;

/// The start of a text's SHA-256, in hex. It stands for the text in the files that these commands read back.
fn fingerprint(text: &str) -> String {
    gavel_protocol::sha256_hex(text)[..FINGERPRINT_DIGITS].into()
}
