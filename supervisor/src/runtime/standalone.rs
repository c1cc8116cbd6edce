//! Follows one backend that only checks, with no server around it. Its failures read as a start's do.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use gavel_protocol::link::{Checked, FromBackend, Settings};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep_until;

use super::child::{Child, SpawnOptions, reap};
use super::console::Console;
use crate::process::{Process, ProcessEvent, REBUILD_ADVICE, Reason, Update};

pub(crate) async fn check_standalone(
    program: &Path,
    settings: Settings,
    stall_timeout: Duration,
) -> Result<Checked> {
    debug_assert!(settings.check_only.is_some());
    let mut exits = signal(SignalKind::child()).context("cannot handle signals")?;
    let mut child = match Child::spawn(program, SpawnOptions { hold_output: true, huge_pages: false }) {
        Ok(child) => child,
        Err(error) => bail!("cannot run {}: {error}; {REBUILD_ADVICE}", program.display()),
    };
    let mut process = Process::new(settings, stall_timeout, Instant::now());
    let mut console = Console::default();
    let mut outcome = None;
    loop {
        for instruction in process.take_instructions() {
            child.obey(instruction);
        }
        let event = tokio::select! {
            biased;
            event = child.next_event() => event,
            _ = exits.recv() => {
                reap(vec![&mut child]);
                continue;
            }
            () = sleep_until(process.deadline().into()) => {
                if let Some(Update::Unreapable) = process.on_timer(Instant::now()) {
                    bail!("the backend, pid {}, was killed and has not exited", child.pid());
                }
                continue;
            }
        };
        let now = Instant::now();
        match event {
            ProcessEvent::Frame(FromBackend::Checked(checked)) => {
                outcome = Some(*checked);
                process.end(Reason::Stopping, now);
            }
            ProcessEvent::Exited(exit) => {
                process.end(Reason::Gone, now);
                return outcome.with_context(|| process.into_death(exit, now).into_incident().message);
            }
            event => {
                child.show(&event, &mut console);
                process.on_event(event, now);
            }
        }
    }
}
