//! The process that owns the model: checkpoints, prompt layouts, the prefix tree and the passes.
//!
//! This crate knows no HTTP. A layout touches no tensor, and a model no request. Its modules are public
//! for the benchmarks only; the supported interfaces are the `gavel` command and HTTP.

pub mod checkpoint;
pub mod device;
pub mod engine;
pub mod folder;
mod host;
pub mod layout;
pub mod model;
pub mod ops;
mod progress;
pub mod row;
mod service;
mod startup;
mod worker;

pub use worker::{run, run_build};
