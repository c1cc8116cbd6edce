//! What goes into the machine, and what comes out.

use gavel_protocol::link::{Pin, Settings};
use gavel_protocol::status::Incident;

use super::Changes;
use crate::process::{Instruction, ProcessEvent};
use crate::queue::{Effect, Job};

#[derive(Debug)]
pub(crate) enum Event {
    Submit(Job),
    /// This job's caller no longer waits. It has either hung up, or been refused by the HTTP layer.
    Withdraw {
        id: u64,
        hung_up: bool,
    },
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
    Backend(ProcessEvent),
    /// The check has ended and its process has gone. It gives what it resolved, or why it failed.
    Checked(Result<Pin, String>),
    /// The time that the machine asked for has come, and what the backend wrote before then has been read.
    Timer,
}

#[derive(Debug)]
pub(crate) enum Action {
    Spawn {
        /// Whether the weight store holds this backend's weights. If not, it gets an empty one.
        keeps_store: bool,
        huge_pages: bool,
    },
    Backend(Instruction),
    /// Checks a restart's settings in a process of its own. [`Event::Checked`] follows, even after a cancel.
    Check(Box<Settings>),
    CancelCheck,
    Queue(Effect),
    /// The model now served, or why the restart failed.
    AnswerRestart(u64, Result<String, String>),
    AnnounceReady,
    Record(Incident),
    Exit(Result<(), String>),
}
