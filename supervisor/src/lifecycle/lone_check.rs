//! Follows one backend that only checks, with no server around it. Its failures read as a start's do.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use gavel_protocol::link::{Checked, FromBackend, Settings};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep_until;

use super::child::{Child, Manner, reap};
use super::incident::Reason;
use super::life::{Life, News};
use super::{ChildEvent, REBUILD_ADVICE};
use crate::console::Console;

pub(crate) async fn check_alone(
    program: &Path,
    settings: Settings,
    stall_timeout: Duration,
) -> Result<Checked> {
    debug_assert!(settings.check_only.is_some());
    let mut exits = signal(SignalKind::child()).context("cannot handle signals")?;
    let mut child = match Child::spawn(program, Manner { hold_output: true, huge_pages: false }) {
        Ok(child) => child,
        Err(error) => bail!("cannot run {}: {error}; {REBUILD_ADVICE}", program.display()),
    };
    let mut life = Life::new(settings, stall_timeout, Instant::now());
    let mut console = Console::default();
    let mut outcome = None;
    loop {
        for order in life.take_orders() {
            child.obey(order);
        }
        let event = tokio::select! {
            biased;
            event = child.next_event() => event,
            _ = exits.recv() => {
                reap(vec![&mut child]);
                continue;
            }
            () = sleep_until(life.deadline().into()) => {
                if let Some(News::Unreapable) = life.on_timer(Instant::now()) {
                    bail!("the backend, pid {}, was killed and has not exited", child.pid());
                }
                continue;
            }
        };
        let now = Instant::now();
        match event {
            ChildEvent::Frame(FromBackend::Checked(checked)) => {
                outcome = Some(*checked);
                life.end(Reason::Stopping, now);
            }
            ChildEvent::Exited(exit) => {
                life.end(Reason::Gone, now);
                return outcome.with_context(|| life.into_death(exit, now).into_incident().message);
            }
            event => {
                child.show(&event, &mut console);
                life.on_event(event, now);
            }
        }
    }
}
