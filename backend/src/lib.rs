//! The process that owns the model: checkpoints, prompt layouts, the prefix tree and the passes.
//!
//! A request travels one way, and each module uses only those on lower lines:
//!
//! ```text
//! worker
//! start
//! planner  engine
//! memory
//! family  device
//! model
//! layout  ops
//! source  weights  tree
//! report
//! folder  host  progress  row
//! limit
//! ```
//!
//! This crate serves no HTTP, and is a client of the hub alone. Its modules are public for the tests and benchmarks
//! only; the supported interfaces are the `gavel` command and HTTP.

pub mod device;
pub mod engine;
pub mod family;
pub mod folder;
mod host;
pub mod layout;
pub mod limit;
pub mod memory;
pub mod model;
pub mod ops;
mod planner;
pub mod progress;
mod report;
pub mod row;
mod source;
mod start;
pub mod tree;
pub mod weights;
mod worker;

pub use worker::run;
