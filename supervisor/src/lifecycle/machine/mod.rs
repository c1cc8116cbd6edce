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

mod view;

use std::sync::Arc;
use std::time::{Duration, Instant};

use gavel_protocol::link::{FromBackend, JobResult, Ready, Settings};
use gavel_protocol::{Code, Error};

use super::incident::{Death, Exit, Milestone, Reason};
use super::jobs::Jobs;
use super::life::{Life, News, REAP_TIMEOUT};
use super::restarts::{GRACE, Restarts};
use super::service::Service;
use super::{Action, ChildEvent, Event};

pub(super) const MAX_FAILED_STARTS: u32 = 5;
pub(super) const STOPPING: &str = "the server is stopping";

pub(super) struct Machine {
    /// Those of the last good start, which a respawn loads.
    settings: Settings,
    stall_timeout: Duration,
    backend: Backend,
    /// `None` until a backend has been ready.
    service: Option<Service>,
    stopping: bool,
    restarts: Restarts,
    jobs: Jobs,
    /// The time of the latest event.
    now: Instant,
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
            now,
            actions: Vec::new(),
        }
    }

    pub fn handle(&mut self, event: Event, now: Instant) -> Vec<Action> {
        self.now = now;
        self.jobs.expire(now, &mut self.actions);
        let is_between_passes = matches!(event, Event::Backend(ChildEvent::Frame(FromBackend::Backlog(_))));
        match event {
            Event::Submit(job) => self.jobs.admit(job, self.why_closed(), now, &mut self.actions),
            Event::Abandon(id) => self.jobs.on_hang_up(id, now, &mut self.actions),
            Event::Restart { ticket, changes } => self.restarts.request(ticket, changes),
            Event::CallOff(ticket) => self.restarts.call_off(ticket, now, &mut self.actions),
            Event::Stop => self.stopping = true,
            Event::StopNow => {
                self.stopping = true;
                self.jobs.fail_all(&unavailable(STOPPING), &mut self.actions);
            }
            Event::Backend(ChildEvent::Exited(exit)) => self.on_exit(exit, now),
            Event::Backend(event) => self.tell(|life| life.on_event(event, now), now),
            Event::Checker(event) => self.tell_checker(Some(event), now),
            Event::Timer => {
                self.tell(|life| life.on_timer(now), now);
                self.tell_checker(None, now);
            }
        }
        self.advance(is_between_passes, now);
        std::mem::take(&mut self.actions)
    }

    /// When the machine next needs [`Event::Timer`].
    pub fn next_timer(&self) -> Option<Instant> {
        let for_backend = match &self.backend {
            Backend::Absent { until } => Some(*until),
            Backend::Present(life) => Some(life.deadline()),
            Backend::Finished => None,
        };
        let for_checker = self.restarts.checker().map(Life::deadline);
        let grace_ends = self.restarts.checked_at().map(|at| at + GRACE).filter(|&end| self.now < end);
        [for_backend, for_checker, grace_ends, self.jobs.next_deadline()].into_iter().flatten().min()
    }

    /// Gives the number of quarantines that this lifts.
    pub fn acquit_all(&mut self, now: Instant) -> usize {
        self.jobs.acquit_all(now)
    }

    /// Takes whichever step the present state allows.
    fn advance(&mut self, is_between_passes: bool, now: Instant) {
        if self.stopping {
            self.restarts.fail_coming(STOPPING, now, &mut self.actions);
        }
        if let Some(service) = &self.service {
            let check = service.check_of_successor();
            self.restarts.begin(&self.settings, check, self.stall_timeout, now, &mut self.actions);
        }
        let is_drained = self.stopping && self.jobs.callers() == 0;
        if self.is_time_to_swap(is_between_passes, now) {
            self.restarts.swap();
            self.jobs.acquit_all(now);
            self.end_backend(Reason::Operator, now);
        }
        match &mut self.backend {
            Backend::Absent { .. } if is_drained => self.finish(Ok(())),
            Backend::Absent { until } if *until <= now || self.restarts.has_swapped() => self.spawn(now),
            Backend::Present(_) if is_drained => self.end_backend(Reason::Stopping, now),
            Backend::Present(life) if life.is_serving() => {
                life.set_busy(self.jobs.running() > 0, now);
                self.jobs.dispatch(now, &mut self.actions);
                life.set_busy(self.jobs.running() > 0, now);
            }
            _ => {}
        }
    }

    /// Until then the old backend goes on taking work.
    fn is_time_to_swap(&self, is_between_passes: bool, now: Instant) -> bool {
        let (Some(checked_at), Some(service)) = (self.restarts.checked_at(), &self.service) else {
            return false;
        };
        if !self.backend_is_serving() {
            return matches!(self.backend, Backend::Absent { .. });
        }
        if now < checked_at + GRACE && self.jobs.has_running_since(checked_at) {
            return false;
        }
        // The pass under way may be about to answer someone, who would otherwise wait for it twice.
        if now < checked_at + 2 * GRACE && self.jobs.running() > 0 && !is_between_passes {
            return false;
        }
        // After one timeout, only jobs that came later than the restart are left to wait for.
        now >= checked_at + self.jobs.timeout() || !self.jobs.cannot_afford_replay(service.start_time, now)
    }

    fn spawn(&mut self, now: Instant) {
        debug_assert!(matches!(self.backend, Backend::Absent { .. }), "the last backend has been reaped");
        debug_assert_eq!(self.jobs.running(), 0, "no job is left in a backend that has gone");
        let mut settings = self.restarts.settings().unwrap_or(&self.settings).clone();
        let mut keeps_store = false;
        if let Some(service) = &mut self.service {
            let is_proven = settings.loads_as(&self.settings) && service.is_trusted();
            settings.proven_peak = is_proven.then_some(service.proven_peak);
            service.has_store &= is_proven;
            keeps_store = service.has_store;
        }
        // Huge pages round the heap by chance, and under a cap every start must make the same plan.
        let huge_pages = settings.memory_cap.is_none();
        self.backend = Backend::Present(Life::new(settings, self.stall_timeout, now));
        self.actions.push(Action::Spawn { keeps_store, huge_pages });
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
            Some(News::Ready { ready, fetch_time }) => self.on_ready(*ready, age, fetch_time, now),
            Some(News::Begun(id)) => self.on_begun(id, now),
            Some(News::Backlog(backlog)) => self.jobs.on_backlog(&backlog, now, &mut self.actions),
            Some(News::Pass(pass)) => {
                self.service_mut().memory = pass.memory;
                self.jobs.on_pass(&pass, now);
            }
            Some(News::Memory(memory)) => self.service_mut().memory = memory,
            Some(News::Done { id, result }) => self.on_done(id, result, now),
            // Blame waits for the exit, which tells whether the backend failed or was killed.
            Some(News::Lost) => self.service_mut().is_lost = true,
            Some(News::Unreapable) => self.finish(Err(format!(
                "the backend is still there {} after SIGKILL, so it is stuck in the kernel; check the device's \
                 driver and the model's file system, or reboot",
                humantime::format_duration(REAP_TIMEOUT)
            ))),
        }
    }

    fn tell_checker(&mut self, event: Option<ChildEvent>, now: Instant) {
        let service = self.service.as_ref().filter(|_| self.backend_is_serving());
        let serving = service.map(|service| service.ready.main().model.as_str());
        self.restarts.on_checker(event, serving, now, &mut self.actions);
    }

    fn service_mut(&mut self) -> &mut Service {
        self.service.as_mut().expect("a backend has been ready")
    }

    fn on_ready(&mut self, ready: Ready, start_time: Duration, fetch_time: Duration, now: Instant) {
        let ready = Arc::new(ready);
        let mut loads_as_before = true;
        if let Some(tried) = self.restarts.settings() {
            loads_as_before = tried.loads_as(&self.settings);
            self.settings.clone_from(tried);
        }
        self.settings.pin = Some(ready.pin.clone());
        self.settings.device = Some(ready.device);
        self.actions.push(Action::AnnounceReady);
        self.restarts.start_succeeded(&ready.main().model, &mut self.actions);
        self.jobs.backend_ready(ready.clone(), now, &mut self.actions);
        let last = self.service.as_ref();
        let proven = last.filter(|last| loads_as_before && last.ready.pin == ready.pin && last.is_trusted());
        self.service = Some(Service {
            memory: ready.memory,
            proven_peak: proven.map_or(ready.memory.peak, |last| last.proven_peak),
            ready,
            start_time,
            respawn_time: start_time.saturating_sub(fetch_time),
            has_store: true,
            is_lost: false,
            failed_starts: 0,
            // Getting ready does not clear these, or a backend that dies at its first job would never back off.
            setbacks: last.map_or(0, |last| last.setbacks),
        });
    }

    fn on_begun(&mut self, id: u64, now: Instant) {
        if !self.jobs.on_begun(id) {
            self.on_unknown_job("began", id, now);
        }
    }

    fn on_done(&mut self, id: u64, result: JobResult, now: Instant) {
        let is_answer = matches!(result, JobResult::Answered { .. });
        if !self.jobs.on_done(id, result, now, &mut self.actions) {
            self.on_unknown_job("answered", id, now);
        } else if is_answer {
            self.service_mut().setbacks = 0;
        }
    }

    fn on_unknown_job(&mut self, verb: &str, id: u64, now: Instant) {
        self.end_backend(
            Reason::Protocol(format!("the backend {verb} job {id}, which is not in flight")),
            now,
        );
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
        let was_planned = death.reason.is_planned();
        let was_ready = death.reached == Milestone::Ready;
        if was_planned {
            self.jobs.recall();
        } else if was_ready {
            self.jobs.backend_died(death.origin(), now, &mut self.actions);
        }
        if death.reason == Reason::Stopping {
            return;
        }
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
        if was_planned || self.restarts.has_swapped() {
            return;
        }
        if service.failed_starts >= MAX_FAILED_STARTS && !self.restarts.is_coming() {
            let count = service.failed_starts;
            return self.finish(Err(format!("{count} starts in a row never got ready; the last: {message}")));
        }
        self.backend = Backend::Absent { until: now + service.backoff() };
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
        self.restarts.fail_all(why, self.now, &mut self.actions);
        self.actions.push(Action::Exit(result));
    }
}

fn unavailable(message: &str) -> Error {
    Error::new(Code::EngineUnavailable, message)
}
