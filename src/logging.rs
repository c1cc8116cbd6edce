//! The server's log, on stderr. If nothing drains stderr, log lines are lost and no request is held up.

use std::io::{self, BufWriter, IsTerminal, Stderr, Write};
use std::time::{Duration, Instant};

use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::LevelFilter;

const BUFFERED_LINES: usize = 8192;
/// A pipe takes this much in one piece, so no other process's output can come between the halves of a line.
const WRITE_BYTES: usize = 4096;
/// Under steady traffic the log is written this often, since waking its thread would add to every request's time.
const REST: Duration = Duration::from_millis(20);
/// Traffic is steady after this many writes in quick succession. A start takes fewer, so its lines are never late.
const STEADY_WRITES: usize = 32;

/// Stderr, for the log's thread. Under steady traffic it rests whenever it has caught up, and lines gather meanwhile.
struct Batched {
    stderr: BufWriter<Stderr>,
    idle_since: Instant,
    quick_writes: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

/// The log begins with `warnings`. Dropping the guard writes out what is still buffered.
pub fn start(format: Format, level: LevelFilter, warnings: &[String]) -> WorkerGuard {
    let stderr = BufWriter::with_capacity(WRITE_BYTES, io::stderr());
    let stderr = Batched { stderr, idle_since: Instant::now(), quick_writes: 0 };
    let (writer, guard) = NonBlockingBuilder::default().buffered_lines_limit(BUFFERED_LINES).finish(stderr);
    let colour = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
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

impl Write for Batched {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stderr.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.stderr.flush()?;
        self.quick_writes = if self.idle_since.elapsed() < REST { self.quick_writes + 1 } else { 0 };
        if self.quick_writes >= STEADY_WRITES {
            std::thread::sleep(REST);
        }
        self.idle_since = Instant::now();
        Ok(())
    }
}
