//! All of the front's dealings with processes.
//!
//! The [`Driver`] is the one task that feeds the machine its events and performs its actions. Everything else
//! reaches it through a [`Handle`].

mod checker;
mod child;
mod console;
mod driver;
mod handle;
mod link;
mod log_relay;
mod oom;
mod output;
mod snapshot;
mod store;

pub(crate) use checker::check_alone;
pub(crate) use console::Console;
pub(crate) use driver::Driver;
pub(crate) use handle::{Command, Handle};
pub(crate) use snapshot::Snapshot;
