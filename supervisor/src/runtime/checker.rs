//! A backend that only checks its settings: for a restart, `gavel check` or `gavel pull`.
//!
//! Its failures read as a start's do.

use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use gavel_protocol::link::Checked;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout_at;

use super::child::{Child, SpawnOptions, reap};
use super::console::Console;
use crate::process::{Exit, Process, REBUILD_ADVICE, Reason, Update};

pub(super) struct Checker {
    pub child: Child,
    pub process: Process,
}

impl Checker {
    pub fn spawn(program: &Path, process: Process, hold_output: bool) -> Result<Self, String> {
        let child = Child::spawn(program, SpawnOptions { hold_output, huge_pages: false })
            .map_err(|error| format!("cannot run {}: {error}; {REBUILD_ADVICE}", program.display()))?;
        Ok(Self { child, process })
    }

    /// Follows the process for one event, and gives its result once it has gone. Cancelling this loses nothing.
    pub async fn step(&mut self, console: &mut Console) -> Option<Result<Checked, String>> {
        for instruction in self.process.take_instructions() {
            self.child.obey(instruction);
        }
        let update = match timeout_at(self.process.deadline().into(), self.child.next_event()).await {
            Ok(event) => {
                self.child.show(&event, console);
                self.process.on_event(event, Instant::now())
            }
            Err(_) => self.process.on_timer(Instant::now()),
        };
        let death = match update? {
            Update::Died(death) => death,
            // It holds no device, so there is no harm in going on beside it.
            Update::Unreapable => self.process.death(Exit::default(), Instant::now()),
            _ => return None,
        };
        Some(match death.reason {
            Reason::Checked(checked) => Ok(*checked),
            _ => Err(death.into_incident().message),
        })
    }
}

/// Runs a check with no server around it.
pub(crate) async fn check_alone(program: &Path, process: Process) -> Result<Checked> {
    let mut exits = signal(SignalKind::child()).context("cannot handle signals")?;
    let mut checker = Checker::spawn(program, process, true).map_err(|why| anyhow!(why))?;
    let mut console = Console::default();
    loop {
        tokio::select! {
            _ = exits.recv() => reap(vec![&mut checker.child]),
            result = checker.step(&mut console) => if let Some(result) = result {
                return result.map_err(|why| anyhow!(why));
            }
        }
    }
}
