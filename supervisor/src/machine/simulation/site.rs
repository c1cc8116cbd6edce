//! A server whose backend is well. It runs the real scheduler, and its passes take time at an uneven speed.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use gavel_protocol::Outcome;
use gavel_protocol::link::{FromBackend, JobResult, Memory, Phase, Pin, Progress, Settings, ToBackend};
use gavel_scheduler::{Pass, Scheduler, Terms};
use proptest::prelude::Rng;
use proptest::test_runner::TestRng;

use super::{OTHER_MODEL, hello, ready, seeded};
use crate::machine::{Action, Changes, Event, Machine};
use crate::process::{Exit, Instruction, ProcessEvent};
use crate::queue::{Effect, Failure, Job, Queue};

const PASS_TOKENS: usize = 256;
pub(super) const TOKENS_A_SECOND: f64 = 1000.0;
pub(super) const START_SECONDS: f64 = 1.0;
/// What is left of a request whose state is in the prefix cache.
const QUESTION_TOKENS: usize = 40;
const RETRY_SECONDS: f64 = 0.1;
const TICK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Default)]
pub(super) struct Ask {
    pub tokens: usize,
    pub key: u8,
    /// 0 for the main model, or 1.
    pub model: usize,
    /// Asks that share a document share all but their question.
    pub document: Option<u64>,
    /// The seconds after which the caller hangs up.
    pub patience: Option<f64>,
    /// Each token takes this share of a token's time longer than the one before, as attention makes it.
    pub slowing: f64,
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
    pub spawns: usize,
    /// Those that had run for any time when their backend ended.
    pub passes_cut_short: usize,
    began: Instant,
    now: Instant,
    open: Vec<usize>,
    backend: Backend,
}

struct Backend {
    /// When it will be ready, while it starts.
    ready_at: Option<Instant>,
    scheduler: Scheduler,
    jobs: Vec<gavel_scheduler::Job>,
    /// What has come in since the last pass began.
    inbox: Vec<ToBackend>,
    /// The pass under way, with its start and its end.
    pass: Option<(Pass, Instant, Instant)>,
    cached_documents: HashSet<u64>,
}

impl Default for Backend {
    fn default() -> Self {
        Self {
            ready_at: None,
            scheduler: Scheduler::new(PASS_TOKENS, u64::MAX, 2),
            jobs: Vec::new(),
            inbox: Vec::new(),
            pass: None,
            cached_documents: HashSet::new(),
        }
    }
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
        let queue = Queue::new(256, Duration::from_secs(timeout_seconds));
        let mut site = Self {
            machine: Machine::new(Settings::default(), Duration::from_secs(30), queue, now),
            rng: seeded(seed),
            calls: Vec::new(),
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
        let mut content = [0; 32];
        content[..8].copy_from_slice(&(id as u64).to_le_bytes());
        self.tell(Event::Submit(Job {
            id: id as u64,
            owner: [ask.key; 32],
            model: (ask.model == 1).then(|| OTHER_MODEL.into()),
            line: Vec::new().into(),
            content,
        }));
        id
    }

    pub fn send_many(&mut self, count: usize, ask: Ask) -> Vec<usize> {
        (0..count).map(|_| self.send(ask)).collect()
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

    /// Closed-loop callers, each of which asks again when its last call has ended.
    pub fn keep_busy(
        &mut self,
        seconds: f64,
        callers_by_key: &[usize],
        mut ask: impl FnMut(u8, &mut TestRng) -> Ask,
    ) {
        let until = self.seconds() + seconds;
        while self.seconds() < until {
            for (key, &callers) in (0..).zip(callers_by_key) {
                for _ in self.open.iter().filter(|&&id| self.calls[id].ask.key == key).count()..callers {
                    let ask = ask(key, &mut self.rng);
                    self.send(Ask { key, ..ask });
                }
            }
            self.run_for(RETRY_SECONDS);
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
        self.tell(Event::Checked(Ok(Pin::default())));
    }

    pub fn end_backend(&mut self, exit: Exit) {
        let lost = std::mem::take(&mut self.backend).pass;
        self.passes_cut_short += usize::from(lost.is_some_and(|(_, began, _)| began < self.now));
        self.tell(Event::Backend(ProcessEvent::Exited(exit)));
    }

    fn tick(&mut self) {
        let next_tick = self.now + TICK;
        self.now =
            self.backend.pass.as_ref().map_or(next_tick, |(.., ends)| self.now.max(*ends).min(next_tick));
        for id in self.open.clone() {
            let call = &self.calls[id];
            let gives_up = call.ask.patience.is_some_and(|patience| call.sent + patience <= self.seconds());
            if gives_up && matches!(call.ending, Ending::NotYet) {
                self.end_call(id, Ending::HungUp);
                self.tell(Event::Withdraw { id: id as u64, hung_up: true });
            }
        }
        if self.machine.next_timer().is_some_and(|due| due <= self.now) {
            self.tell(Event::Timer);
        }
        if self.backend.ready_at.take_if(|ready_at| *ready_at <= self.now).is_some() {
            self.say(FromBackend::Ready(Box::new(ready(1024, u64::MAX, Pin::default()))));
        }
        if let Some((pass, began, _)) = self.backend.pass.take_if(|(.., ends)| *ends <= self.now) {
            self.end_pass(&pass, self.now - began);
        }
        if self.backend.pass.is_none() {
            self.read_inbox();
            self.begin_pass();
        }
    }

    fn read_inbox(&mut self) {
        for frame in std::mem::take(&mut self.backend.inbox) {
            match frame {
                ToBackend::Job(header) => {
                    let Call { ask, sent, .. } = self.calls[header.id as usize];
                    let arrived = self.began + Duration::from_secs_f64(sent);
                    self.backend.jobs.push(gavel_scheduler::Job {
                        terms: Terms { arrived, ..Terms::new(header, self.now) },
                        model: ask.model,
                        tokens_done: 0,
                        tokens_left: ask.tokens,
                        tokens_ready: ask.tokens,
                        bytes: 0,
                        holds_memory: false,
                    });
                }
                ToBackend::Cancel { id } => self.finish_job(id, JobResult::Cancelled {}),
                ToBackend::HangUp { owner, waited } => {
                    self.backend.scheduler.note_hang_up(owner, waited, self.now)
                }
                ToBackend::Ping {} => self.say(FromBackend::Pong { memory: Memory::default() }),
                ToBackend::Start(_) => {}
            }
        }
    }

    /// As in the engine, a job waits for an older one to put their common document in the cache.
    fn look_up_documents(&mut self) {
        let mut under_way = HashSet::new();
        for job in &mut self.backend.jobs {
            let ask = self.calls[job.terms.id as usize].ask;
            let Some(document) = ask.document else { continue };
            let is_awaited = !under_way.insert(document);
            if !job.holds_memory {
                let is_cached = self.backend.cached_documents.contains(&document);
                job.tokens_left = if is_cached || is_awaited { QUESTION_TOKENS } else { ask.tokens };
                job.tokens_ready = if is_awaited && !is_cached { 0 } else { job.tokens_left };
            }
        }
    }

    fn begin_pass(&mut self) {
        self.look_up_documents();
        for (id, shed) in self.backend.scheduler.shed_late_jobs(&self.backend.jobs, self.now) {
            self.finish_job(id, JobResult::Shed(shed));
        }
        self.look_up_documents();
        let Backend { scheduler, jobs, .. } = &mut self.backend;
        let Some(pass) = scheduler.next_pass(jobs, self.now) else { return };
        let in_pass = jobs.iter().zip(&pass.tokens).filter(|(_, tokens)| **tokens > 0);
        let computing = FromBackend::Computing(in_pass.clone().map(|(job, _)| job.terms.id).collect());
        let backlog = FromBackend::Backlog(scheduler.backlog(jobs));
        let slowness = |id: u64, done: usize| 1.0 + self.calls[id as usize].ask.slowing * done as f64;
        let work = in_pass.map(|(job, &tokens)| tokens as f64 * slowness(job.terms.id, job.tokens_done));
        let seconds = work.sum::<f64>() / TOKENS_A_SECOND * self.rng.random_range(0.7..1.3);
        self.backend.pass = Some((pass, self.now, self.now + Duration::from_secs_f64(seconds)));
        self.say(computing);
        self.say(backlog);
    }

    fn end_pass(&mut self, pass: &Pass, took: Duration) {
        for &id in &self.open {
            self.calls[id].passes += 1;
        }
        self.backend.scheduler.finish_pass(&self.backend.jobs, pass, took, self.now);
        let mut finished = Vec::new();
        for (job, &tokens) in
            self.backend.jobs.iter_mut().zip(&pass.tokens).filter(|(_, tokens)| **tokens > 0)
        {
            job.tokens_done += tokens;
            job.tokens_left -= tokens;
            job.tokens_ready -= tokens;
            job.holds_memory = true;
            finished.extend((job.tokens_left == 0).then_some(job.terms.id));
        }
        self.say(FromBackend::Progress(Progress { phase: Phase::Computing, file: None, pass: None }));
        for id in finished {
            self.backend.cached_documents.extend(self.calls[id as usize].ask.document);
            let outcome = Outcome { distributions: Vec::new(), input_tokens: 0 };
            self.finish_job(
                id,
                JobResult::Answered { outcome, effort: Default::default(), extras: Default::default() },
            );
        }
    }

    fn finish_job(&mut self, id: u64, result: JobResult) {
        if let Some(index) = self.backend.jobs.iter().position(|job| job.terms.id == id) {
            self.backend.jobs.remove(index);
            self.say(FromBackend::Done { id, result });
        }
    }

    fn say(&mut self, frame: FromBackend) {
        self.tell(Event::Backend(ProcessEvent::Frame(frame)));
    }

    fn tell(&mut self, event: Event) {
        for action in self.machine.handle(event, self.now) {
            match action {
                Action::Spawn { .. } => {
                    self.spawns += 1;
                    self.backend.ready_at = Some(self.now + Duration::from_secs_f64(START_SECONDS));
                    self.say(hello());
                }
                Action::Backend(Instruction::Kill) => self.end_backend(Exit::default()),
                Action::Backend(Instruction::Send(frame)) | Action::Queue(Effect::Tell(frame)) => {
                    self.backend.inbox.push(frame)
                }
                Action::Queue(Effect::Run(header, _)) => self.backend.inbox.push(ToBackend::Job(header)),
                Action::Queue(Effect::Answer(id, result)) => {
                    self.end_call(id as usize, result.map_or_else(Ending::Failed, |_| Ending::Answered))
                }
                _ => {}
            }
        }
    }

    fn end_call(&mut self, id: usize, ending: Ending) {
        self.open.retain(|&open| open != id);
        self.calls[id].ended = self.seconds();
        self.calls[id].ending = ending;
    }
}
