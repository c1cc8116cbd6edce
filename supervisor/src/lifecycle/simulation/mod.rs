//! The machine in simulated time: seeded random schedules, with the invariants checked at every step.
//!
//! The world plays callers, an operator and a backend that does anything at any moment. It keeps its own
//! books, by which [`referee`] judges the machine.

mod referee;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use gavel_protocol::Outcome;
use gavel_protocol::link::{
    self, DeviceId, FatalCause, FromBackend, JobResult, Memory, Phase, Pin, Progress, Ready, Settings,
};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::blame::STRIKE_LIFETIME;
use super::incident::Exit;
use super::jobs::Jobs;
use super::life::REAP_TIMEOUT;
use super::machine::Machine;
use super::{ChildEvent, Event, Job};

const SCHEDULES: u64 = 10_000;
const STEPS: usize = 150;
const WINDOW: usize = 3;
/// A body's line is as many bytes long as its number. Each backend has room for one of these totals.
const WINDOW_BYTES: [u64; 3] = [4, 9, u64::MAX];
const MAX_QUEUE: usize = 6;
const STALL: Duration = Duration::from_secs(3);
const TIMEOUT: Duration = Duration::from_secs(20);

#[test]
fn ten_thousand_random_schedules_keep_every_invariant() {
    let mut seen = BTreeSet::new();
    for seed in 0..SCHEDULES {
        let mut world = World::new(seed);
        // A third of the schedules have no faults, and then nothing may cause a restart.
        let faults = [0, 4, 25][seed as usize % 3];
        for _ in 0..STEPS {
            world.random_step(faults);
        }
        world.wind_down();
        assert!(
            faults > 0 || world.seen.is_disjoint(&["Crash", "Stall", "Protocol"].map(String::from).into())
        );
        seen.append(&mut world.seen);
    }
    let expected = "Crash DeadlineExceeded EngineUnavailable FailedStart Oom Operator Overloaded Protocol Quarantined \
                    Stall TooLong answered gave-up replayed restart-failed restarted stopped";
    assert_eq!(Vec::from_iter(seen).join(" "), expected, "the schedules must reach every kind of ending");
}

#[test]
fn backoff_is_nothing_then_half_a_second_doubling_to_thirty_and_an_answer_resets_it() {
    let mut world = World::new(0);
    let mut waits = Vec::new();
    for death in 0..10 {
        world.start_backend();
        if death == 9 {
            world.submit(0);
            world.backend_step();
        }
        let died = world.now;
        world.exit();
        while world.backend.is_none() {
            world.next_timer();
        }
        waits.push((world.now - died).as_millis());
    }
    assert_eq!(waits, [0, 500, 1000, 2000, 4000, 8000, 16000, 30000, 30000, 0]);
}

#[test]
fn a_timer_that_comes_very_late_starts_the_stall_clock_again() {
    let mut world = World::new(0);
    world.start_backend();
    world.submit(0);
    world.now += 3 * STALL;
    world.tell(Event::Timer);
    assert_eq!((world.callers.len(), world.machine.next_timer()), (1, Some(world.now + STALL)));
}

#[test]
fn a_quarantine_ends_after_ten_minutes() {
    let mut world = World::new(0);
    for _ in 0..2 {
        world.start_backend();
        world.submit(1);
        world.exit();
    }
    let convicted = world.now;
    world.start_backend();
    while world.callers.is_empty() {
        world.next_timer();
        world.backend_step();
        world.submit(1);
    }
    assert!((STRIKE_LIFETIME..STRIKE_LIFETIME + STALL).contains(&(world.now - convicted)));
}

#[test]
fn a_backend_that_cannot_be_reaped_ends_the_server_and_is_never_doubled() {
    let mut world = World::new(0);
    world.start_backend();
    let frozen = world.now;
    while world.ending.is_none() {
        world.next_timer();
    }
    assert!(world.ending.as_ref().unwrap().as_ref().is_err_and(|message| message.contains("after SIGKILL")));
    assert_eq!(world.now - frozen, STALL / 2 + STALL + REAP_TIMEOUT);
}

struct World {
    seed: u64,
    rng: TestRng,
    now: Instant,
    machine: Machine,
    backend: Option<Backend>,
    /// Those that still wait for an answer.
    callers: BTreeMap<u64, Caller>,
    operators: BTreeSet<u64>,
    last_id: u64,
    /// Each body's count, and when it lapses.
    strikes: HashMap<u8, (u32, Instant)>,
    failed_starts: u32,
    was_ready: bool,
    /// That of the last backend that got ready.
    window_bytes: u64,
    stopping: bool,
    ending: Option<Result<(), String>>,
    seen: BTreeSet<String>,
}

struct Caller {
    body: u8,
    deadline: Instant,
    runs: u32,
    /// The backend died with only this job in flight.
    doomed: bool,
}

struct Backend {
    greeted: bool,
    ready: bool,
    /// It has misbehaved, hung up or been killed, so that only its exit is left.
    lost: bool,
    pinged: bool,
    /// When it last sent a frame that counts as a sign of life.
    last_sign: Instant,
    /// Each job's body, and whether it was cancelled.
    jobs: BTreeMap<u64, (u8, bool)>,
}

impl World {
    fn new(seed: u64) -> Self {
        let now = Instant::now();
        let mut world = Self {
            seed,
            rng: TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4)),
            now,
            machine: Machine::new(Settings::default(), STALL, Jobs::new(MAX_QUEUE, TIMEOUT), now),
            backend: None,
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

    fn random_step(&mut self, faults: u32) {
        if self.ending.is_some() {
            return;
        }
        // Most first starts are spared, since their failure ends the schedule.
        let faults = if self.was_ready { faults } else { faults / 8 };
        match self.rng.random_range(0..100 + faults) {
            0..35 => {
                let body = self.rng.random_range(0..6);
                self.submit(body);
            }
            35..80 => self.backend_step(),
            80..84 => {
                let id = self.last_id.saturating_sub(self.rng.random_range(0..5));
                self.callers.remove(&id);
                self.tell(Event::Abandon(id));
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
                self.tell(Event::Restart { ticket: self.last_id, models });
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
            3 => ChildEvent::Garbled("garbage".into()),
            4 => ChildEvent::LinkClosed,
            5 => ChildEvent::Frame(FromBackend::Fatal {
                cause: FatalCause::OutOfMemory,
                message: "fatal".into(),
            }),
            _ => ChildEvent::Frame(FromBackend::Done { id: u64::MAX, result: JobResult::Cancelled {} }),
        };
        self.lose_backend();
        self.tell(Event::Backend(event));
    }

    fn submit(&mut self, body: u8) {
        self.last_id += 1;
        self.callers
            .insert(self.last_id, Caller { body, deadline: self.now + TIMEOUT, runs: 0, doomed: false });
        let line = vec![0; body.into()].into();
        self.tell(Event::Submit(Job { id: self.last_id, line, body_hash: [body; 32] }));
    }

    fn stop(&mut self) {
        self.stopping = true;
        self.tell(Event::Stop);
    }

    /// The next thing that a well-behaved backend does.
    fn backend_step(&mut self) {
        let Some(backend) = &mut self.backend else { return };
        let frame = if backend.lost {
            return self.exit();
        } else if !backend.greeted {
            backend.greeted = true;
            FromBackend::Hello { protocol: link::VERSION, build: None }
        } else if !backend.ready {
            backend.ready = true;
            self.was_ready = true;
            self.failed_starts = 0;
            self.window_bytes = WINDOW_BYTES[self.rng.random_range(0..WINDOW_BYTES.len())];
            FromBackend::Ready(Box::new(ready(self.window_bytes)))
        } else if backend.pinged {
            backend.pinged = false;
            FromBackend::Pong { memory: Memory::default() }
        } else {
            let Some(&id) = backend.jobs.keys().nth(self.rng.random_range(0..backend.jobs.len().max(1)))
            else {
                return;
            };
            let (body, cancelled) = backend.jobs.remove(&id).unwrap();
            let result = if cancelled && self.rng.random() {
                JobResult::Cancelled {}
            } else {
                self.strikes.remove(&body);
                let outcome = Outcome { distributions: Vec::new(), input_tokens: id as usize };
                JobResult::Answered { outcome, effort: link::Effort::default() }
            };
            FromBackend::Done { id, result }
        };
        self.say(frame);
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

    fn start_backend(&mut self) {
        while !self.backend.as_ref().is_some_and(|backend| backend.ready) {
            self.work_for(Duration::ZERO);
            if self.backend.is_some() { self.backend_step() } else { self.next_timer() }
        }
    }

    /// With no more faults, everything admitted must end and the server must exit.
    fn wind_down(&mut self) {
        self.stop();
        for _ in 0..100 {
            self.work_for(Duration::from_secs(1));
            self.backend_step();
        }
        assert!(self.ending.is_some(), "seed {}: never exited", self.seed);
    }

    fn next_timer(&mut self) {
        if let Some(due) = self.machine.next_timer() {
            self.now = self.now.max(due);
            self.tell(Event::Timer);
        }
    }

    fn say(&mut self, frame: FromBackend) {
        if !matches!(frame, FromBackend::Done { .. }) {
            self.backend.as_mut().unwrap().last_sign = self.now;
        }
        self.tell(Event::Backend(ChildEvent::Frame(frame)));
    }

    fn exit(&mut self) {
        self.lose_backend();
        self.failed_starts += u32::from(!self.backend.take().unwrap().ready);
        self.tell(Event::Backend(ChildEvent::Exited(Exit::default())));
    }

    fn lose_backend(&mut self) {
        let Some(backend) = self.backend.as_mut().filter(|backend| !backend.lost) else { return };
        backend.lost = true;
        let jobs = std::mem::take(&mut backend.jobs);
        for body in jobs.values().map(|(body, _)| *body).collect::<BTreeSet<_>>() {
            self.strikes.insert(body, (self.strikes_of(body) + 1, self.now + STRIKE_LIFETIME));
        }
        for (_, caller) in self.callers.iter_mut().filter(|(id, _)| jobs.contains_key(id)) {
            caller.doomed = jobs.len() == 1;
        }
    }
}

fn ready(window_bytes: u64) -> Ready {
    Ready {
        model: "model@0".into(),
        description: String::new(),
        release_date: String::new(),
        device: DeviceId::Cuda(0),
        device_name: String::new(),
        parts: Vec::new(),
        pass_tokens: 256,
        window: WINDOW,
        window_bytes,
        memory: Memory::default(),
        pin: Pin::default(),
    }
}
