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
mod oom;
mod output;
mod rate_limit;
mod snapshot;
mod store;

pub(crate) use checker::check_alone;
pub(crate) use console::Console;
pub(crate) use driver::Driver;
pub(crate) use handle::{Command, Handle};
pub(crate) use snapshot::Snapshot;

/// Awaits a future if there is one. It is for an arm of `select!` whose source may be absent.
async fn or_never<T>(future: Option<impl Future<Output = T>>) -> T {
    match future {
        Some(future) => future.await,
        None => std::future::pending().await,
    }
}
