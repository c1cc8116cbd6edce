//! Gavel's front: HTTP, the queue, and the life of the one backend behind it. It knows no token and no tensor.
//!
//! Each module uses only those on lower lines:
//!
//! ```text
//! check  server
//! http  control
//! app
//! runtime
//! metrics  decision_log
//! machine
//! process  queue
//! keys  shares
//! config
//! ```
//!
//! `machine`, `process` and `queue` have no I/O and no clock: an event and the time go in, and actions come out.
//! `runtime` performs those on real processes.

mod app;
pub mod check;
mod config;
pub mod control;
mod decision_log;
mod http;
mod keys;
mod machine;
mod metrics;
mod process;
mod queue;
mod runtime;
mod server;
mod shares;

pub use config::{Access, Config, ConfigSource};
pub use process::REBUILD_ADVICE;
pub use server::serve;
