//! The invariants. Each action is judged against the world's own books, then entered in them.

use gavel_protocol::Code;
use gavel_protocol::link::{DeviceId, JobHeader, ShedReason, ToBackend};
use gavel_protocol::status::Cause;

use super::world::{Backend, Caller, HeldJob, MAX_QUEUE, STALL, TIMEOUT, WINDOW, World};
use crate::machine::{Action, Event, MAX_FAILED_STARTS};
use crate::process::{Instruction, MIN_START_PATIENCE, ProcessEvent};
use crate::queue::{Answered, Effect, Failure};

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
        let is_exit = matches!(event, Event::Backend(ProcessEvent::Exited(_)));
        let actions = self.machine.handle(event, self.now);
        if let Some(backend) = self.backend.as_ref().filter(|backend| !backend.lost)
            && actions.iter().any(|action| matches!(action, Action::Backend(Instruction::Kill)))
        {
            let stalled = self.now - self.last_sign >= if backend.ready { STALL } else { MIN_START_PATIENCE };
            let planned = self.stopping || (self.is_checked && !self.operators.is_empty());
            self.check((is_timer && stalled) || planned, "killed a backend that did nothing wrong");
            self.lose_backend();
            // A swap may fall due at the very moment of a stall, and then the stall comes first.
            let is_stall = is_timer && self.machine.service().is_some_and(|service| service.is_lost);
            self.backend.as_mut().unwrap().was_ended_on_purpose = planned && !is_stall;
        }
        let may_go_on =
            self.failed_starts < MAX_FAILED_STARTS || !self.operators.is_empty() || self.is_checked;
        let exit = actions.iter().position(|action| matches!(action, Action::Exit(_)));
        self.check(exit.is_none_or(|index| index == actions.len() - 1), "acted after its exit");
        self.check(!is_exit || may_go_on || exit.is_some(), "did not give up");
        for action in actions {
            self.observe(action, submitted);
        }
        self.check(self.callers.len() <= MAX_QUEUE, "admitted more than the queue holds");
        let is_late = |caller: &Caller| caller.deadline <= self.now || caller.doomed;
        self.check(!self.callers.values().any(is_late), "left a caller waiting past its outcome");
        if let Some(backend) = self.backend.as_ref().filter(|backend| backend.ready && !backend.lost) {
            self.check(
                self.callers.is_empty() || !backend.jobs.is_empty(),
                "left the backend idle beside work",
            );
            let is_wanted = |(id, job): (&u64, &HeldJob)| job.is_cancelled && self.callers.contains_key(id);
            self.check(!backend.jobs.iter().any(is_wanted), "cancelled work that is still wanted");
        }
        let wakes = self.machine.next_timer();
        self.check(wakes.is_some() == self.ending.is_none(), "has no timer, so could wait for ever");
        self.check(
            self.callers.values().all(|caller| wakes <= Some(caller.deadline)),
            "would sleep past a deadline",
        );
    }

    fn observe(&mut self, action: Action, submitted: Option<u64>) {
        match action {
            Action::Check(settings) => {
                self.check(!self.operators.is_empty(), "began a check unasked");
                self.check(!self.is_checking, "began a check beside another");
                self.check(settings.check_only.is_some(), "started a second backend");
                self.is_checking = true;
            }
            Action::CancelCheck => self.check(self.is_checking, "killed nothing"),
            Action::Spawn { keeps_store, .. } => {
                self.check(self.backend.is_none(), "spawned before the last backend was reaped");
                if self.is_checked {
                    self.suspects.clear();
                }
                if !keeps_store {
                    self.stored_pin = None;
                }
                self.backend = Some(Backend { keeps_store, ..Backend::default() });
                self.last_sign = self.now;
            }
            Action::Backend(Instruction::Kill) => self.check(self.backend.is_some(), "killed nothing"),
            Action::Backend(Instruction::Send(ToBackend::Start(settings))) => {
                self.check(settings.device == self.was_ready.then_some(DeviceId::Cuda(0)), "changed device");
                self.check(settings.check_only.is_none() && !settings.accept_changes, "skipped a check");
                let is_new = settings.pin != self.good_pin;
                self.check(!is_new || self.is_checked, "loaded something unchecked");
                self.check(!is_new || settings.proven_peak.is_none(), "skipped a trial");
                let keeps_store = self.backend.as_ref().unwrap().keeps_store;
                self.check(
                    !keeps_store || settings.pin == self.stored_pin,
                    "kept other weights in the store",
                );
                self.backend.as_mut().unwrap().pin = settings.pin;
            }
            Action::Queue(Effect::Tell(ToBackend::Cancel { id })) => {
                if let Some(job) = self.backend.as_mut().and_then(|backend| backend.jobs.get_mut(&id)) {
                    job.is_cancelled = true;
                }
            }
            Action::Backend(Instruction::Send(_)) => self.backend.as_mut().unwrap().pinged = true,
            Action::Queue(Effect::Tell(_)) => {}
            Action::Queue(Effect::Run(header, _)) => self.observe_run(header),
            Action::Queue(Effect::Answer(id, result)) => {
                self.observe_answer(id, &result, submitted == Some(id))
            }
            Action::AnswerRestart(ticket, result) => {
                let waited = self.operators.remove(&ticket);
                self.check(waited, "answered an operator twice");
                self.seen.insert(if result.is_ok() { "restarted" } else { "restart-failed" }.into());
            }
            Action::AnnounceReady => self.is_checked &= self.is_checking || !self.operators.is_empty(),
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

    fn observe_run(&mut self, JobHeader { id, age, is_suspect, .. }: JobHeader) {
        self.check(self.callers.contains_key(&id), "ran work that nobody waits for");
        let backend = self.backend.as_mut().unwrap();
        let caller = self.callers.get_mut(&id).unwrap();
        let (body, deadline) = (caller.body, caller.deadline);
        caller.runs += 1;
        if caller.runs > 1 {
            self.seen.insert("replayed".into());
        }
        let is_new = backend.jobs.insert(id, HeldJob { body, ..HeldJob::default() }).is_none();
        let fits = is_new && backend.ready && !backend.lost && backend.jobs.len() <= WINDOW;
        let bytes: u64 = backend.jobs.values().map(|job| u64::from(job.body)).sum();
        let has_strikes = self.strikes_of(body) > 0;
        self.check(bytes <= self.window_bytes, "sent more bytes than the backend has room for");
        self.check(fits, "sent a job that the backend cannot take");
        self.check(self.now + (TIMEOUT - age) == deadline, "moved a job's deadline");
        self.check(
            is_suspect || !(has_strikes && self.suspects.contains(&body)),
            "let a suspect have company",
        );
        self.check(has_strikes || !is_suspect, "suspected a job that was not being worked on");
    }

    fn observe_answer(&mut self, id: u64, result: &Result<Answered, Failure>, at_the_door: bool) {
        let Some(caller) = self.callers.remove(&id) else {
            return self.check(false, "answered a caller twice");
        };
        let is_fair = match result {
            Ok(answered) => answered.outcome.input_tokens == id as usize,
            Err(Failure { shed: Some((ShedReason::Deadline, _)), .. }) => {
                self.seen.insert("shed".into());
                caller.runs > 0
            }
            Err(Failure { error, .. }) => match error.code {
                Code::DeadlineExceeded => caller.deadline <= self.now,
                // A job can lose its place in a full queue to another key's or model's.
                Code::Overloaded => self.callers.len() == MAX_QUEUE,
                Code::TooLong => u64::from(caller.body) > self.window_bytes,
                Code::Quarantined => self.strikes_of(caller.body) >= 2,
                Code::EngineUnavailable => {
                    at_the_door || caller.may_fail || self.machine.next_timer().is_none()
                }
                _ => false,
            },
        };
        self.check(is_fair, "failed a bystander, or gave it another's answer");
        self.seen.insert(
            result.as_ref().map_or_else(|failure| format!("{:?}", failure.error.code), |_| "answered".into()),
        );
    }

    #[track_caller]
    fn check(&self, holds: bool, otherwise: &str) {
        assert!(holds, "seed {}: the machine {otherwise}", self.seed);
    }
}
