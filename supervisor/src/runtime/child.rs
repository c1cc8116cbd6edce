//! One real child process: its link, its output and its death, as events.
//!
//! The frames that it wrote before it died come before its `Exited`, so no finished answer is lost.

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use axum::body::Bytes;
use gavel_protocol::link::FromBackend;
use nix::errno::Errno;
use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use tokio::task::coop::consume_budget;
use tokio::time::sleep_until;

use super::console::Console;
use super::link::{self, Incoming, Outgoing};
use super::oom::{self, OomWatch};
use super::or_never;
use super::output::Output;
use crate::process::{Exit, Instruction, ProcessEvent};

const TUNABLES: &str = "GLIBC_TUNABLES";
/// How long to wait for the end of a dead backend's link and output, which a stray descendant may hold open.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Child {
    pid: Pid,
    pub spawned: Instant,
    pub output: Output,
    incoming: Incoming,
    reading: bool,
    outgoing: Outgoing,
    oom: OomWatch,
    is_stopped: bool,
    reaped: Option<(Exit, Instant)>,
}

#[derive(Clone, Copy)]
pub(super) struct SpawnOptions {
    pub hold_output: bool,
    pub huge_pages: bool,
}

impl Child {
    pub fn spawn(program: &Path, SpawnOptions { hold_output, huge_pages }: SpawnOptions) -> io::Result<Self> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        let (incoming, outgoing) = link::split(ours)?;
        let (printed, stdout) = io::pipe()?;
        let output = Output::new(printed.into(), hold_output)?;
        let oom = OomWatch::new();
        // The command is dropped with this statement: kept, it would hold the child's ends open.
        let process = Command::new(program)
            .stdin(OwnedFd::from(theirs))
            .stderr(stdout.try_clone()?)
            .stdout(stdout)
            .env_remove("GAVEL_API_KEY")
            .env_remove("GAVEL_API_KEY_FILE")
            .envs(huge_pages.then(|| (TUNABLES, tunables())))
            // A terminal's Ctrl-C then reaches only the front, which drains first.
            .process_group(0)
            .spawn()?;
        Ok(Self {
            pid: Pid::from_raw(process.id().cast_signed()),
            spawned: Instant::now(),
            output,
            incoming,
            reading: true,
            outgoing,
            oom,
            is_stopped: false,
            reaped: None,
        })
    }

    pub fn pid(&self) -> u32 {
        self.pid.as_raw().cast_unsigned()
    }

    pub fn send(&mut self, line: impl Into<Bytes>) {
        self.outgoing.push(line.into());
    }

    pub fn obey(&mut self, instruction: Instruction) {
        match instruction {
            Instruction::Send(frame) => self.send(frame.to_line()),
            Instruction::Kill => self.kill(),
        }
    }

    /// Passes on what an event of this process holds for the log and the console.
    pub fn show(&mut self, event: &ProcessEvent, console: &mut Console) {
        match event {
            ProcessEvent::Frame(FromBackend::Log { level, message }) => self.output.relay(*level, message),
            ProcessEvent::Frame(FromBackend::Progress(progress)) => console.show(progress),
            ProcessEvent::Exited(_) => console.clear(),
            _ => {}
        }
    }

    fn kill(&mut self) {
        if self.reaped.is_none() {
            let _ = killpg(self.pid, Signal::SIGKILL);
            let _ = kill(self.pid, Signal::SIGKILL);
        }
    }

    /// Writes what is queued and drains the output while it waits. Cancelling it loses nothing.
    pub async fn next_event(&mut self) -> ProcessEvent {
        loop {
            let give_up = self.reaped.as_ref().map(|(_, when)| *when + DRAIN_TIMEOUT);
            if give_up.is_some() && !self.reading && self.output.has_ended {
                return self.exited();
            }
            tokio::select! {
                biased;
                () = self.outgoing.write_some(), if !self.outgoing.is_empty() => {}
                event = self.incoming.read_frame(), if self.reading => {
                    self.reading = matches!(event, ProcessEvent::Frame(_));
                    if self.reaped.is_none() {
                        self.oom.refresh(Instant::now());
                    }
                    return event;
                }
                () = or_never(give_up.map(|give_up| sleep_until(give_up.into()))) => return self.exited(),
                // A flood of short lines would otherwise keep the thread from its callers.
                () = self.output.read_line(), if !self.output.has_ended => consume_budget().await,
            }
        }
    }

    fn exited(&self) -> ProcessEvent {
        let exit = self.reaped.as_ref().map(|(exit, _)| exit.clone()).unwrap_or_default();
        ProcessEvent::Exited(Exit {
            last_words: self.output.last_lines.clone().into(),
            allocation_failed: self.output.allocation_failed,
            memory_advice: oom::advice(exit.signal),
            ..exit
        })
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Collects every dead process. As PID 1 that includes the orphans of processes that are not `children`.
pub(super) fn reap(mut children: Vec<&mut Child>) {
    loop {
        let status =
            waitpid(None, Some(WaitPidFlag::WNOHANG | WaitPidFlag::WUNTRACED | WaitPidFlag::WCONTINUED));
        if matches!(status, Ok(WaitStatus::StillAlive) | Err(Errno::ECHILD)) {
            return;
        }
        for child in children.iter_mut().filter(|child| child.reaped.is_none()) {
            match status {
                Ok(WaitStatus::Stopped(pid, _)) if pid == child.pid => child.is_stopped = true,
                Ok(WaitStatus::Continued(pid)) if pid == child.pid => child.is_stopped = false,
                _ => {}
            }
            let Some(mut exit) = exit_of(child.pid, status) else { continue };
            // Anything that the child started goes with it.
            let _ = killpg(child.pid, Signal::SIGKILL);
            exit.oom_kills_rose = child.oom.kills_rose();
            exit.was_stopped = child.is_stopped;
            child.reaped = Some((exit, Instant::now()));
        }
    }
}

/// How `child` exited, if it is the process that `status` is about.
fn exit_of(child: Pid, status: nix::Result<WaitStatus>) -> Option<Exit> {
    match status {
        Ok(WaitStatus::Exited(pid, code)) if pid == child => {
            Some(Exit { code: Some(code), ..Exit::default() })
        }
        Ok(WaitStatus::Signaled(pid, signal, _)) if pid == child => {
            Some(Exit { signal: Some(signal), ..Exit::default() })
        }
        // nix has no name for a real-time signal, and reports an error for the child that it has just reaped.
        Err(Errno::EINVAL) if kill(child, None).is_err() => Some(Exit::default()),
        _ => None,
    }
}

/// A pass sweeps megabytes of activations, and is faster if the heap has huge pages. A short one is mostly small
/// allocations, which a larger cache for each thread serves without a lock. glibc takes these settings only from
/// the environment. The operator's own come last, so they win.
fn tunables() -> OsString {
    let mut tunables = OsString::from("glibc.malloc.hugetlb=1:glibc.malloc.tcache_count=64");
    if let Some(own) = std::env::var_os(TUNABLES) {
        tunables.push(":");
        tunables.push(own);
    }
    tunables
}
