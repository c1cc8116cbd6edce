//! The invariants. Each action is judged against the world's own books, then entered in them.

use std::collections::BTreeMap;

use gavel_protocol::link::{DeviceId, ToBackend};
use gavel_protocol::{Code, Error, Outcome};

use super::{Backend, Caller, MAX_QUEUE, STALL, WINDOW, World};
use crate::lifecycle::life::MIN_START_PATIENCE;
use crate::lifecycle::machine::MAX_FAILED_STARTS;
use crate::lifecycle::{Action, Cause, Event, Order};

impl World {
    pub(super) fn strikes_of(&self, body: u8) -> u32 {
        self.strikes.get(&body).filter(|(_, lapses)| self.now < *lapses).map_or(0, |(count, _)| *count)
    }

    /// Gives the machine an event, and judges what it does.
    pub(super) fn tell(&mut self, event: Event) {
        if self.ending.is_some() {
            return;
        }
        let submitted = if let Event::Submit(job) = &event { Some(job.id) } else { None };
        let is_timer = matches!(event, Event::Timer);
        let actions = self.machine.handle(event, self.now);
        if let Some(backend) = self.backend.as_ref().filter(|backend| !backend.lost)
            && actions.iter().any(|action| matches!(action, Action::Backend(Order::Kill)))
        {
            let stalled =
                self.now - backend.last_sign >= if backend.ready { STALL } else { MIN_START_PATIENCE };
            let planned = self.stopping || (!self.operators.is_empty() && backend.jobs.is_empty());
            self.check((is_timer && stalled) || planned, "killed a backend that did nothing wrong");
            self.lose_backend();
        }
        let exit = actions.iter().position(|action| matches!(action, Action::Exit(_)));
        self.check(exit.is_none_or(|index| index == actions.len() - 1), "acted after its exit");
        for action in actions {
            self.observe(action, submitted);
        }
        self.check(self.callers.len() <= MAX_QUEUE, "admitted more than the queue holds");
        let is_late = |caller: &Caller| caller.deadline <= self.now || caller.doomed;
        self.check(!self.callers.values().any(is_late), "left a caller waiting past its outcome");
        let wakes = self.machine.next_timer();
        self.check(wakes.is_some() == self.ending.is_none(), "has no timer, so could wait for ever");
        self.check(
            self.callers.values().all(|caller| wakes <= Some(caller.deadline)),
            "would sleep past a deadline",
        );
    }

    fn observe(&mut self, action: Action, submitted: Option<u64>) {
        match action {
            Action::Spawn => {
                self.check(self.backend.is_none(), "spawned before the last backend was reaped");
                let by_operator = !self.operators.is_empty();
                self.check(self.failed_starts < MAX_FAILED_STARTS || by_operator, "did not give up");
                if by_operator {
                    self.strikes.clear();
                }
                self.backend = Some(Backend {
                    greeted: false,
                    ready: false,
                    lost: false,
                    pinged: false,
                    last_sign: self.now,
                    jobs: BTreeMap::new(),
                });
            }
            Action::Backend(Order::Kill) => self.check(self.backend.is_some(), "killed nothing"),
            Action::Backend(Order::Send(ToBackend::Start(settings))) => {
                let is_swap = settings.pin.is_none() && self.was_ready;
                self.check(settings.device == self.was_ready.then_some(DeviceId::Cuda(0)), "changed device");
                self.check(!(is_swap && settings.models.is_empty()), "forgot the pin");
                let is_new = is_swap || settings.accept_changes;
                self.check(!is_new || !self.operators.is_empty(), "loaded something new unasked");
            }
            Action::Backend(Order::Send(ToBackend::Cancel { id })) => {
                if let Some((_, cancelled)) =
                    self.backend.as_mut().and_then(|backend| backend.jobs.get_mut(&id))
                {
                    *cancelled = true;
                }
                let is_wanted = self.callers.get(&id).is_some_and(|caller| self.now < caller.deadline);
                self.check(!is_wanted, "cancelled work that is still wanted");
            }
            Action::Backend(Order::Send(_)) => self.backend.as_mut().unwrap().pinged = true,
            Action::Run { job, .. } => self.observe_run(job.id),
            Action::Answer(id, result) => self.observe_answer(id, &result, submitted == Some(id)),
            Action::AnswerRestart(ticket, result) => {
                let waited = self.operators.remove(&ticket);
                self.check(waited, "answered an operator twice");
                self.seen.insert(if result.is_ok() { "restarted" } else { "restart-failed" }.into());
            }
            Action::AnnounceReady => {}
            Action::Record(incident) => {
                self.check((incident.cause == Cause::FailedStart) == (self.failed_starts > 0), "wrong cause");
                self.seen.insert(format!("{:?}", incident.cause));
            }
            Action::Exit(result) => {
                self.check(self.callers.is_empty() && self.operators.is_empty(), "left someone unanswered");
                let gave_up =
                    !self.was_ready || self.failed_starts >= MAX_FAILED_STARTS || self.backend.is_some();
                self.check(
                    if result.is_ok() { self.stopping && self.backend.is_none() } else { gave_up },
                    "exited",
                );
                self.seen.insert(if result.is_ok() { "stopped" } else { "gave-up" }.into());
                self.ending = Some(result);
            }
        }
    }

    fn observe_run(&mut self, id: u64) {
        self.check(self.callers.contains_key(&id), "ran work that nobody waits for");
        let backend = self.backend.as_mut().unwrap();
        let caller = self.callers.get_mut(&id).unwrap();
        caller.runs += 1;
        if caller.runs > 1 {
            self.seen.insert("replayed".into());
        }
        let is_new = backend.jobs.insert(id, (caller.body, false)).is_none();
        let fits = is_new && backend.ready && !backend.lost && backend.jobs.len() <= WINDOW;
        let runs = caller.runs;
        let bodies: Vec<_> = backend.jobs.values().map(|(body, _)| *body).collect();
        let bytes: u64 = bodies.iter().copied().map(u64::from).sum();
        let most_strikes = bodies.iter().map(|&body| self.strikes_of(body)).max().unwrap_or(0);
        self.check(bytes <= self.window_bytes, "sent more bytes than the backend has room for");
        self.check(fits, "sent a job that the backend cannot take");
        self.check(bodies.len() == 1 || (most_strikes == 0 && runs == 1), "ran a suspect in company");
        self.check(most_strikes < 2 && runs <= 2, "ran a body that has killed twice");
    }

    fn observe_answer(&mut self, id: u64, result: &Result<Outcome, Error>, at_the_door: bool) {
        let Some(caller) = self.callers.remove(&id) else {
            return self.check(false, "answered a caller twice");
        };
        let is_fair = match result {
            Ok(outcome) => outcome.input_tokens == id as usize,
            Err(error) => match error.code {
                Code::DeadlineExceeded => caller.deadline <= self.now,
                Code::Overloaded => at_the_door && self.callers.len() == MAX_QUEUE,
                Code::TooLong => u64::from(caller.body) > self.window_bytes,
                Code::Quarantined => self.strikes_of(caller.body) >= 2,
                Code::EngineUnavailable => {
                    at_the_door || caller.doomed || self.machine.next_timer().is_none()
                }
                _ => false,
            },
        };
        self.check(is_fair, "failed a bystander, or gave it another's answer");
        self.seen
            .insert(result.as_ref().map_or_else(|error| format!("{:?}", error.code), |_| "answered".into()));
    }

    #[track_caller]
    fn check(&self, holds: bool, otherwise: &str) {
        assert!(holds, "seed {}: the machine {otherwise}", self.seed);
    }
}
