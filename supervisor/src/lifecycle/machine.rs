//! The policy over the backend's lives: when to start one, when to end one, and when to give up.
//!
//! ```text
//! Absent ──spawn──▶ Present(Life)
//!    ▲                    │
//!    └───────reaped───────┘
//! ```
//!
//! Only `Absent` spawns and only a reaping leads there, so at most one backend exists. Like a [`Life`], the
//! machine has no I/O and no clock of its own.

use std::sync::Arc;
use std::time::{Duration, Instant};

use gavel_protocol::link::{JobResult, Memory, Phase, Ready, Settings};
use gavel_protocol::{Code, Error};

use super::incident::{Death, Exit, Milestone, Reason};
use super::jobs::{Jobs, Window};
use super::life::{Life, News, REAP_TIMEOUT};
use super::restarts::Restarts;
use super::{Action, ChildEvent, Event, State};

pub(super) const MAX_FAILED_STARTS: u32 = 5;
const STOPPING: &str = "the server is stopping";

pub(super) struct Machine {
    /// What a respawn loads.
    settings: Settings,
    stall_timeout: Duration,
    backend: Backend,
    /// `None` until a backend has been ready.
    service: Option<Service>,
    stopping: bool,
    restarts: Restarts,
    jobs: Jobs,
    actions: Vec<Action>,
}

enum Backend {
    /// The next one is spawned at `until`, or sooner for an operator.
    Absent {
        until: Instant,
    },
    Present(Life),
    /// The server is exiting.
    Finished,
}

/// What the last backend that got ready offers, and how things have gone since.
pub(super) struct Service {
    pub ready: Arc<Ready>,
    pub start_time: Duration,
    pub memory: Memory,
    /// The backend was lost and no successor is ready. An operator's restart is not a loss.
    is_lost: bool,
    /// Starts in a row that never got ready.
    failed_starts: u32,
    /// Deaths and failed starts since the last answer. They set the wait before a respawn.
    setbacks: u32,
}

impl Machine {
    /// The first backend is spawned at the first event.
    pub fn new(settings: Settings, stall_timeout: Duration, jobs: Jobs, now: Instant) -> Self {
        Self {
            settings,
            stall_timeout,
            backend: Backend::Absent { until: now },
            service: None,
            stopping: false,
            restarts: Restarts::default(),
            jobs,
            actions: Vec::new(),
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
            Event::Backend(ChildEvent::Frame(frame)) => self.tell(|life| life.on_frame(frame, now), now),
            Event::Backend(ChildEvent::Garbled(problem)) => self.end_backend(Reason::Protocol(problem), now),
            Event::Backend(ChildEvent::LinkClosed) => self.end_backend(Reason::Gone, now),
            Event::Backend(ChildEvent::Exited(exit)) => self.on_exit(exit, now),
            Event::Timer => self.tell(|life| life.on_timer(now), now),
        }
        self.advance(now);
        std::mem::take(&mut self.actions)
    }

    /// When the machine next needs [`Event::Timer`].
    pub fn next_timer(&self) -> Option<Instant> {
        let for_backend = match &self.backend {
            Backend::Absent { until } => Some(*until),
            Backend::Present(life) => Some(life.deadline()),
            Backend::Finished => None,
        };
        for_backend.into_iter().chain(self.jobs.next_deadline()).min()
    }

    pub fn service(&self) -> Option<&Service> {
        self.service.as_ref()
    }

    pub fn jobs(&self) -> &Jobs {
        &self.jobs
    }

    pub fn state(&self) -> State {
        if self.stopping {
            return State::Stopping;
        }
        match &self.service {
            None => State::Starting,
            Some(service) if service.is_lost => State::Recovering,
            Some(_) if self.backend_is_serving() && !self.restarts.is_pending() => State::Ready,
            Some(_) => State::Restarting,
        }
    }

    /// What a start is doing, or else the state.
    pub fn phase(&self) -> &'static str {
        let loading = match &self.backend {
            Backend::Present(life) if !self.stopping => life.loading_phase(),
            _ => None,
        };
        match loading {
            Some(Phase::Resolving) => "resolving",
            Some(Phase::Downloading) => "downloading",
            Some(Phase::Verifying) => "verifying",
            Some(Phase::Loading) => "loading",
            Some(Phase::WarmingUp | Phase::Computing) => "warming_up",
            None => self.state().name(),
        }
    }

    fn backend_is_serving(&self) -> bool {
        matches!(&self.backend, Backend::Present(life) if life.is_serving())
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
        let is_drained = self.stopping && self.jobs.callers() == 0;
        match &mut self.backend {
            Backend::Absent { .. } if is_drained => self.finish(Ok(())),
            Backend::Absent { until } => {
                let by_operator = self.restarts.begin(&self.settings);
                if by_operator {
                    self.jobs.acquit_all();
                }
                if by_operator || *until <= now {
                    self.spawn(now);
                }
            }
            Backend::Present(_) if is_drained => self.end_backend(Reason::Stopping, now),
            Backend::Present(life) if life.is_serving() => {
                life.set_busy(self.jobs.running() > 0, now);
                if !self.restarts.is_pending() {
                    self.jobs.dispatch(now, &mut self.actions);
                    life.set_busy(self.jobs.running() > 0, now);
                } else if self.jobs.running() == 0 {
                    self.end_backend(Reason::Operator, now);
                }
            }
            Backend::Present(_) | Backend::Finished => {}
        }
    }

    fn spawn(&mut self, now: Instant) {
        debug_assert!(matches!(self.backend, Backend::Absent { .. }), "the last backend has been reaped");
        debug_assert_eq!(self.jobs.running(), 0, "no job is left in a backend that has gone");
        let settings = self.restarts.settings().unwrap_or(&self.settings).clone();
        self.backend = Backend::Present(Life::new(settings, self.stall_timeout, now));
        self.actions.push(Action::Spawn);
    }

    fn end_backend(&mut self, reason: Reason, now: Instant) {
        self.tell(|life| life.end(reason, now), now);
    }

    /// Tells the backend's life something, passes its orders on, and acts on its news.
    fn tell(&mut self, telling: impl FnOnce(&mut Life) -> Option<News>, now: Instant) {
        let Backend::Present(life) = &mut self.backend else { return };
        let news = telling(life);
        let age = life.age(now);
        self.actions.extend(life.take_orders().into_iter().map(Action::Backend));
        match news {
            None => {}
            Some(News::Ready(ready)) => self.on_ready(*ready, age, now),
            Some(News::Memory(memory)) => self.service_mut().memory = memory,
            Some(News::Done { id, result }) => self.on_done(id, result, now),
            Some(News::Lost) => {
                self.service_mut().is_lost = true;
                self.jobs.backend_lost(now, &mut self.actions);
            }
            Some(News::Unreapable) => self.finish(Err(format!(
                "the backend is still there {} after SIGKILL, so it is stuck in the kernel; check the device's \
                 driver and the model's file system, or reboot",
                humantime::format_duration(REAP_TIMEOUT)
            ))),
        }
    }

    fn service_mut(&mut self) -> &mut Service {
        self.service.as_mut().expect("a backend has been ready")
    }

    fn on_ready(&mut self, ready: Ready, start_time: Duration, now: Instant) {
        if let Some(tried) = self.restarts.settings() {
            self.settings.models.clone_from(&tried.models);
        }
        self.settings.pin = Some(ready.pin.clone());
        self.settings.device = Some(ready.device);
        self.actions.push(Action::AnnounceReady);
        self.restarts.start_succeeded(&ready.model, &mut self.actions);
        self.jobs.set_window(Window::of(&ready), &mut self.actions);
        // Getting ready does not clear the setbacks, or a backend that dies at its first job would never back off.
        let setbacks = self.service.as_ref().map_or(0, |service| service.setbacks);
        self.service = Some(Service {
            memory: ready.memory,
            ready: Arc::new(ready),
            start_time,
            is_lost: false,
            failed_starts: 0,
            setbacks,
        });
        // Waiting jobs go ahead of any further restart, so that a run of restarts cannot starve them.
        self.jobs.dispatch(now, &mut self.actions);
    }

    fn on_done(&mut self, id: u64, result: JobResult, now: Instant) {
        let is_answer = matches!(result, JobResult::Answered { .. });
        let was_in_flight = self.jobs.finish(id, result, &mut self.actions);
        if !was_in_flight {
            let problem = format!("the backend answered job {id}, which is not in flight");
            self.end_backend(Reason::Protocol(problem), now);
        } else if is_answer {
            self.service_mut().setbacks = 0;
        }
    }

    fn on_exit(&mut self, exit: Exit, now: Instant) {
        self.end_backend(Reason::Gone, now);
        match std::mem::replace(&mut self.backend, Backend::Absent { until: now }) {
            Backend::Present(life) => self.on_death(life.into_death(exit, now), now),
            no_process => self.backend = no_process,
        }
    }

    /// Decides whether the next backend starts at once, after a wait, or never.
    fn on_death(&mut self, death: Death, now: Instant) {
        if let Some(service) = &mut self.service {
            service.memory.used = 0;
        }
        if death.reason == Reason::Stopping {
            return;
        }
        let was_planned = death.reason.is_planned();
        let was_ready = death.reached == Milestone::Ready;
        let incident = death.into_incident();
        let Some(service) = &mut self.service else {
            // A first start is not tried again, since its fault is almost always in the flags or the files.
            return self.finish(Err(incident.message));
        };
        let message = incident.message.clone();
        self.actions.push(Action::Record(incident));
        if !was_ready {
            service.failed_starts += 1;
            self.restarts.start_failed(&message, &mut self.actions);
        }
        if was_planned || self.restarts.is_under_way() {
            return;
        }
        if service.failed_starts >= MAX_FAILED_STARTS && !self.restarts.is_pending() {
            let count = service.failed_starts;
            return self.finish(Err(format!("{count} starts in a row never got ready; the last: {message}")));
        }
        self.backend = Backend::Absent { until: now + backoff(service.setbacks) };
        service.is_lost = true;
        service.setbacks = service.setbacks.saturating_add(1);
    }

    fn finish(&mut self, result: Result<(), String>) {
        self.backend = Backend::Finished;
        self.stopping = true;
        self.jobs.fail_all(&unavailable(STOPPING), &mut self.actions);
        let why = match &result {
            Ok(()) => STOPPING,
            Err(message) => message,
        };
        self.restarts.fail_all(why, &mut self.actions);
        self.actions.push(Action::Exit(result));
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
