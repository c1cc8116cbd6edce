//! The device thread's loop: take planned jobs, run a pass, hand on what it finished.

use std::convert::Infallible;

use anyhow::Result;
use crossbeam_channel::{Receiver, Sender, unbounded};
use gavel_protocol::link::{FromBackend, JobResult, PassReport, Phase, Progress};

use super::outbox::{Message, Outbox};
use super::pulse::Activity;
use crate::device::Device;
use crate::engine::Engine;
use crate::planner::{AnswerKey, Hold, Ticket, Verdict};
use crate::tree::Tree;

/// The way to the device thread. It holds no more than the front's window of jobs, and a ping.
#[derive(Clone)]
pub struct Orders {
    sender: Sender<Order>,
    activity: Activity,
}

pub enum Order {
    Run(Running, Vec<Tree>),
    Ping,
    /// The link cannot be trusted any more.
    Fail(anyhow::Error),
}

/// A job between its planner and its `done`.
pub struct Running {
    pub ticket: Ticket,
    pub key: AnswerKey,
    _hold: Hold,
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
                self.send(Order::Run(Running { ticket, key: planned.key, _hold: hold }, planned.trees))
            }
            Err(result) => outbox.done(ticket.id, result),
        }
    }
}

pub fn drive(
    device: &Device,
    mut engine: Engine<Running>,
    orders: &Receiver<Order>,
    outbox: &Outbox,
    activity: &Activity,
) -> Result<Infallible> {
    loop {
        let awaited = if engine.is_idle() { Some(orders.recv()?) } else { None };
        for order in awaited.into_iter().chain(orders.try_iter()) {
            match order {
                Order::Run(job, trees) => engine.submit(job, trees),
                Order::Ping => {
                    device.synchronize()?;
                    outbox.send(FromBackend::Pong { memory: device.memory() });
                    activity.settle();
                }
                Order::Fail(error) => return Err(error),
            }
        }
        for job in engine.cancel(|job| job.ticket.is_cancelled()) {
            outbox.done(job.ticket.id, JobResult::Cancelled {});
            activity.settle();
        }
        if engine.is_idle() {
            continue;
        }

        let step = engine.step()?;
        let pass = PassReport { tokens: step.tokens, jobs: step.jobs, memory: device.memory() };
        outbox.send(FromBackend::Progress(Progress {
            phase: Phase::Computing,
            file: None,
            pass: Some(pass),
        }));
        for (job, logits) in step.finished {
            outbox.post(Message::Computed(job, logits));
            activity.settle();
        }
    }
}
