//! The device thread's loop: take planned jobs, run a pass, hand on what it finished.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::Result;
use crossbeam_channel::{Receiver, Sender, unbounded};
use gavel_protocol::link::{
    Backlog, Effort, FromBackend, JobResult, Level, Memory, Owner, PassReport, Phase, Progress,
};
use gavel_scheduler::{Job, Pass};

use super::announcer::Announcer;
use super::outbox::{Message, Outbox, Writer};
use super::pulse::Activity;
use crate::device::Device;
use crate::engine::{Engine, Logits, Step};
use crate::planner::{AnswerKey, Lease, PlanResult, Ticket};
use crate::tree::Tree;

/// The way to the device thread. It holds no more than the front's window of jobs, their hang-ups and a ping.
#[derive(Clone)]
pub struct Orders {
    sender: Sender<Order>,
    activity: Activity,
}

pub enum Order {
    Run(Box<Running>, Vec<Tree>),
    HangUp {
        owner: Owner,
        waited: Duration,
    },
    Ping,
    /// The link cannot be trusted any more.
    Fail(anyhow::Error),
}

/// A job between its planner and its `done`.
pub struct Running {
    pub ticket: Ticket,
    first_part: usize,
    key: AnswerKey,
    cached_tokens: usize,
    compute_time: Duration,
    _lease: Lease,
}

impl Running {
    /// `logits` are by part.
    pub fn done(&self, logits: Vec<Logits>) -> FromBackend {
        let tokens = self.key.effort(self.cached_tokens);
        let effort = Effort { plan: self.ticket.planning_time, compute: self.compute_time, ..tokens };
        let (outcome, extras) = self.key.outcome(logits);
        let result = if extras.features.iter().flatten().all(|value| value.is_finite()) {
            JobResult::Answered { outcome, effort, extras }
        } else {
            JobResult::Failed { detail: "the model's hidden state is not finite".into() }
        };
        FromBackend::Done { id: self.ticket.terms.id, result }
    }
}

impl Orders {
    pub fn new(activity: Activity) -> (Self, Receiver<Order>) {
        let (sender, queue) = unbounded();
        (Self { sender, activity }, queue)
    }

    pub fn send(&self, order: Order) {
        self.activity.owe();
        // The device thread has gone only if the process is ending.
        let _ = self.sender.send(order);
    }

    /// What planners do with a job. One that will not be computed does not wait for the device.
    pub fn deliverer(self, outbox: Outbox) -> impl Fn(Ticket, PlanResult) + Send + Sync {
        move |ticket, result| match result {
            Ok((planned, lease)) => {
                let job = Running {
                    ticket,
                    first_part: planned.first_part,
                    key: planned.key,
                    cached_tokens: 0,
                    compute_time: Duration::ZERO,
                    _lease: lease,
                };
                if planned.trees.is_empty() {
                    outbox.post(Message::Computed(Box::new(job), Vec::new()));
                } else {
                    self.send(Order::Run(Box::new(job), planned.trees));
                }
            }
            Err(result) => outbox.done(ticket.terms.id, result),
        }
    }
}

pub struct DeviceLoop<'a> {
    pub device: &'a Device,
    /// The index of the model that each of the engine's parts belongs to.
    pub models: Vec<usize>,
    pub engine: Engine<Running>,
    pub announcer: &'a Announcer,
    pub outbox: &'a Outbox,
    pub writer: &'a Writer,
    pub activity: &'a Activity,
    /// The device's last count of growth, and its memory then.
    pub measured: Option<(i64, Memory)>,
    pub has_reported_overflow: bool,
}

impl DeviceLoop<'_> {
    /// Returns only on a fault.
    pub fn run(&mut self, orders: &Receiver<Order>) -> Result<Infallible> {
        loop {
            let mut awaited = None;
            if self.engine.is_idle() {
                gavel_kernels::stay_awake_until(|| !orders.is_empty());
                awaited = Some(orders.recv()?);
            }
            for order in awaited.into_iter().chain(orders.try_iter()) {
                self.obey(order)?;
            }
            self.drop_cancelled_and_late_jobs()?;
            if let Some(pass) = self.engine.next_pass() {
                self.run_pass(&pass)?;
            }
        }
    }

    fn obey(&mut self, order: Order) -> Result<()> {
        match order {
            Order::Run(job, trees) => {
                self.engine.submit_to(job.first_part, Some(job.ticket.terms), *job, trees)
            }
            Order::HangUp { owner, waited } => {
                self.engine.scheduler().note_hang_up(owner, waited, Instant::now());
                self.activity.settle();
            }
            Order::Ping => {
                self.device.synchronize()?;
                self.outbox.send(FromBackend::Pong { memory: self.device.memory() });
                self.activity.settle();
            }
            Order::Fail(error) => return Err(error),
        }
        Ok(())
    }

    fn drop_cancelled_and_late_jobs(&mut self) -> Result<()> {
        let mut dropped = self.engine.cancel(|job| job.ticket.is_cancelled())?;
        let mut late: HashMap<_, _> = self.engine.late_jobs().into_iter().collect();
        dropped.extend(self.engine.cancel(|job| late.contains_key(&job.ticket.terms.id))?);
        for id in dropped.iter().map(|job| job.ticket.terms.id) {
            self.outbox.done(id, late.remove(&id).map_or(JobResult::Cancelled {}, JobResult::Shed));
            self.activity.settle();
        }
        Ok(())
    }

    fn run_pass(&mut self, pass: &Pass) -> Result<()> {
        let jobs = self.engine.schedulable();
        let backlog = self.backlog(&jobs);
        let in_pass = jobs.iter().zip(&pass.tokens).filter(|(_, tokens)| **tokens > 0);
        let in_pass: Vec<_> = in_pass.map(|(job, _)| job.terms).collect();
        let step = self.announcer.computing(&in_pass, backlog, || self.engine.run(pass))?;

        let was_in_pass = |job: &&mut Running| in_pass.iter().any(|terms| terms.id == job.ticket.terms.id);
        for job in self.engine.tickets().filter(was_in_pass) {
            job.compute_time += step.took;
        }
        self.report(step)
    }

    fn report(&mut self, step: Step<Running>) -> Result<()> {
        let mut frames = Vec::new();
        if let Some(profiler) = &self.device.profiler {
            frames.push(FromBackend::Profile(profiler.take()?));
        }
        let pass =
            Some(PassReport { tokens: step.tokens, jobs: step.jobs, memory: self.memory_after_pass() });
        frames.push(FromBackend::Progress(Progress { phase: Phase::Computing, file: None, pass }));
        let mut finished = Vec::new();
        for ((mut job, logits), cached_tokens) in step.finished.into_iter().zip(step.cached_tokens) {
            job.cached_tokens = cached_tokens;
            job.compute_time += step.took;
            finished.push((job, logits));
        }
        frames.extend(finished.iter().find_map(|(_, logits)| self.overflow_warning(logits)));
        let count = finished.len();
        if self.engine.is_idle() {
            // No job waits for this thread, and the outbox's would first have to wake.
            frames.extend(finished.drain(..).map(|(job, logits)| job.done(logits)));
        }
        self.writer.write_together(&frames);
        for (job, logits) in finished {
            self.outbox.post(Message::Computed(Box::new(job), logits));
        }
        (0..count).for_each(|_| self.activity.settle());
        Ok(())
    }

    /// The caller is told only that the answer is not finite. The operator is told what to do, once.
    fn overflow_warning(&mut self, logits: &[Logits]) -> Option<FromBackend> {
        let is_spoilt = || logits.iter().flatten().flatten().any(|value| value.is_nan());
        if self.has_reported_overflow || !self.device.has_model_in_f16() || !is_spoilt() {
            return None;
        }
        self.has_reported_overflow = true;
        let message =
            "a request failed because the model's activations overflow f16; start with --bf16".into();
        Some(FromBackend::Log { level: Level::Warn, message })
    }

    /// Measuring would add to the shortest passes' time, so it is skipped if the memory cannot have grown.
    fn memory_after_pass(&mut self) -> Memory {
        let count = self.device.growth_count();
        let unchanged = self.measured.filter(|&(earlier, _)| count == Some(earlier));
        let memory = unchanged.map_or_else(|| self.device.memory(), |(_, memory)| memory);
        self.measured = count.map(|count| (count, memory));
        memory
    }

    fn backlog(&mut self, jobs: &[Job]) -> Backlog {
        let scheduler = self.engine.scheduler();
        let mut backlog = scheduler.backlog(jobs);
        // An ensemble is given the speed of its slowest part.
        let mut by_part = backlog.tokens_per_second.into_iter();
        let by_model = self.models.chunk_by(|a, b| a == b);
        backlog.tokens_per_second =
            by_model.map(|parts| by_part.by_ref().take(parts.len()).flatten().reduce(f64::min)).collect();
        backlog
    }
}
