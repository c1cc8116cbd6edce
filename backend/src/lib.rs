//! The process that owns the model: checkpoints, prompt layouts, the prefix tree and the passes.
//!
//! This crate knows no HTTP. A layout touches no tensor, and a model no request.

pub mod folder;
pub mod row;
