//! A server whose backend is well, and computes a pass at a time at an uneven speed.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use gavel_protocol::Outcome;
use gavel_protocol::link::{
    self, Checked, Effort, FromBackend, JobResult, Memory, PassReport, Phase, Pin, Progress, Settings,
    ToBackend, TokensLeft,
};
use proptest::prelude::Rng;
use proptest::test_runner::TestRng;

use super::{OTHER_MODEL, PASS_TOKENS, ready, seeded};
use crate::lifecycle::incident::Exit;
use crate::lifecycle::jobs::{Jobs, Opening, Text};
use crate::lifecycle::machine::Machine;
use crate::lifecycle::{Action, Changes, ChildEvent, Event, Failure, Job, Order};

pub(super) const TOKENS_A_SECOND: f64 = 1000.0;
pub(super) const START_SECONDS: f64 = 1.0;
/// What is left of a request whose state is in the prefix cache.
const QUESTION_TOKENS: usize = 40;
const TICK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Default)]
pub(super) struct Ask {
    pub tokens: usize,
    /// 0 for the main model, or 1.
    pub model: usize,
    /// Asks that share a document share all but their question.
    pub document: Option<u64>,
    /// Those of its tokens that the prefix tree does not compute again.
    pub shared_tokens: usize,
    /// The seconds after which the caller hangs up.
    pub patience: Option<f64>,
}

pub(super) struct Call {
    pub ask: Ask,
    /// In seconds, as is `ended`.
    pub sent: f64,
    pub ended: f64,
    pub ending: Ending,
    /// Those that ended while it was under way.
    pub passes: usize,
}

pub(super) enum Ending {
    NotYet,
    Answered,
    Failed(Failure),
    HungUp,
}

pub(super) struct Site {
    pub machine: Machine,
    pub rng: TestRng,
    /// By id.
    pub calls: Vec<Call>,
    pub has_cache: bool,
    pub spawns: usize,
    /// Those that had run for any time when their backend ended.
    pub passes_cut_short: usize,
    began: Instant,
    now: Instant,
    open: Vec<usize>,
    backend: Backend,
}

#[derive(Default)]
struct Backend {
    /// When it will be ready, while it starts.
    ready_at: Option<Instant>,
    jobs: BTreeMap<u64, Task>,
    pass: Option<Pass>,
    cache: HashSet<u64>,
    latest_model: usize,
}

struct Task {
    ask: Ask,
    computed: usize,
    left: usize,
    is_cancelled: bool,
}

struct Pass {
    report: PassReport,
    ends: Instant,
}

impl Call {
    pub fn is_answered(&self) -> bool {
        matches!(self.ending, Ending::Answered)
    }

    pub fn seconds(&self) -> f64 {
        self.ended - self.sent
    }
}

impl Site {
    pub fn new(seed: u64, timeout_seconds: u64) -> Self {
        let now = Instant::now();
        let jobs = Jobs::new(256, Duration::from_secs(timeout_seconds));
        let mut site = Self {
            machine: Machine::new(Settings::default(), Duration::from_secs(30), jobs, now),
            rng: seeded(seed),
            calls: Vec::new(),
            has_cache: false,
            spawns: 0,
            passes_cut_short: 0,
            began: now,
            now,
            open: Vec::new(),
            backend: Backend::default(),
        };
        site.tell(Event::Timer);
        site.run_for(START_SECONDS + 0.1);
        site
    }

    pub fn seconds(&self) -> f64 {
        (self.now - self.began).as_secs_f64()
    }

    /// Gives the call's id.
    pub fn send(&mut self, ask: Ask) -> usize {
        let id = self.calls.len();
        self.calls.push(Call {
            ask,
            sent: self.seconds(),
            ended: f64::MAX,
            ending: Ending::NotYet,
            passes: 0,
        });
        self.open.push(id);
        // Texts differ in how many bytes make a token.
        let bytes_a_token = if ask.document.is_some() { 4.0 } else { self.rng.random_range(3.0..5.0) };
        let state_bytes = ((ask.tokens - QUESTION_TOKENS) as f64 * bytes_a_token) as usize;
        let openings = ask.document.map(|hash| Opening { bytes: state_bytes, hash }).into_iter().collect();
        let text = Text { state_bytes, question_bytes: 100, questions: 1, openings };
        let mut content = [0; 32];
        content[..8].copy_from_slice(&(id as u64).to_le_bytes());
        // No two calls arrive at the very same time.
        self.now += Duration::from_nanos(1);
        self.tell(Event::Submit(Job {
            id: id as u64,
            owner: [0; 32],
            model: (ask.model == 1).then(|| OTHER_MODEL.into()),
            line: Vec::new().into(),
            content,
            text,
        }));
        id
    }

    /// Open-loop arrivals, which come at random times whatever becomes of the earlier ones.
    pub fn arrive(&mut self, seconds: f64, a_second: f64, mut ask: impl FnMut(&mut TestRng) -> Ask) {
        let until = self.seconds() + seconds;
        let mut next = self.seconds();
        while self.seconds() < until {
            while next <= self.seconds() {
                let ask = ask(&mut self.rng);
                self.send(ask);
                next -= (1.0 - self.rng.random::<f64>()).ln() / a_second;
            }
            self.tick();
        }
    }

    pub fn run_for(&mut self, seconds: f64) {
        let until = self.seconds() + seconds;
        while self.seconds() < until {
            self.tick();
        }
    }

    pub fn drain(&mut self) {
        while !self.open.is_empty() {
            self.tick();
        }
    }

    /// A restart whose check passes at once.
    pub fn restart(&mut self) {
        self.tell(Event::Restart { ticket: u64::MAX, changes: Changes::default() });
        for frame in [hello(), FromBackend::Checked(Box::<Checked>::default())] {
            self.tell(Event::Checker(ChildEvent::Frame(frame)));
        }
        self.tell(Event::Checker(ChildEvent::Exited(Exit::default())));
    }

    pub fn end_backend(&mut self, exit: Exit) {
        let lost = std::mem::take(&mut self.backend).pass;
        self.passes_cut_short +=
            usize::from(lost.is_some_and(|pass| pass.ends < self.now + pass.report.took));
        self.tell(Event::Backend(ChildEvent::Exited(exit)));
    }

    fn tick(&mut self) {
        let next_tick = self.now + TICK;
        self.now = self.backend.pass.as_ref().map_or(next_tick, |pass| pass.ends.clamp(self.now, next_tick));
        for id in self.open.clone() {
            let call = &self.calls[id];
            let gives_up = call.ask.patience.is_some_and(|patience| call.sent + patience <= self.seconds());
            if gives_up && matches!(call.ending, Ending::NotYet) {
                self.end_call(id, Ending::HungUp);
                self.tell(Event::Abandon(id as u64));
            }
        }
        if self.machine.next_timer().is_some_and(|due| due <= self.now) {
            self.tell(Event::Timer);
        }
        if self.backend.ready_at.take_if(|ready_at| *ready_at <= self.now).is_some() {
            self.say(FromBackend::Ready(Box::new(ready(16, u64::MAX, Pin::default()))));
        }
        if let Some(pass) = self.backend.pass.take_if(|pass| pass.ends <= self.now) {
            self.end_pass(pass.report);
        }
        if self.backend.pass.is_none() {
            self.begin_pass();
        }
    }

    /// Follows the real scheduler: short jobs first with a trickle for the oldest, or else the nearest to done.
    fn begin_pass(&mut self) {
        self.finish_jobs(|task| task.is_cancelled);
        let Backend { jobs, cache, latest_model, .. } = &mut self.backend;
        for task in jobs.values_mut().filter(|task| task.computed == 0) {
            if task.ask.document.is_some_and(|document| cache.contains(&document)) {
                task.left = QUESTION_TOKENS;
            }
        }
        let backlog: Vec<_> = jobs.iter().map(|(&id, task)| TokensLeft { id, tokens: task.left }).collect();
        // Models take turns.
        let first_of =
            |model| jobs.iter().find(|(_, task)| task.ask.model == model).map(|(&id, _)| (id, model));
        let Some((oldest, model)) = first_of(1 - *latest_model).or(first_of(*latest_model)) else { return };
        *latest_model = model;

        // With a cache, a job waits for an older one to finish their common state.
        let mut under_way = HashSet::new();
        let mut may_run = |task: &Task| {
            task.ask.document.is_none_or(|document| {
                !self.has_cache || cache.contains(&document) || under_way.insert(document)
            })
        };
        let mut by_size: Vec<_> =
            jobs.iter_mut().filter(|(_, task)| task.ask.model == model && may_run(task)).collect();
        by_size.sort_by_key(|(_, task)| (task.computed > 0 || task.left > PASS_TOKENS, task.left));
        let mut tokens = 0;
        let mut has_short = false;
        for (&id, task) in by_size {
            let room = PASS_TOKENS.saturating_sub(tokens);
            let share = match task.left <= room {
                true => task.left,
                false if !has_short => room,
                false if id == oldest => task.left.min(PASS_TOKENS / 8),
                false => 0,
            };
            has_short |= task.computed == 0 && share == task.left;
            task.left -= share;
            task.computed += share;
            tokens += share;
        }
        let took = Duration::from_secs_f64(tokens as f64 / TOKENS_A_SECOND * self.rng.random_range(0.7..1.3));
        let report = PassReport { model, tokens, jobs: 1, took, memory: Memory::default() };
        self.backend.pass = Some(Pass { report, ends: self.now + took });
        self.say(FromBackend::Backlog(backlog));
    }

    fn end_pass(&mut self, report: PassReport) {
        for &id in &self.open {
            self.calls[id].passes += 1;
        }
        self.say(FromBackend::Progress(Progress { phase: Phase::Computing, file: None, pass: Some(report) }));
        self.finish_jobs(|task| task.left == 0);
    }

    fn finish_jobs(&mut self, is_finished: impl Fn(&Task) -> bool) {
        while let Some(id) = self.backend.jobs.iter().find(|(_, task)| is_finished(task)).map(|(&id, _)| id) {
            let task = self.backend.jobs.remove(&id).unwrap();
            let mut result = JobResult::Cancelled {};
            if task.left == 0 {
                self.backend.cache.extend(task.ask.document.filter(|_| self.has_cache));
                let outcome = Outcome { distributions: Vec::new(), input_tokens: task.ask.tokens };
                let effort = Effort { computed_tokens: task.computed, ..Effort::default() };
                result = JobResult::Answered { outcome, effort, extras: Default::default() };
            }
            self.say(FromBackend::Done { id, result });
        }
    }

    fn say(&mut self, frame: FromBackend) {
        self.tell(Event::Backend(ChildEvent::Frame(frame)));
    }

    fn tell(&mut self, event: Event) {
        let mut replies = Vec::new();
        for action in self.machine.handle(event, self.now) {
            match action {
                Action::Spawn { .. } => {
                    self.spawns += 1;
                    self.backend.ready_at = Some(self.now + Duration::from_secs_f64(START_SECONDS));
                    replies.push(hello());
                }
                Action::Backend(Order::Kill) => return self.end_backend(Exit::default()),
                Action::Backend(Order::Send(ToBackend::Ping {})) => {
                    replies.push(FromBackend::Pong { memory: Memory::default() })
                }
                Action::Backend(Order::Send(ToBackend::Cancel { id })) => {
                    self.backend.jobs.entry(id).and_modify(|task| task.is_cancelled = true);
                }
                Action::Run { job, .. } => {
                    let ask = self.calls[job.id as usize].ask;
                    self.backend.jobs.insert(
                        job.id,
                        Task { ask, computed: 0, left: ask.tokens - ask.shared_tokens, is_cancelled: false },
                    );
                    replies.push(FromBackend::Begun { id: job.id });
                }
                Action::Answer(id, result) => {
                    self.end_call(id as usize, result.map_or_else(Ending::Failed, |_| Ending::Answered))
                }
                _ => {}
            }
        }
        for frame in replies {
            self.say(frame);
        }
    }

    fn end_call(&mut self, id: usize, ending: Ending) {
        self.open.retain(|&open| open != id);
        self.calls[id].ended = self.seconds();
        self.calls[id].ending = ending;
    }
}

fn hello() -> FromBackend {
    FromBackend::Hello { protocol: link::VERSION, build: None }
}
