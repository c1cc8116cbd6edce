//! The policy over the backend's lives: when to start one, when to end one, and when to give up.
//!
//! ```text
//! Absent ──spawn──▶ Present
//!    ▲                    │
//!    └───────reaped───────┘
//! ```
//!
//! Only `Absent` spawns and only a reaping leads there, so at most one backend exists. Like a [`Process`], the
//! machine has no I/O and no clock of its own.

mod event;
mod restarts;
mod service;
#[cfg(test)]
mod simulation;
mod view;

use std::sync::Arc;
use std::time::{Duration, Instant};

use gavel_protocol::link::{FromBackend, JobResult, PassReport, Progress, Ready, Settings};
use gavel_protocol::{Code, Error};

use crate::process::{Death, Milestone, Process, ProcessEvent, REAP_TIMEOUT, Reason, Update};
use crate::queue::{Origin, Queue, UnknownJob};
pub(crate) use event::{Action, Event};
pub(crate) use restarts::Changes;
use restarts::{GRACE, Restarts};
use service::Service;

/// With the backoff these take about eight seconds. A fault that lasts longer is for systemd or Kubernetes.
const MAX_FAILED_STARTS: u32 = 5;
pub(crate) const LOADING: &str = "the model is still loading; retry";
pub(crate) const STOPPING: &str = "the server is stopping";

pub(crate) struct Machine {
    /// Those of the last good start, which a respawn loads.
    settings: Settings,
    stall_timeout: Duration,
    backend: Backend,
    /// `None` until a backend has been ready.
    service: Option<Service>,
    stopping: bool,
    restarts: Restarts,
    queue: Queue,
    /// The time of the latest event.
    now: Instant,
    actions: Vec<Action>,
}

enum Backend {
    /// The next one is spawned at `until`, or sooner for an operator.
    Absent {
        until: Instant,
    },
    Present(Process),
    /// The server is exiting.
    Finished,
}

impl Machine {
    /// The first backend is spawned at the first event.
    pub fn new(settings: Settings, stall_timeout: Duration, queue: Queue, now: Instant) -> Self {
        Self {
            settings,
            stall_timeout,
            backend: Backend::Absent { until: now },
            service: None,
            stopping: false,
            restarts: Restarts::default(),
            queue,
            now,
            actions: Vec::new(),
        }
    }

    pub fn handle(&mut self, event: Event, now: Instant) -> Vec<Action> {
        self.now = now;
        self.queue.expire(now);
        let is_between_passes = matches!(event, Event::Backend(ProcessEvent::Frame(FromBackend::Backlog(_))));
        match event {
            Event::Submit(job) => self.queue.admit(job, self.why_closed(), now),
            Event::Withdraw { id, hung_up } => self.queue.withdraw(id, hung_up, now),
            Event::Restart { ticket, changes } => self.restarts.request(ticket, changes),
            Event::CallOff(ticket) => self.restarts.call_off(ticket, &mut self.actions),
            Event::Stop => self.stopping = true,
            Event::StopNow => {
                self.stopping = true;
                self.queue.fail_all(&unavailable(STOPPING));
            }
            Event::Backend(event) => self.tell(|process| process.on_event(event, now), now),
            Event::Checked(result) => {
                let service = self.service.as_ref().filter(|_| self.backend_is_serving());
                let serving = service.map(|service| service.ready.main().model.as_str());
                self.restarts.end_check(result, serving, now, &mut self.actions);
            }
            Event::Timer => self.tell(|process| process.on_timer(now), now),
        }
        self.advance(is_between_passes, now);
        // The queue's effects go first: those for a backend that has just gone must not reach its successor.
        self.queue.take_effects().into_iter().map(Action::Queue).chain(self.actions.drain(..)).collect()
    }

    /// When the machine next needs [`Event::Timer`].
    pub fn next_timer(&self) -> Option<Instant> {
        let for_backend = match &self.backend {
            Backend::Absent { until } => Some(*until),
            Backend::Present(process) => Some(process.deadline()),
            Backend::Finished => None,
        };
        let grace_ends = self.restarts.checked_at().map(|at| at + GRACE).filter(|&end| self.now < end);
        [for_backend, grace_ends, self.queue.next_deadline()].into_iter().flatten().min()
    }

    /// Clears every strike, and gives the number of quarantines that this lifts.
    pub fn clear_blame(&mut self, now: Instant) -> usize {
        self.queue.clear_blame(now)
    }

    /// Takes whichever step the present state allows.
    fn advance(&mut self, is_between_passes: bool, now: Instant) {
        if self.stopping {
            self.restarts.fail_coming(STOPPING, &mut self.actions);
        }
        if let Some(service) = &self.service {
            self.restarts.begin(&self.settings, service.check_of_successor(), &mut self.actions);
        }
        let is_drained = self.stopping && self.queue.callers() == 0;
        if self.is_time_to_swap(is_between_passes, now) {
            self.restarts.swap();
            self.queue.clear_blame(now);
            self.end_backend(Reason::Operator, now);
        }
        match &mut self.backend {
            Backend::Absent { .. } if is_drained => self.finish(Ok(())),
            Backend::Absent { until } if *until <= now || self.restarts.has_swapped() => self.spawn(now),
            Backend::Present(_) if is_drained => self.end_backend(Reason::Stopping, now),
            Backend::Present(process) if process.is_serving() => {
                process.set_busy(self.queue.has_jobs_in_backend(), now);
                self.queue.dispatch(now);
                process.set_busy(self.queue.has_jobs_in_backend(), now);
            }
            _ => {}
        }
    }

    /// Whether a checked restart should replace the backend now. Until then the old one goes on taking work.
    fn is_time_to_swap(&self, is_between_passes: bool, now: Instant) -> bool {
        let (Some(checked_at), Some(service)) = (self.restarts.checked_at(), &self.service) else {
            return false;
        };
        if !self.backend_is_serving() {
            return matches!(self.backend, Backend::Absent { .. });
        }
        if now < checked_at + GRACE && self.queue.holds_job_sent_by(checked_at) {
            return false;
        }
        // The pass under way may be about to answer someone, who would otherwise wait for it twice.
        if now < checked_at + 2 * GRACE && self.queue.has_jobs_in_backend() && !is_between_passes {
            return false;
        }
        // After one timeout, only jobs that came later than the restart are left to wait for.
        now >= checked_at + self.queue.timeout() || !self.queue.cannot_afford_replay(service.start_time, now)
    }

    fn spawn(&mut self, now: Instant) {
        debug_assert!(matches!(self.backend, Backend::Absent { .. }), "the last backend has been reaped");
        debug_assert!(!self.queue.has_jobs_in_backend(), "no job is left in a backend that has gone");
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
        self.backend = Backend::Present(Process::new(settings, self.stall_timeout, now));
        self.actions.push(Action::Spawn { keeps_store, huge_pages });
    }

    fn end_backend(&mut self, reason: Reason, now: Instant) {
        self.tell(|process| process.end(reason, now), now);
    }

    /// Tells the backend's [`Process`] something, passes its instructions on, and acts on its update.
    fn tell(&mut self, telling: impl FnOnce(&mut Process) -> Option<Update>, now: Instant) {
        let Backend::Present(process) = &mut self.backend else { return };
        let update = telling(process);
        let age = process.age(now);
        self.actions.extend(process.take_instructions().into_iter().map(Action::Backend));
        match update {
            None => {}
            Some(Update::Ready { ready, fetch_time }) => self.on_ready(*ready, age, fetch_time, now),
            Some(Update::Report(frame)) => self.on_report(frame, now),
            Some(Update::Died(death)) => self.on_death(death, now),
            // Blame waits for the exit, which tells whether the backend failed or was killed.
            Some(Update::Lost) => self.service_mut().is_lost = true,
            Some(Update::Unreapable) => self.finish(Err(format!(
                "the backend is still there {} after SIGKILL, so it is stuck in the kernel; check the device's \
                 driver and the model's file system, or reboot",
                humantime::format_duration(REAP_TIMEOUT)
            ))),
        }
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
        self.queue.backend_ready(ready.clone(), now);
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

    fn on_report(&mut self, frame: FromBackend, now: Instant) {
        let is_answer = matches!(frame, FromBackend::Done { result: JobResult::Answered { .. }, .. });
        if let FromBackend::Pong { memory }
        | FromBackend::Progress(Progress { pass: Some(PassReport { memory, .. }), .. }) = frame
        {
            self.service_mut().memory = memory;
        }
        if let Err(UnknownJob(id)) = self.queue.on_report(frame, now) {
            let problem = format!("the backend named job {id}, which is not in flight");
            self.end_backend(Reason::Protocol(problem), now);
        } else if is_answer {
            self.service_mut().setbacks = 0;
        }
    }

    /// Decides whether the next backend starts at once, after a wait, or never.
    fn on_death(&mut self, death: Death, now: Instant) {
        self.backend = Backend::Absent { until: now };
        if let Some(service) = &mut self.service {
            service.memory.used = 0;
        }
        let was_planned = death.reason.is_planned();
        let was_ready = death.reached == Milestone::Ready;
        if was_planned {
            self.queue.recall();
        } else if was_ready {
            let origin = if death.came_from_outside() { Origin::Outside } else { Origin::Inside };
            self.queue.backend_died(origin, now);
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
        self.queue.fail_all(&unavailable(STOPPING));
        self.restarts.fail_all(result.as_ref().err().map_or(STOPPING, String::as_str), &mut self.actions);
        self.actions.push(Action::Exit(result));
    }
}

fn unavailable(message: &str) -> Error {
    Error::new(Code::EngineUnavailable, message)
}
