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
use gavel_protocol::link::{Backlog, FromBackend, JobResult, Memory, Phase, Ready, Settings, ToBackend};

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
    spawned: Instant,
    stall_timeout: Duration,
    stage: Stage,
    instructions: Vec<Instruction>,
}

enum Stage {
    Greeting(Greeting),
    Loading(Loading),
    Serving(Watchdog),
    Ending(Ending),
}

struct Greeting {
    /// Sent once the process has shown that it belongs with this front.
    settings: Box<Settings>,
    since: Instant,
}

struct Loading {
    is_only_a_check: bool,
    phase: Option<Phase>,
    phase_since: Instant,
    /// Spent on finding, downloading and verifying files.
    fetch_time: Duration,
    heard: Instant,
}

struct Ending {
    reason: Reason,
    reached: Milestone,
    killed: bool,
    deadline: Instant,
}

/// What a process's owner must act on.
pub(crate) enum Update {
    Ready {
        ready: Box<Ready>,
        fetch_time: Duration,
    },
    Memory(Memory),
    /// A planner has taken a job, or let go of it.
    Planning {
        id: u64,
        is_in_planner: bool,
    },
    Computing(Vec<u64>),
    Backlog(Backlog),
    Done {
        id: u64,
        result: JobResult,
    },
    /// The process was serving, and has failed. It will answer no more jobs.
    Lost,
    /// The process is still there [`REAP_TIMEOUT`] after it was killed.
    Unreapable,
}

impl Process {
    pub fn new(settings: Settings, stall_timeout: Duration, now: Instant) -> Self {
        let stage = Stage::Greeting(Greeting { settings: Box::new(settings), since: now });
        Self { spawned: now, stall_timeout, stage, instructions: Vec::new() }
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
            Stage::Loading(loading) => loading.phase,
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

    /// Takes in what the process did. After an exit, call [`Process::into_death`].
    pub fn on_event(&mut self, event: ProcessEvent, now: Instant) -> Option<Update> {
        match event {
            ProcessEvent::Frame(frame) => self.on_frame(frame, now),
            ProcessEvent::Garbled(problem) => self.end(Reason::Protocol(problem), now),
            ProcessEvent::LinkClosed | ProcessEvent::Exited(_) => self.end(Reason::Gone, now),
        }
    }

    fn on_frame(&mut self, frame: FromBackend, now: Instant) -> Option<Update> {
        match (&mut self.stage, frame) {
            (Stage::Ending(_), _) => None,
            (_, FromBackend::Fatal { cause, message }) => self.end(Reason::Fatal { cause, message }, now),
            (Stage::Greeting(greeting), FromBackend::Hello { build }) => {
                let ours = &greeting.settings.build;
                if build != *ours {
                    let problem = format!(
                        "gavel-backend is build {} and gavel is build {ours}; {UPGRADE_ADVICE}. Otherwise {REBUILD_ADVICE}",
                        excerpt(&build)
                    );
                    return self.end(Reason::Protocol(problem), now);
                }
                self.instructions.push(Instruction::Send(ToBackend::Start(greeting.settings.clone())));
                self.stage = Stage::Loading(Loading {
                    is_only_a_check: greeting.settings.check_only.is_some(),
                    phase: None,
                    phase_since: now,
                    fetch_time: Duration::ZERO,
                    heard: now,
                });
                None
            }
            (Stage::Loading(loading), FromBackend::Progress(progress)) => {
                loading.enter(progress.phase, now);
                None
            }
            (Stage::Loading(loading), FromBackend::Log { .. }) => {
                loading.heard = now;
                None
            }
            (Stage::Loading(loading), FromBackend::Checked(checked)) if loading.is_only_a_check => {
                self.end(Reason::Checked(checked.pin), now)
            }
            (Stage::Loading(loading), FromBackend::Ready(ready)) if !loading.is_only_a_check => {
                loading.enter(Phase::Computing, now);
                let fetch_time = loading.fetch_time;
                self.stage = Stage::Serving(Watchdog::new(self.stall_timeout, now));
                Some(Update::Ready { ready, fetch_time })
            }
            (Stage::Serving(watchdog), FromBackend::Progress(progress)) => {
                watchdog.on_progress(now);
                progress.pass.map(|pass| Update::Memory(pass.memory))
            }
            (Stage::Serving(watchdog), FromBackend::Pong { memory }) => {
                watchdog.on_pong(now);
                Some(Update::Memory(memory))
            }
            (Stage::Serving(watchdog), FromBackend::Done { id, result }) => {
                watchdog.on_done();
                Some(Update::Done { id, result })
            }
            (Stage::Serving(_), FromBackend::Planning { id }) => {
                Some(Update::Planning { id, is_in_planner: true })
            }
            (Stage::Serving(_), FromBackend::Planned { id }) => {
                Some(Update::Planning { id, is_in_planner: false })
            }
            (Stage::Serving(_), FromBackend::Computing(ids)) => Some(Update::Computing(ids)),
            (Stage::Serving(_), FromBackend::Backlog(backlog)) => Some(Update::Backlog(backlog)),
            (Stage::Serving(_), FromBackend::Log { .. } | FromBackend::Profile(_)) => None,
            _ => self.end(Reason::Protocol("the backend sent a frame out of turn".into()), now),
        }
    }

    /// When [`Process::on_timer`] next has something to do.
    pub fn deadline(&self) -> Instant {
        match &self.stage {
            Stage::Greeting(greeting) => greeting.since + self.start_patience(),
            Stage::Loading(loading) => loading.heard + self.start_patience(),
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
            Stage::Greeting(greeting) if front_was_paused(due, now) => greeting.since = now,
            Stage::Loading(loading) if front_was_paused(due, now) => loading.heard = now,
            Stage::Greeting(_) | Stage::Loading(_) => {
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
        self.stage = Stage::Ending(Ending { reason, reached: self.reached(), killed, deadline });
        if is_loss { Some(Update::Lost) } else { None }
    }

    /// Sums up a process that has been reaped. Call [`Process::end`] first, or a loss goes untold.
    pub fn into_death(self, exit: Exit, now: Instant) -> Death {
        debug_assert!(self.is_ending(), "a reaped process has ended");
        let reached = self.reached();
        let uptime = self.age(now);
        let (reason, was_killed_by_us) = match self.stage {
            Stage::Ending(ending) => (ending.reason, ending.killed),
            _ => (Reason::Gone, false),
        };
        Death { reason, reached, exit, was_killed_by_us, uptime }
    }

    fn reached(&self) -> Milestone {
        match &self.stage {
            Stage::Greeting(_) => Milestone::Spawned,
            Stage::Loading(_) => Milestone::Greeted,
            Stage::Serving(_) => Milestone::Ready,
            Stage::Ending(ending) => ending.reached,
        }
    }

    fn start_patience(&self) -> Duration {
        let is_compiling = self.loading_phase() == Some(Phase::Compiling);
        self.stall_timeout.max(if is_compiling { MIN_COMPILING_PATIENCE } else { MIN_START_PATIENCE })
    }
}

impl Loading {
    fn enter(&mut self, phase: Phase, now: Instant) {
        if matches!(self.phase, Some(Phase::Resolving | Phase::Downloading | Phase::Verifying)) {
            self.fetch_time += now - self.phase_since;
        }
        self.phase = Some(phase);
        self.phase_since = now;
        self.heard = now;
    }
}
