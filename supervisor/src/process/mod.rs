//! The life of one child process, from its spawning to its reaping, without I/O or a clock of its own.
//!
//! ```text
//! Greeting ──hello──▶ Loading ──ready──▶ Serving
//!     └──────────────────┴──▶ Ending ◀──────┘   death, stall, bad frame, or the owner's decision
//! ```
//!
//! A [`Process`] knows the link's rules and nothing of queues, operators or successors. It tells its owner what
//! happened as an [`Update`], and leaves an [`Instruction`] for each thing to be done to the real process.

mod death;
mod watchdog;

use std::time::{Duration, Instant};

use gavel_protocol::excerpt;
use gavel_protocol::link::{FromBackend, Phase, Ready, Settings, ToBackend};

pub(crate) use death::{Death, Exit, Milestone, Reason};
use watchdog::{Health, Watchdog, front_was_paused};

/// What to tell someone whose two binaries do not belong together.
pub const REBUILD_ADVICE: &str = "run `cargo build` (with `--release` if you use it) to build both binaries, \
    install both from one release, or name the backend with --backend";
/// Freeing tens of gigabytes of device memory takes seconds. A process that takes longer is stuck in the kernel.
pub(crate) const REAP_TIMEOUT: Duration = Duration::from_secs(60);
/// Loading libraries and opening a device report no progress, so a short stall timeout does not apply to them.
pub(crate) const MIN_START_PATIENCE: Duration = Duration::from_secs(5);
/// A GPU's driver compiles kernels without a word, for some twenty seconds on a fast core with nothing cached.
pub(crate) const MIN_COMPILING_PATIENCE: Duration = Duration::from_secs(300);
/// How long a process that is already on its way out has to exit with its own status.
const EXIT_GRACE: Duration = Duration::from_secs(1);
const UPGRADE_ADVICE: &str = "if a new build was installed over this running server, stop and start the whole \
    server (`gavel restart` replaces only the backend)";

/// What a child process did.
#[derive(Debug)]
pub(crate) enum ProcessEvent {
    Frame(FromBackend),
    /// It wrote something that is not a frame.
    Garbled(String),
    LinkClosed,
    /// It has been reaped, or could not be spawned.
    Exited(Exit),
}

/// What to do to a child process.
#[derive(Debug)]
pub(crate) enum Instruction {
    Send(ToBackend),
    Kill,
}

pub(crate) struct Process {
    /// Sent once the process has shown that it belongs with this front.
    settings: Box<Settings>,
    spawned: Instant,
    /// When it last gave a sign of life, until it serves.
    heard: Instant,
    stall_timeout: Duration,
    stage: Stage,
    reached: Milestone,
    instructions: Vec<Instruction>,
}

enum Stage {
    Greeting,
    Loading(Loading),
    Serving(Watchdog),
    Ending(Ending),
}

#[derive(Default)]
struct Loading {
    /// With the time at which it was last reported.
    phase: Option<(Phase, Instant)>,
    /// Spent on finding, downloading and verifying files.
    fetch_time: Duration,
}

struct Ending {
    reason: Reason,
    killed: bool,
    deadline: Instant,
}

/// What a process's owner must act on.
pub(crate) enum Update {
    Ready {
        ready: Box<Ready>,
        fetch_time: Duration,
    },
    /// What a serving process says of its jobs and its memory.
    Report(FromBackend),
    /// The process was serving, and has failed. It will answer no more jobs.
    Lost,
    /// The process has been reaped.
    Died(Death),
    /// The process is still there [`REAP_TIMEOUT`] after it was killed.
    Unreapable,
}

impl Process {
    pub fn new(settings: Settings, stall_timeout: Duration, now: Instant) -> Self {
        let (settings, stage, reached) = (Box::new(settings), Stage::Greeting, Milestone::Spawned);
        Self { settings, spawned: now, heard: now, stall_timeout, stage, reached, instructions: Vec::new() }
    }

    pub fn age(&self, now: Instant) -> Duration {
        now - self.spawned
    }

    pub fn is_serving(&self) -> bool {
        matches!(self.stage, Stage::Serving(_))
    }

    pub fn is_ending(&self) -> bool {
        matches!(self.stage, Stage::Ending(_))
    }

    /// What the process last said that its start is doing.
    pub fn loading_phase(&self) -> Option<Phase> {
        match &self.stage {
            Stage::Loading(loading) => loading.phase.map(|(phase, _)| phase),
            _ => None,
        }
    }

    pub fn take_instructions(&mut self) -> Vec<Instruction> {
        std::mem::take(&mut self.instructions)
    }

    /// Says whether the process holds any job, and so owes progress.
    pub fn set_busy(&mut self, is_busy: bool, now: Instant) {
        debug_assert!(self.is_serving(), "only a serving process holds jobs");
        if let Stage::Serving(watchdog) = &mut self.stage {
            watchdog.set_busy(is_busy, now);
        }
    }

    pub fn on_event(&mut self, event: ProcessEvent, now: Instant) -> Option<Update> {
        match event {
            ProcessEvent::Frame(frame) => self.on_frame(frame, now),
            ProcessEvent::Garbled(problem) => self.end(Reason::Protocol(problem), now),
            ProcessEvent::LinkClosed => self.end(Reason::Gone, now),
            ProcessEvent::Exited(exit) => Some(Update::Died(self.death(exit, now))),
        }
    }

    fn on_frame(&mut self, frame: FromBackend, now: Instant) -> Option<Update> {
        let is_only_a_check = self.settings.check_only.is_some();
        let is_of_a_start =
            matches!(frame, FromBackend::Hello { .. } | FromBackend::Checked(_) | FromBackend::Ready(_));
        self.heard = now;
        match (&mut self.stage, frame) {
            (Stage::Ending(_), _) | (Stage::Loading(_), FromBackend::Log { .. }) => None,
            (_, FromBackend::Fatal { cause, message }) => self.end(Reason::Fatal { cause, message }, now),
            (Stage::Greeting, FromBackend::Hello { build }) if build != self.settings.build => {
                let (theirs, ours) = (excerpt(&build), &self.settings.build);
                let problem = format!(
                    "gavel-backend is build {theirs} and gavel is build {ours}; {UPGRADE_ADVICE}. Otherwise {REBUILD_ADVICE}"
                );
                self.end(Reason::Protocol(problem), now)
            }
            (Stage::Greeting, FromBackend::Hello { .. }) => {
                self.instructions.push(Instruction::Send(ToBackend::Start(self.settings.clone())));
                self.stage = Stage::Loading(Loading::default());
                self.reached = Milestone::Greeted;
                None
            }
            (Stage::Loading(loading), FromBackend::Progress(progress)) => {
                loading.enter(progress.phase, now);
                None
            }
            (Stage::Loading(_), FromBackend::Checked(checked)) if is_only_a_check => {
                self.end(Reason::Checked(checked), now)
            }
            (Stage::Loading(loading), FromBackend::Ready(ready)) if !is_only_a_check => {
                loading.enter(Phase::Computing, now);
                let fetch_time = loading.fetch_time;
                self.stage = Stage::Serving(Watchdog::new(self.stall_timeout, now));
                self.reached = Milestone::Ready;
                Some(Update::Ready { ready, fetch_time })
            }
            (Stage::Serving(watchdog), frame) if !is_of_a_start => {
                match frame {
                    FromBackend::Progress(_) => watchdog.on_progress(now),
                    FromBackend::Pong { .. } => watchdog.on_pong(now),
                    FromBackend::Done { .. } => watchdog.on_done(),
                    _ => {}
                }
                Some(Update::Report(frame))
            }
            _ => self.end(Reason::Protocol("the backend sent a frame out of turn".into()), now),
        }
    }

    /// When [`Process::on_timer`] next has something to do.
    pub fn deadline(&self) -> Instant {
        match &self.stage {
            Stage::Greeting | Stage::Loading(_) => self.heard + self.start_patience(),
            Stage::Serving(watchdog) => watchdog.deadline(),
            Stage::Ending(ending) => ending.deadline,
        }
    }

    pub fn on_timer(&mut self, now: Instant) -> Option<Update> {
        let due = self.deadline();
        if now < due {
            return None;
        }
        match &mut self.stage {
            Stage::Greeting | Stage::Loading(_) if front_was_paused(due, now) => self.heard = now,
            Stage::Greeting | Stage::Loading(_) => {
                return self.end(Reason::Stall(self.start_patience()), now);
            }
            Stage::Serving(watchdog) => match watchdog.on_timer(now) {
                Health::Fine => {}
                Health::NeedsPing => self.instructions.push(Instruction::Send(ToBackend::Ping {})),
                Health::Stalled => return self.end(Reason::Stall(self.stall_timeout), now),
            },
            Stage::Ending(ending) if ending.killed => return Some(Update::Unreapable),
            Stage::Ending(ending) => {
                ending.killed = true;
                ending.deadline = now + REAP_TIMEOUT;
                self.instructions.push(Instruction::Kill);
            }
        }
        None
    }

    /// Gives up on the process. If it is already ending, the first reason stands.
    pub fn end(&mut self, reason: Reason, now: Instant) -> Option<Update> {
        if self.is_ending() {
            return None;
        }
        let is_loss = self.is_serving() && !reason.is_planned();
        // A process that is leaving by itself is given a moment, since its own exit status explains more.
        let killed = !matches!(reason, Reason::Gone | Reason::Fatal { .. });
        if killed {
            self.instructions.push(Instruction::Kill);
        }
        let deadline = now + if killed { REAP_TIMEOUT } else { EXIT_GRACE };
        self.stage = Stage::Ending(Ending { reason, killed, deadline });
        if is_loss { Some(Update::Lost) } else { None }
    }

    /// Sums up a process that has been reaped.
    pub fn death(&self, exit: Exit, now: Instant) -> Death {
        let (reason, was_killed_by_us) = match &self.stage {
            Stage::Ending(ending) => (ending.reason.clone(), ending.killed),
            _ => (Reason::Gone, false),
        };
        Death { reason, reached: self.reached, exit, was_killed_by_us, uptime: self.age(now) }
    }

    fn start_patience(&self) -> Duration {
        let is_compiling = self.loading_phase() == Some(Phase::Compiling);
        self.stall_timeout.max(if is_compiling { MIN_COMPILING_PATIENCE } else { MIN_START_PATIENCE })
    }
}

impl Loading {
    fn enter(&mut self, phase: Phase, now: Instant) {
        let earlier = self.phase.replace((phase, now));
        if let Some((Phase::Resolving | Phase::Downloading | Phase::Verifying, since)) = earlier {
            self.fetch_time += now - since;
        }
    }
}
