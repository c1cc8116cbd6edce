//! The server's log, on stderr. If nothing drains stderr, log lines are lost and no request is held up.

use std::io::IsTerminal;

use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::LevelFilter;

const BUFFERED_LINES: usize = 8192;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

/// The log begins with `warnings`. Dropping the guard writes out what is still buffered.
pub fn start(format: Format, level: LevelFilter, warnings: &[String]) -> WorkerGuard {
    let (writer, guard) =
        NonBlockingBuilder::default().buffered_lines_limit(BUFFERED_LINES).finish(std::io::stderr());
    let colour = std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let log = tracing_subscriber::fmt().with_writer(writer).with_target(false).with_max_level(level);
    match format {
        Format::Text => log.with_ansi(colour).init(),
        Format::Json => log.json().flatten_event(true).init(),
    }
    for warning in warnings {
        tracing::warn!("{warning}");
    }
    guard
}
