//! Runs jobs' trees through their models, in packed passes.
//!
//! A job has one tree for each part of the checkpoint, and runs them one after another. The scheduler
//! chooses each pass, and the engine only carries it out.

mod scheduler;
mod task;
#[cfg(test)]
mod tests;
mod walk;

use std::collections::VecDeque;
use std::rc::Rc;

use candle_core::Result;

pub use scheduler::Turn;
pub use task::Logits;

use crate::family::Family;
use crate::memory::{EngineLimits, Footprint};
use crate::model::{Head, Model};
use crate::ops::Ops;
use crate::tree::Tree;
use scheduler::{Demand, Scheduler};
use task::Task;

/// `T` is whatever the caller knows a job by. It comes back with the job's logits.
pub struct Engine<T> {
    parts: Vec<Part>,
    pass_tokens: usize,
    scheduler: Scheduler,
    /// Oldest first.
    jobs: Vec<Job<T>>,
}

/// One checkpoint, on the device.
pub struct Part {
    model: Model,
    head: Head,
    footprint: Footprint,
}

/// What one pass did.
pub struct Step<T> {
    pub tokens: usize,
    pub jobs: usize,
    /// Each with its logits, by part.
    pub finished: Vec<(T, Vec<Logits>)>,
}

struct Job<T> {
    ticket: T,
    /// Of the parts that are done, so that its length is the number of the part that `task` is for.
    logits: Vec<Logits>,
    task: Task,
    later_trees: VecDeque<Tree>,
}

impl Part {
    pub fn load(ops: Rc<dyn Ops>, family: &Family, footprint: Footprint) -> anyhow::Result<Self> {
        let model = Model::load(ops, &family.blueprint, &family.weights)?;
        Ok(Self { head: Head::load(&family.head, &model)?, model, footprint })
    }
}

impl<T> Engine<T> {
    pub fn new(parts: Vec<Part>, limits: EngineLimits) -> Self {
        let EngineLimits { pass_tokens, jobs_bytes } = limits;
        let scheduler = Scheduler::new(pass_tokens, jobs_bytes, parts.len());
        Self { parts, pass_tokens, scheduler, jobs: Vec::new() }
    }

    /// The same parts and limits, for tickets of another type.
    pub fn for_tickets<U>(self) -> Engine<U> {
        debug_assert!(self.is_idle());
        Engine {
            parts: self.parts,
            pass_tokens: self.pass_tokens,
            scheduler: self.scheduler,
            jobs: Vec::new(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.jobs.is_empty()
    }

    /// # Panics
    /// Unless there is one tree for each part.
    pub fn submit(&mut self, ticket: T, trees: Vec<Tree>) {
        assert_eq!(trees.len(), self.parts.len());
        debug_assert!(trees.iter().all(|tree| tree.token_count() > 0));
        let mut later_trees = VecDeque::from(trees);
        let first = later_trees.pop_front().expect("an engine has a part");
        let task = Task::new(first, &self.parts[0]);
        self.jobs.push(Job { ticket, logits: Vec::new(), task, later_trees });
    }

    /// Drops the jobs that are no longer wanted, and gives their tickets.
    pub fn cancel(&mut self, is_unwanted: impl Fn(&T) -> bool) -> Vec<T> {
        self.jobs.extract_if(.., |job| is_unwanted(&job.ticket)).map(|job| job.ticket).collect()
    }

    /// Each job's ticket and the tokens that it has left, oldest first, as a [`Turn`] numbers them.
    pub fn jobs(&mut self) -> impl Iterator<Item = (&mut T, usize)> {
        let demands = self.demands();
        self.jobs.iter_mut().zip(demands).map(|(job, demand)| {
            (
                &mut job.ticket,
                demand.tokens_left + job.later_trees.iter().map(Tree::token_count).sum::<usize>(),
            )
        })
    }

    /// Chooses the next pass, if there is any job. Nothing may be submitted or cancelled before it is run.
    pub fn next_turn(&mut self) -> Option<Turn> {
        self.scheduler.next(&self.demands())
    }

    /// Chooses a pass and runs it.
    pub fn step(&mut self) -> Result<Step<T>> {
        match self.next_turn() {
            Some(turn) => self.run(&turn),
            None => Ok(Step { tokens: 0, jobs: 0, finished: Vec::new() }),
        }
    }

    /// Runs one pass. After an error the device may be spoilt, and the engine must not be used again.
    pub fn run(&mut self, turn: &Turn) -> Result<Step<T>> {
        let demands = self.demands();
        let part = &self.parts[turn.model];
        let mut packed = Vec::new();
        let mut packed_shares = Vec::new();
        for (job, &share) in self.jobs.iter_mut().zip(&turn.shares).filter(|(_, share)| **share > 0) {
            if job.task.is_at_long_block(self.pass_tokens) {
                job.task.advance_long_block(part, share, self.pass_tokens)?;
            } else {
                packed.push(&mut job.task);
                packed_shares.push(share);
            }
        }
        if !packed.is_empty() {
            task::run_together(part, &mut packed, &packed_shares)?;
        }

        let tokens_left = |demands: &[Demand]| demands.iter().map(|demand| demand.tokens_left).sum::<usize>();
        Ok(Step {
            tokens: tokens_left(&demands) - tokens_left(&self.demands()),
            jobs: turn.shares.iter().filter(|&&share| share > 0).count(),
            finished: self.take_finished(),
        })
    }

    fn demands(&self) -> Vec<Demand> {
        let demand = |job: &Job<T>| Demand {
            model: job.logits.len(),
            tokens_left: job.task.tokens_left(&self.parts[job.logits.len()]),
            bytes: job.task.memory.bytes,
            has_begun: job.task.has_begun,
        };
        self.jobs.iter().map(demand).collect()
    }

    /// Moves each job whose task is done on to its next part, and gives those that have none.
    fn take_finished(&mut self) -> Vec<(T, Vec<Logits>)> {
        for job in &mut self.jobs {
            if job.task.tokens_left(&self.parts[job.logits.len()]) == 0 {
                job.logits.push(std::mem::take(&mut job.task.logits));
                if let Some(tree) = job.later_trees.pop_front() {
                    job.task = Task::new(tree, &self.parts[job.logits.len()]);
                }
            }
        }
        let finished = self.jobs.extract_if(.., |job| job.logits.len() == self.parts.len());
        finished.map(|job| (job.ticket, job.logits)).collect()
    }
}
