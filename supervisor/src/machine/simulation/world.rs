//! Plays callers, an operator and a backend that does anything at any moment, and keeps books of its own.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use gavel_protocol::link::{
    self, FatalCause, FromBackend, JobResult, Memory, Phase, Pin, Progress, Settings, Shed, ShedReason,
};
use gavel_protocol::{Code, Error, Outcome};
use proptest::prelude::Rng;
use proptest::test_runner::TestRng;

use super::{hello, ready, seeded};
use crate::machine::{Changes, Event, Machine};
use crate::process::{Exit, ProcessEvent};
use crate::queue::{Job, Queue, STRIKE_LIFETIME};

pub(super) const WINDOW: usize = 4;
/// A body's line is as many bytes long as its number. Each backend has room for one of these totals.
pub(super) const WINDOW_BYTES: [u64; 3] = [4, 9, u64::MAX];
pub(super) const MAX_QUEUE: usize = 6;
pub(super) const STALL: Duration = Duration::from_secs(3);
pub(super) const TIMEOUT: Duration = Duration::from_secs(20);

pub(super) struct World {
    pub seed: u64,
    pub rng: TestRng,
    pub now: Instant,
    pub machine: Machine,
    pub backend: Option<Backend>,
    /// When the backend was spawned, or last sent a frame that counts as a sign of life.
    pub last_sign: Instant,
    pub is_checking: bool,
    /// A check has passed, and what it found may have yet to be started.
    pub is_checked: bool,
    /// That of the last backend that got ready.
    pub good_pin: Option<Pin>,
    /// What the weight store holds.
    pub stored_pin: Option<Pin>,
    /// Those that still wait for an answer.
    pub callers: BTreeMap<u64, Caller>,
    pub operators: BTreeSet<u64>,
    pub last_id: u64,
    /// How many backends died after beginning each body, and when that lapses.
    pub strikes: HashMap<u8, (u32, Instant)>,
    /// The bodies with a strike that no restart may have cleared.
    pub suspects: BTreeSet<u8>,
    pub failed_starts: u32,
    pub was_ready: bool,
    /// That of the last backend that got ready.
    pub window_bytes: u64,
    pub stopping: bool,
    pub ending: Option<Result<(), String>>,
    pub seen: BTreeSet<String>,
}

pub(super) struct Caller {
    pub body: u8,
    pub deadline: Instant,
    pub runs: u32,
    /// The backend died with only this job begun.
    pub may_fail: bool,
    /// There was no other job at all.
    pub doomed: bool,
}

#[derive(Default)]
pub(super) struct Backend {
    pub pin: Option<Pin>,
    pub keeps_store: bool,
    pub was_ended_on_purpose: bool,
    pub greeted: bool,
    pub ready: bool,
    /// It has misbehaved, hung up or been killed, so that only its exit is left.
    pub lost: bool,
    pub pinged: bool,
    pub jobs: BTreeMap<u64, HeldJob>,
}

#[derive(Default)]
pub(super) struct HeldJob {
    pub body: u8,
    pub is_in_planner: bool,
    pub is_planned: bool,
    pub is_in_pass: bool,
    pub is_cancelled: bool,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let now = Instant::now();
        let mut world = Self {
            seed,
            rng: seeded(seed),
            now,
            machine: Machine::new(Settings::default(), STALL, Queue::new(MAX_QUEUE, TIMEOUT), now),
            backend: None,
            last_sign: now,
            is_checking: false,
            is_checked: false,
            good_pin: None,
            stored_pin: None,
            suspects: BTreeSet::new(),
            callers: BTreeMap::new(),
            operators: BTreeSet::new(),
            last_id: 0,
            strikes: HashMap::new(),
            failed_starts: 0,
            was_ready: false,
            window_bytes: u64::MAX,
            stopping: false,
            ending: None,
            seen: BTreeSet::new(),
        };
        world.next_timer();
        world
    }

    pub fn random_step(&mut self, faults: u32) {
        if self.ending.is_some() {
            return;
        }
        // Most first starts are spared, since their failure ends the schedule.
        let faults = if self.was_ready { faults } else { faults / 8 };
        match self.rng.random_range(0..100 + faults) {
            0..25 => {
                let body = self.rng.random_range(0..6);
                self.submit(body);
            }
            25..72 => self.backend_step(),
            72..76 => self.end_check(),
            76..80 => self.begin_pass(),
            80..84 => {
                let id = self.last_id.saturating_sub(self.rng.random_range(0..5));
                self.callers.remove(&id);
                let was_operator = self.operators.remove(&id);
                self.tell(if was_operator {
                    Event::CallOff(id)
                } else {
                    Event::Withdraw { id, hung_up: true }
                });
            }
            84..97 => {
                let seconds = self.rng.random_range(0..12);
                for _ in 0..seconds {
                    self.work_for(Duration::from_secs(1));
                }
            }
            97..99 => {
                self.last_id += 1;
                self.operators.insert(self.last_id);
                let models = vec!["other".into(); self.rng.random_range(0..2)];
                self.tell(Event::Restart {
                    ticket: self.last_id,
                    changes: Changes { models, ..Changes::default() },
                });
            }
            99 if self.rng.random_ratio(1, 4) => self.stop(),
            99 => self.tell(Event::Timer),
            _ => self.fault(),
        }
    }

    fn fault(&mut self) {
        let event = match self.rng.random_range(0..7) {
            _ if self.backend.is_none() => return self.next_timer(),
            0 | 1 => return self.exit(),
            2 => {
                for _ in 0..3 {
                    self.next_timer();
                }
                return;
            }
            3 => ProcessEvent::Garbled("garbage".into()),
            4 => ProcessEvent::LinkClosed,
            5 => ProcessEvent::Frame(FromBackend::Fatal {
                cause: FatalCause::OutOfMemory,
                message: "fatal".into(),
            }),
            _ => ProcessEvent::Frame(FromBackend::Done { id: u64::MAX, result: JobResult::Cancelled {} }),
        };
        self.lose_backend();
        self.tell(Event::Backend(event));
    }

    pub fn submit(&mut self, body: u8) {
        self.last_id += 1;
        self.callers.insert(
            self.last_id,
            Caller { body, deadline: self.now + TIMEOUT, runs: 0, may_fail: false, doomed: false },
        );
        let line = vec![0; body.into()].into();
        self.tell(Event::Submit(Job {
            id: self.last_id,
            owner: [body % 2; 32],
            model: body.is_multiple_of(3).then(|| super::OTHER_MODEL.into()),
            line,
            content: [body; 32],
        }));
    }

    fn stop(&mut self) {
        self.stopping = true;
        self.tell(Event::Stop);
    }

    /// The next thing that a well-behaved backend does.
    pub fn backend_step(&mut self) {
        let Some(backend) = &mut self.backend else { return };
        let frame = if backend.lost {
            return self.exit();
        } else if !backend.greeted {
            backend.greeted = true;
            hello()
        } else if !backend.ready {
            backend.ready = true;
            self.was_ready = true;
            self.failed_starts = 0;
            self.window_bytes = WINDOW_BYTES[self.rng.random_range(0..WINDOW_BYTES.len())];
            let pin = backend.pin.clone().unwrap_or_default();
            self.good_pin = Some(pin.clone());
            self.stored_pin = Some(pin.clone());
            FromBackend::Ready(Box::new(ready(WINDOW, self.window_bytes, pin)))
        } else if backend.pinged {
            backend.pinged = false;
            FromBackend::Pong { memory: Memory::default() }
        } else {
            let Some(&id) = backend.jobs.keys().nth(self.rng.random_range(0..backend.jobs.len().max(1)))
            else {
                return;
            };
            let job = backend.jobs.get_mut(&id).unwrap();
            if !job.is_planned && !std::mem::replace(&mut job.is_in_planner, true) {
                return self.say(FromBackend::Planning { id });
            }
            let HeldJob { body, is_cancelled, .. } = backend.jobs.remove(&id).unwrap();
            let result = if is_cancelled && self.rng.random() {
                JobResult::Cancelled {}
            } else if self.rng.random_ratio(1, 20) {
                let error = Error::new(Code::Overloaded, "busy");
                JobResult::Shed(Shed { reason: ShedReason::Deadline, error, retry_after: Duration::ZERO })
            } else {
                self.strikes.remove(&body);
                let outcome = Outcome { distributions: Vec::new(), input_tokens: id as usize };
                JobResult::Answered {
                    outcome,
                    effort: link::Effort::default(),
                    extras: link::Extras::default(),
                }
            };
            FromBackend::Done { id, result }
        };
        self.say(frame);
    }

    /// A check that is under way passes or fails.
    fn end_check(&mut self) {
        if std::mem::take(&mut self.is_checking) {
            let passes = self.rng.random_ratio(3, 4);
            self.is_checked |= passes;
            let pin = Pin(self.rng.random_range(0..2).into());
            self.tell(Event::Checked(if passes { Ok(pin) } else { Err("failed".into()) }));
        }
    }

    /// The planners let go of their jobs, and a pass begins with some of those that are planned.
    fn begin_pass(&mut self) {
        let Some(backend) = self.backend.as_mut().filter(|backend| backend.ready && !backend.lost) else {
            return;
        };
        let mut frames = Vec::new();
        let mut in_pass = Vec::new();
        for (&id, job) in &mut backend.jobs {
            if std::mem::take(&mut job.is_in_planner) {
                job.is_planned = true;
                frames.push(FromBackend::Planned { id });
            }
            job.is_in_pass = job.is_planned && self.rng.random();
            in_pass.extend(job.is_in_pass.then_some(id));
        }
        for frame in frames.into_iter().chain([FromBackend::Computing(in_pass)]) {
            self.say(frame);
        }
    }

    pub fn spend_on(&mut self, phase: Phase, seconds: u32) {
        for _ in 0..seconds {
            self.say(FromBackend::Progress(Progress { phase, file: None, pass: None }));
            self.now += Duration::from_secs(1);
        }
    }

    /// Time passes while the backend is slow but alive.
    fn work_for(&mut self, time: Duration) {
        match &self.backend {
            Some(Backend { greeted: true, lost: false, pinged: false, ready, jobs, .. })
                if !ready || !jobs.is_empty() =>
            {
                self.say(FromBackend::Progress(Progress { phase: Phase::Loading, file: None, pass: None }));
            }
            _ => self.backend_step(),
        }
        let until = self.now + time;
        while self.ending.is_none() && self.machine.next_timer().is_some_and(|due| due <= until) {
            self.next_timer();
        }
        self.now = until;
    }

    pub fn start_backend(&mut self) {
        while !self.backend.as_ref().is_some_and(|backend| backend.ready) {
            self.work_for(Duration::ZERO);
            if self.backend.is_some() { self.backend_step() } else { self.next_timer() }
        }
    }

    /// With no more faults, everything admitted must end and the server must exit.
    pub fn wind_down(&mut self) {
        self.stop();
        for _ in 0..100 {
            self.work_for(Duration::from_secs(1));
            self.backend_step();
            self.end_check();
        }
        assert!(self.ending.is_some(), "seed {}: never exited", self.seed);
    }

    pub fn next_timer(&mut self) {
        if let Some(due) = self.machine.next_timer() {
            self.now = self.now.max(due);
            self.tell(Event::Timer);
        }
    }

    fn say(&mut self, frame: FromBackend) {
        if matches!(
            frame,
            FromBackend::Hello { .. }
                | FromBackend::Ready(_)
                | FromBackend::Progress(_)
                | FromBackend::Pong { .. }
        ) {
            self.last_sign = self.now;
        }
        self.tell(Event::Backend(ProcessEvent::Frame(frame)));
    }

    pub fn exit(&mut self) {
        let backend = self.backend.take().unwrap();
        self.failed_starts += u32::from(!backend.ready);
        let held = backend.jobs.len();
        let mut begun = backend.jobs;
        begun.retain(|_, job| (job.is_in_planner || job.is_in_pass) && !backend.was_ended_on_purpose);
        for body in begun.values().map(|job| job.body).collect::<BTreeSet<_>>() {
            self.strikes.insert(body, (self.strikes_of(body) + 1, self.now + STRIKE_LIFETIME));
            self.suspects.insert(body);
        }
        let is_only_caller = self.callers.len() == 1 && held == 1;
        for (_, caller) in self.callers.iter_mut().filter(|(id, _)| begun.contains_key(id)) {
            caller.may_fail = begun.len() == 1;
            caller.doomed = is_only_caller;
        }
        self.tell(Event::Backend(ProcessEvent::Exited(Exit::default())));
    }

    pub fn lose_backend(&mut self) {
        if let Some(backend) = &mut self.backend {
            backend.lost = true;
        }
    }
}
