//! `gavel ask` and `gavel eval`, clients of any server that has `POST /v1/systemone`, and `gavel fit` and
//! `gavel pick`, which also use `POST /v1/features`.
//!
//! This crate knows the server only through HTTP. Results go to stdout, and everything else to stderr.
//!
//! A *record* is one entry of a user's file: a line of a table, or one JSON value. Messages and stored
//! formats call it a row, as users do. The code does not, because elsewhere in Gavel a row is a prompt.

// `println!` and `eprintln!` panic when the reader has gone, as after `| head`.
#![deny(clippy::print_stdout, clippy::print_stderr)]

mod answer;
pub mod ask;
mod aspect;
mod calibration;
mod destination;
pub mod eval;
mod features;
pub mod fit;
mod input;
mod journal;
mod labelled;
mod pace;
pub mod pick;
mod pool;
mod query;
mod request;
mod rows;
mod server;
mod sheet;
mod source;
mod sweep;
mod terminal;

/// These are 128 bits, so no two texts will ever share a hash by chance.
const SHORT_HASH_DIGITS: usize = 32;

/// Gives the start of a text's SHA-256, in hex. It stands for the text in the files that these commands read back.
fn short_hash(text: &str) -> String {
    gavel_protocol::sha256_hex(text)[..SHORT_HASH_DIGITS].into()
}
