//! Keeps one backend alive and gives every admitted job exactly one outcome.
//!
//! [`life`] follows one process, and [`machine`] is the policy over such lives, with its [`jobs`] and its
//! [`restarts`]. None of them has I/O: an event and the time go in, and actions come out. [`driver`] is the one
//! task that performs them, on real processes ([`child`]), and everything else reaches it through a [`Handle`].

mod blame;
mod child;
mod driver;
mod ending;
mod handle;
mod incident;
mod jobs;
mod life;
mod lone_check;
mod machine;
mod oom;
mod output;
mod pulse;
mod relay;
mod restarts;
mod service;
#[cfg(test)]
mod simulation;
mod snapshot;
mod store;

use std::time::Duration;

use gavel_protocol::link::{FromBackend, ToBackend};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub(crate) use driver::Driver;
pub(crate) use ending::{Answered, Failure, Shed, Timing};
pub(crate) use handle::{Command, Handle};
use incident::Exit;
pub use incident::{Cause, Incident};
pub(crate) use jobs::{Job, LaneLoad};
pub(crate) use lone_check::check_alone;
pub(crate) use restarts::Changes;
pub(crate) use snapshot::Snapshot;

/// What to tell someone whose two binaries do not belong together.
pub const REBUILD_ADVICE: &str = "run `cargo build` (with `--release` if you use it) to build both binaries, \
    install both from one release, or name the backend with --backend";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// No backend has been ready yet.
    Starting,
    Ready,
    /// An operator is replacing the backend. Requests are admitted, and wait only while the new one starts.
    Restarting,
    /// The backend was lost. New requests are refused.
    Recovering,
    Stopping,
}

impl State {
    pub const ALL: [Self; 5] =
        [Self::Starting, Self::Ready, Self::Restarting, Self::Recovering, Self::Stopping];

    pub fn admits(self) -> bool {
        matches!(self, Self::Ready | Self::Restarting)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Ready => "ready",
            Self::Restarting => "restarting",
            Self::Recovering => "recovering",
            Self::Stopping => "stopping",
        }
    }
}

#[derive(Debug)]
enum Event {
    Submit(Job),
    /// This job's caller hung up.
    Abandon(u64),
    Restart {
        ticket: u64,
        changes: Changes,
    },
    /// This restart's operator hung up.
    CallOff(u64),
    /// Finish admitted work, then exit.
    Stop,
    /// Fail admitted work and exit.
    StopNow,
    Backend(ChildEvent),
    /// From the process that checks a restart's settings.
    Checker(ChildEvent),
    /// The time that the machine asked for has come, and what the backend wrote before then has been read.
    Timer,
}

/// What a child process did.
#[derive(Debug)]
enum ChildEvent {
    Frame(FromBackend),
    /// It wrote something that is not a frame.
    Garbled(String),
    LinkClosed,
    /// It has been reaped, or could not be spawned.
    Exited(Exit),
}

/// What to do to a child process.
#[derive(Debug)]
enum Order {
    Send(ToBackend),
    Kill,
}

#[derive(Debug)]
enum Action {
    Spawn {
        /// Whether the weight store holds this backend's weights. If not, it gets an empty one.
        keeps_store: bool,
        huge_pages: bool,
    },
    Backend(Order),
    SpawnChecker,
    Checker(Order),
    Run {
        job: Job,
        waited: Duration,
    },
    Answer(u64, Result<Answered, Failure>),
    /// The model now served, or why the restart failed.
    AnswerRestart(u64, Result<String, String>),
    AnnounceReady,
    Record(Incident),
    Exit(Result<(), String>),
}
