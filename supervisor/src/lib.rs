//! Gavel's front: HTTP, admission, and the lifecycle of the one backend behind it.
//!
//! [`serve`] runs it; [`control`] is how the `gavel` command reaches a running one. This crate knows no
//! token and no tensor.

pub mod check;
mod config;
mod console;
pub mod control;
mod front;
mod http;
mod keys;
mod lifecycle;
mod metrics;
mod server;
pub mod status;

pub use config::{Access, Config, ConfigSource};
pub use lifecycle::{Cause, Incident, REBUILD_ADVICE, State};
pub use server::serve;
