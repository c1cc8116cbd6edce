//! The backend's lifecycle, without I/O or a clock of its own.
//!
//! ```text
//! Absent ──spawn──▶ Starting ──ready──▶ Ready
//!    ▲                 │                  │   death, stall, bad frame, restart, stop
//!    └────reaped──── Ending ◀─────────────┘
//! ```
//!
//! Only `Absent` spawns and only a reaping leads there, so at most one backend exists.

use std::sync::Arc;
use std::time::{Duration, Instant};

use gavel_protocol::link::{self, FromBackend, JobResult, Memory, Phase, Ready, Settings, ToBackend};
use gavel_protocol::{Code, Error};

use super::incident::{Exit, Milestone, Reason};
use super::jobs::Jobs;
use super::restarts::Restarts;
use super::{Action, Event, Incident, REBUILD_ADVICE, State};

pub(super) const MAX_FAILED_STARTS: u32 = 5;
pub(super) const REAP_TIMEOUT: Duration = Duration::from_secs(60);
/// Loading libraries and opening a device report no progress, so a short stall timeout does not apply to them.
pub(super) const MIN_START_PATIENCE: Duration = Duration::from_secs(5);
/// How long a backend that is already on its way out has to exit with its own status.
const EXIT_GRACE: Duration = Duration::from_secs(1);
const MAX_PING_INTERVAL: Duration = Duration::from_secs(5);
/// A timer later than this means that the front was paused, and the backend probably with it.
const MAX_LATENESS: Duration = Duration::from_secs(1);
const STOPPING: &str = "the server is stopping";

pub(super) struct Machine {
    /// What a respawn loads.
    settings: Settings,
    stall_timeout: Duration,
    stage: Stage,
    reached: Milestone,
    spawned: Instant,
    /// When the backend last showed life, or was last given something to do after being idle.
    heard: Instant,
    /// True from a `ready` until an unplanned loss, so also through an operator's restart.
    serving: bool,
    stopping: bool,
    /// Deaths and failed starts since the last answer.
    setbacks: u32,
    failed_starts: u32,
    restarts: Restarts,
    actions: Vec<Action>,
    pub jobs: Jobs,
    /// From the last backend that got ready.
    pub ready: Option<Arc<Ready>>,
    pub last_start: Duration,
    pub memory: Memory,
}

enum Stage {
    Absent { until: Instant },
    Starting(Option<Phase>),
    Ready { window: usize, pinged: bool },
    Ending { reason: Reason, killed: bool, deadline: Instant },
    Finished,
}

impl Machine {
    /// The first backend is spawned at the first event.
    pub fn new(settings: Settings, stall_timeout: Duration, jobs: Jobs, now: Instant) -> Self {
        Self {
            settings,
            stall_timeout,
            stage: Stage::Absent { until: now },
            reached: Milestone::Spawned,
            spawned: now,
            heard: now,
            serving: false,
            stopping: false,
            setbacks: 0,
            failed_starts: 0,
            restarts: Restarts::default(),
            actions: Vec::new(),
            jobs,
            ready: None,
            last_start: Duration::ZERO,
            memory: Memory::default(),
        }
    }

    pub fn handle(&mut self, event: Event, now: Instant) -> Vec<Action> {
        self.jobs.expire(now, &mut self.actions);
        match event {
            Event::Submit(job) => self.jobs.admit(job, self.why_closed(), now, &mut self.actions),
            Event::Abandon(id) => self.jobs.abandon(id, &mut self.actions),
            Event::Restart { ticket, models } => self.restarts.request(ticket, models),
            Event::Stop => self.stopping = true,
            Event::StopNow => {
                self.stopping = true;
                self.jobs.fail_all(&unavailable(STOPPING), &mut self.actions);
            }
            Event::Frame(frame) => self.on_frame(frame, now),
            Event::Garbled(problem) => self.end(Reason::Protocol(problem), now),
            Event::LinkClosed => self.end(Reason::Gone, now),
            Event::Exited(exit) => self.on_exit(exit, now),
            Event::Timer => self.on_timer(now),
        }
        self.advance(now);
        std::mem::take(&mut self.actions)
    }

    /// When the machine next needs [`Event::Timer`].
    pub fn next_timer(&self) -> Option<Instant> {
        self.backend_deadline().into_iter().chain(self.jobs.next_deadline()).min()
    }

    pub fn state(&self) -> State {
        match self.stage {
            _ if self.stopping => State::Stopping,
            _ if self.ready.is_none() => State::Starting,
            _ if !self.serving => State::Recovering,
            Stage::Ready { .. } if !self.restarts.is_pending() => State::Ready,
            _ => State::Restarting,
        }
    }

    /// What a start is doing, or else the state.
    pub fn phase(&self) -> &'static str {
        match self.stage {
            Stage::Starting(Some(phase)) if !self.stopping => match phase {
                Phase::Resolving => "resolving",
                Phase::Downloading => "downloading",
                Phase::Verifying => "verifying",
                Phase::Loading => "loading",
                Phase::WarmingUp | Phase::Computing => "warming_up",
            },
            _ => self.state().name(),
        }
    }

    fn why_closed(&self) -> Option<Error> {
        match self.state() {
            State::Ready | State::Restarting => None,
            State::Starting => Some(unavailable("the model is still loading; retry")),
            State::Recovering => Some(unavailable("the backend is being replaced after a fault; retry")),
            State::Stopping => Some(unavailable(STOPPING)),
        }
    }

    /// Takes whichever step the present state allows.
    fn advance(&mut self, now: Instant) {
        if self.stopping {
            self.restarts.fail_pending(STOPPING, &mut self.actions);
        }
        let drained = self.stopping && self.jobs.callers() == 0;
        match self.stage {
            Stage::Absent { .. } if drained => self.finish(Ok(())),
            Stage::Absent { until } => {
                let by_operator = self.restarts.begin(&self.settings);
                if by_operator {
                    self.jobs.blame.acquit_all();
                }
                if by_operator || until <= now {
                    (self.stage, self.reached) = (Stage::Starting(None), Milestone::Spawned);
                    (self.spawned, self.heard) = (now, now);
                    self.actions.push(Action::Spawn);
                }
            }
            Stage::Starting(_) | Stage::Ready { .. } if drained => self.end(Reason::Stopping, now),
            Stage::Ready { .. } if self.restarts.is_pending() => {
                if self.jobs.running() == 0 {
                    self.end(Reason::Operator, now);
                }
            }
            Stage::Ready { window, pinged } => {
                let was_idle = !pinged && self.jobs.running() == 0;
                self.jobs.dispatch(window, now, &mut self.actions);
                if was_idle && self.jobs.running() > 0 {
                    self.heard = now;
                }
            }
            Stage::Starting(_) | Stage::Ending { .. } | Stage::Finished => {}
        }
    }

    fn on_frame(&mut self, frame: FromBackend, now: Instant) {
        self.heard = now;
        let greeted = self.reached != Milestone::Spawned;
        match (&mut self.stage, frame) {
            (Stage::Absent { .. } | Stage::Ending { .. } | Stage::Finished, _) => {}
            (_, FromBackend::Log { .. }) => {}
            (_, FromBackend::Fatal { cause, message }) => {
                self.end(Reason::Fatal { cause, message }, now);
            }
            (_, FromBackend::Hello { protocol, .. }) if !greeted => self.on_hello(protocol, now),
            (Stage::Starting(phase), FromBackend::Progress(progress)) if greeted => {
                *phase = Some(progress.phase);
            }
            (Stage::Starting(_), FromBackend::Ready(ready)) if greeted => self.on_ready(*ready, now),
            (Stage::Ready { .. }, FromBackend::Progress(progress)) => {
                self.memory = progress.pass.map_or(self.memory, |pass| pass.memory);
            }
            (Stage::Ready { pinged, .. }, FromBackend::Pong { memory }) => {
                (*pinged, self.memory) = (false, memory);
            }
            (Stage::Ready { .. }, FromBackend::Done { id, result }) => {
                let answered = matches!(result, JobResult::Answered { .. });
                if !self.jobs.finish(id, result, &mut self.actions) {
                    let problem = format!("the backend answered job {id}, which is not in flight");
                    self.end(Reason::Protocol(problem), now);
                } else if answered {
                    self.setbacks = 0;
                }
            }
            _ => self.end(Reason::Protocol("the backend sent a frame out of turn".into()), now),
        }
    }

    fn on_hello(&mut self, protocol: u32, now: Instant) {
        if protocol != link::VERSION {
            let problem = format!(
                "gavel-backend speaks protocol {protocol} and gavel speaks {}; {REBUILD_ADVICE}",
                link::VERSION
            );
            return self.end(Reason::Protocol(problem), now);
        }
        self.reached = Milestone::Greeted;
        let settings = self.restarts.settings().unwrap_or(&self.settings).clone();
        self.actions.push(Action::Send(ToBackend::Start(Box::new(settings))));
    }

    fn on_ready(&mut self, ready: Ready, now: Instant) {
        if let Some(tried) = self.restarts.settings() {
            self.settings.models.clone_from(&tried.models);
        }
        self.settings.pin = Some(ready.pin.clone());
        self.settings.device = Some(ready.device);
        let window = ready.window.max(1);
        (self.stage, self.reached) = (Stage::Ready { window, pinged: false }, Milestone::Ready);
        (self.serving, self.failed_starts) = (true, 0);
        (self.last_start, self.memory) = (now - self.spawned, ready.memory);
        self.actions.push(Action::AnnounceReady);
        self.restarts.start_succeeded(&ready.model, &mut self.actions);
        self.ready = Some(Arc::new(ready));
        // Ahead of any further restart, so that a run of them cannot starve the queue.
        self.jobs.dispatch(window, now, &mut self.actions);
    }

    fn backend_deadline(&self) -> Option<Instant> {
        match self.stage {
            Stage::Absent { until } => Some(until),
            Stage::Starting(_) => Some(self.heard + self.start_patience()),
            Stage::Ready { pinged: false, .. } if self.jobs.running() == 0 => {
                Some(self.heard + MAX_PING_INTERVAL.min(self.stall_timeout / 2))
            }
            Stage::Ready { .. } => Some(self.heard + self.stall_timeout),
            Stage::Ending { deadline, .. } => Some(deadline),
            Stage::Finished => None,
        }
    }

    fn on_timer(&mut self, now: Instant) {
        let Some(late) = self.backend_deadline().and_then(|due| now.checked_duration_since(due)) else {
            return;
        };
        match &mut self.stage {
            Stage::Starting(_) | Stage::Ready { .. } if late > MAX_LATENESS => self.heard = now,
            Stage::Starting(_) => self.end(Reason::Stall(self.start_patience()), now),
            Stage::Ready { pinged: pinged @ false, .. } if self.jobs.running() == 0 => {
                (*pinged, self.heard) = (true, now);
                self.actions.push(Action::Send(ToBackend::Ping {}));
            }
            Stage::Ready { .. } => self.end(Reason::Stall(self.stall_timeout), now),
            Stage::Ending { killed: killed @ false, deadline, .. } => {
                (*killed, *deadline) = (true, now + REAP_TIMEOUT);
                self.actions.push(Action::Kill);
            }
            Stage::Ending { .. } => self.finish(Err(format!(
                "the backend is still there {} after SIGKILL, so it is stuck in the kernel; check the device's \
                 driver and the model's file system, or reboot",
                humantime::format_duration(REAP_TIMEOUT)
            ))),
            Stage::Absent { .. } | Stage::Finished => {}
        }
    }

    /// Gives up on the backend. The first reason stands.
    fn end(&mut self, reason: Reason, now: Instant) {
        if !matches!(self.stage, Stage::Starting(_) | Stage::Ready { .. }) {
            return;
        }
        if self.reached == Milestone::Ready && reason != Reason::Operator {
            self.serving = false;
            self.jobs.backend_lost(now, &mut self.actions);
        }
        let killed = !matches!(reason, Reason::Gone | Reason::Fatal { .. });
        if killed {
            self.actions.push(Action::Kill);
        }
        let deadline = now + if killed { REAP_TIMEOUT } else { EXIT_GRACE };
        self.stage = Stage::Ending { reason, killed, deadline };
    }

    fn on_exit(&mut self, exit: Exit, now: Instant) {
        self.end(Reason::Gone, now);
        let Stage::Ending { reason, .. } = &self.stage else { return };
        let reason = reason.clone();
        self.stage = Stage::Absent { until: now };
        self.memory.used = 0;
        if reason == Reason::Stopping {
            return;
        }
        let planned = reason == Reason::Operator;
        let incident = Incident::new(reason, self.reached, exit, now - self.spawned);
        if self.ready.is_none() {
            return self.finish(Err(incident.message));
        }
        let message = incident.message.clone();
        self.actions.push(Action::Record(incident));
        if self.reached != Milestone::Ready {
            self.failed_starts += 1;
            self.restarts.start_failed(&message, &mut self.actions);
        }
        if planned || self.restarts.is_under_way() {
            return;
        }
        if self.failed_starts >= MAX_FAILED_STARTS && !self.restarts.is_pending() {
            let count = self.failed_starts;
            return self.finish(Err(format!("{count} starts in a row never got ready; the last: {message}")));
        }
        self.stage = Stage::Absent { until: now + backoff(self.setbacks) };
        (self.serving, self.setbacks) = (false, self.setbacks.saturating_add(1));
    }

    fn finish(&mut self, result: Result<(), String>) {
        (self.stage, self.stopping) = (Stage::Finished, true);
        self.jobs.fail_all(&unavailable(STOPPING), &mut self.actions);
        self.restarts.fail_all(result.as_ref().err().map_or(STOPPING, String::as_str), &mut self.actions);
        self.actions.push(Action::Exit(result));
    }

    fn start_patience(&self) -> Duration {
        self.stall_timeout.max(MIN_START_PATIENCE)
    }
}

/// The wait before a respawn: none, then 0.5 s doubling to 30 s.
fn backoff(earlier_setbacks: u32) -> Duration {
    match earlier_setbacks {
        0 => Duration::ZERO,
        count => Duration::from_millis(250 << count.min(7)).min(Duration::from_secs(30)),
    }
}

fn unavailable(message: &str) -> Error {
    Error::new(Code::EngineUnavailable, message)
}
