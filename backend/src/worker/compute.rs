//! The device thread's loop: take planned jobs, run a pass, hand on what it finished.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::Result;
use crossbeam_channel::{Receiver, Sender, unbounded};
use gavel_protocol::link::{Effort, FromBackend, JobResult, PassReport, Phase, Progress, TokensLeft};

use super::outbox::{Message, Outbox};
use super::pulse::Activity;
use crate::device::Device;
use crate::engine::{Engine, Logits};
use crate::planner::{AnswerKey, Hold, Ticket, Verdict};
use crate::tree::Tree;

/// The way to the device thread. It holds no more than the front's window of jobs, and a ping.
#[derive(Clone)]
pub struct Orders {
    sender: Sender<Order>,
    activity: Activity,
}

pub enum Order {
    Run(Box<Running>, Vec<Tree>),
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
    _hold: Hold,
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
        FromBackend::Done { id: self.ticket.id, result }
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
    pub fn deliverer(self, outbox: Outbox) -> impl Fn(Ticket, Verdict) + Send + Sync {
        move |ticket, verdict| match verdict {
            Ok((planned, hold)) => {
                let job = Running {
                    ticket,
                    first_part: planned.first_part,
                    key: planned.key,
                    cached_tokens: 0,
                    compute_time: Duration::ZERO,
                    _hold: hold,
                };
                if planned.trees.is_empty() {
                    outbox.post(Message::Computed(job, Vec::new()));
                } else {
                    self.send(Order::Run(Box::new(job), planned.trees));
                }
            }
            Err(result) => outbox.done(ticket.id, result),
        }
    }
}

/// `models` has the index of the model that each of the engine's parts belongs to.
pub fn drive(
    device: &Device,
    models: &[usize],
    mut engine: Engine<Running>,
    orders: &Receiver<Order>,
    outbox: &Outbox,
    activity: &Activity,
) -> Result<Infallible> {
    loop {
        let awaited = if engine.is_idle() { Some(orders.recv()?) } else { None };
        for order in awaited.into_iter().chain(orders.try_iter()) {
            match order {
                Order::Run(job, trees) => {
                    engine.submit_to(job.first_part, Some(job.ticket.owner), *job, trees)
                }
                Order::Ping => {
                    device.synchronize()?;
                    outbox.send(FromBackend::Pong { memory: device.memory() });
                    activity.settle();
                }
                Order::Fail(error) => return Err(error),
            }
        }
        for job in engine.cancel(|job| job.ticket.is_cancelled())? {
            outbox.done(job.ticket.id, JobResult::Cancelled {});
            activity.settle();
        }
        let Some(turn) = engine.next_turn() else { continue };
        let mut backlog = Vec::new();
        let mut in_pass = Vec::new();
        for ((job, tokens), &share) in engine.jobs().zip(&turn.shares) {
            backlog.push(TokensLeft { id: job.ticket.id, tokens });
            if share > 0 {
                in_pass.push(job.ticket.id);
            }
        }
        outbox.send(FromBackend::Backlog(backlog));

        let began = Instant::now();
        let step = engine.run(&turn)?;
        let took = began.elapsed();
        for (job, _) in engine.jobs().filter(|(job, _)| in_pass.contains(&job.ticket.id)) {
            job.compute_time += took;
        }
        if let Some(profiler) = &device.profiler {
            outbox.send(FromBackend::Profile(profiler.take()?));
        }
        let pass = PassReport {
            model: models[turn.model],
            tokens: step.tokens,
            jobs: step.jobs,
            took,
            memory: device.memory(),
        };
        outbox.send(FromBackend::Progress(Progress {
            phase: Phase::Computing,
            file: None,
            pass: Some(pass),
        }));
        for ((mut job, logits), cached_tokens) in step.finished.into_iter().zip(step.cached_tokens) {
            job.cached_tokens = cached_tokens;
            job.compute_time += took;
            outbox.post(Message::Computed(job, logits));
            activity.settle();
        }
    }
}
