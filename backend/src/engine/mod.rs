//! Runs jobs' trees through their models, in packed passes.
//!
//! A job has one tree for each part of its model, and runs them one after another. The scheduler
//! chooses each pass, and the engine only carries it out. A job begins from the prefix cache where it can.

mod cache;
mod prefixes;
mod reading;
mod reuse;
mod scheduler;
mod task;
#[cfg(test)]
mod tests;
mod trail;
mod walk;

use std::collections::VecDeque;
use std::rc::Rc;

use candle_core::Result;
use gavel_protocol::link::Owner;

pub use scheduler::Turn;
pub use task::Logits;

use crate::family::Family;
use crate::memory::{EngineLimits, Footprint};
use crate::model::{Head, Model};
use crate::ops::Ops;
use crate::tree::Tree;
use prefixes::Prefixes;
use scheduler::{Demand, Scheduler};
use task::Task;

/// `T` is whatever the caller knows a job by. It comes back with the job's logits.
pub struct Engine<T> {
    parts: Vec<Part>,
    pass_tokens: usize,
    scheduler: Scheduler,
    prefixes: Prefixes,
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
    /// For each of those, how many of its trees' tokens came from the prefix cache.
    pub cached_tokens: Vec<usize>,
}

struct Job<T> {
    ticket: T,
    /// `None` if it neither reads the prefix cache nor adds to it.
    owner: Option<Owner>,
    /// In the parts that are done.
    cached_tokens: usize,
    /// It waits while an older job computes this many of its tokens.
    awaited_tokens: usize,
    /// The part that `task` is for.
    part: usize,
    /// Of the parts that are done.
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
        let EngineLimits { pass_tokens, jobs_bytes, .. } = limits;
        let scheduler = Scheduler::new(pass_tokens, jobs_bytes, parts.len());
        Self { parts, pass_tokens, scheduler, prefixes: Prefixes::new(limits), jobs: Vec::new() }
    }

    /// The same parts and limits, for tickets of another type.
    pub fn for_tickets<U>(self) -> Engine<U> {
        debug_assert!(self.is_idle());
        Engine {
            parts: self.parts,
            pass_tokens: self.pass_tokens,
            scheduler: self.scheduler,
            prefixes: self.prefixes,
            jobs: Vec::new(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.jobs.is_empty()
    }

    /// What the prefix cache holds now.
    pub fn prefix_cache_bytes(&self) -> u64 {
        self.prefixes.bytes()
    }

    /// Adds a job for the first parts, which neither reads the prefix cache nor adds to it.
    pub fn submit(&mut self, ticket: T, trees: Vec<Tree>) {
        self.submit_to(0, None, ticket, trees);
    }

    /// The same for a job that shares prefixes with the others of its owner.
    pub fn submit_as(&mut self, owner: Owner, ticket: T, trees: Vec<Tree>) {
        self.submit_to(0, Some(owner), ticket, trees);
    }

    /// Adds a job whose trees are for the parts from `part` on.
    ///
    /// # Panics
    /// Unless it has a tree, and there is a part for each.
    pub fn submit_to(&mut self, part: usize, owner: Option<Owner>, ticket: T, trees: Vec<Tree>) {
        assert!(part + trees.len() <= self.parts.len());
        debug_assert!(trees.iter().all(|tree| tree.token_count() > 0));
        let mut later_trees = VecDeque::from(trees);
        let first = later_trees.pop_front().expect("a job has a tree");
        let task = self.prefixes.task(owner, part, &self.parts[part], first);
        self.jobs.push(Job {
            ticket,
            owner,
            cached_tokens: 0,
            awaited_tokens: 0,
            part,
            logits: Vec::new(),
            task,
            later_trees,
        });
    }

    /// Drops the jobs that are no longer wanted, and gives their tickets.
    pub fn cancel(&mut self, is_unwanted: impl Fn(&T) -> bool) -> Result<Vec<T>> {
        let mut tickets = Vec::new();
        for mut job in self.jobs.extract_if(.., |job| is_unwanted(&job.ticket)) {
            self.prefixes.save_interrupted(&mut job.task)?;
            tickets.push(job.ticket);
        }
        Ok(tickets)
    }

    /// Each job's ticket and the tokens that it has yet to compute itself, oldest first, as a [`Turn`] numbers them.
    pub fn jobs(&mut self) -> impl Iterator<Item = (&mut T, usize)> {
        let demands = self.demands();
        self.jobs.iter_mut().zip(demands).map(|(job, demand)| {
            let later_tokens: usize = job.later_trees.iter().map(Tree::token_count).sum();
            (&mut job.ticket, demand.tokens_left - job.awaited_tokens + later_tokens)
        })
    }

    /// Chooses the next pass, if there is any job. Nothing may be submitted or cancelled before it is run.
    pub fn next_turn(&mut self) -> Option<Turn> {
        // A turn is chosen again only if the cache has shrunk for it, so this ends.
        loop {
            self.look_up_prefixes();
            let turn = self.schedule()?;
            let tasks = self.jobs.iter_mut().map(|job| &mut job.task);
            if self.prefixes.make_room(tasks.zip(turn.shares.iter().copied())) {
                return Some(turn);
            }
        }
    }

    /// Chooses a pass and runs it.
    pub fn step(&mut self) -> Result<Step<T>> {
        match self.next_turn() {
            Some(turn) => self.run(&turn),
            None => Ok(Step { tokens: 0, jobs: 0, finished: Vec::new(), cached_tokens: Vec::new() }),
        }
    }

    /// Runs one pass. After an error the device may be spoilt, and the engine must not be used again.
    pub fn run(&mut self, turn: &Turn) -> Result<Step<T>> {
        let demands = self.demands();
        let part = &self.parts[turn.model];
        let mut packed = Vec::new();
        let mut packed_shares = Vec::new();
        for (job, &share) in self.jobs.iter_mut().zip(&turn.shares).filter(|(_, share)| **share > 0) {
            if !job.task.has_begun {
                self.prefixes.begin(&mut job.task, share)?;
            }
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
        for job in &mut self.jobs {
            self.prefixes.save_completed(&mut job.task)?;
        }

        let tokens_left = |demands: &[Demand]| demands.iter().map(|demand| demand.tokens_left).sum::<usize>();
        let tokens = tokens_left(&demands) - tokens_left(&self.demands());
        let finished = self.take_finished();
        Ok(Step {
            tokens,
            jobs: turn.shares.iter().filter(|&&share| share > 0).count(),
            cached_tokens: finished.iter().map(|job| job.cached_tokens).collect(),
            finished: finished.into_iter().map(|job| (job.ticket, job.logits)).collect(),
        })
    }

    fn look_up_prefixes(&mut self) {
        for index in 0..self.jobs.len() {
            let (older, rest) = self.jobs.split_at_mut(index);
            let job = &mut rest[0];
            self.prefixes.look_up(&mut job.task);
            let mut gains = older.iter().map(|older| self.prefixes.awaited_tokens(&job.task, &older.task));
            job.awaited_tokens = gains.find(|&tokens| tokens > 0).unwrap_or(0);
        }
    }

    /// Asks the scheduler for a pass of the jobs that wait for no other's prefix. The oldest is always one.
    fn schedule(&mut self) -> Option<Turn> {
        let ready: Vec<_> =
            (0..self.jobs.len()).filter(|&index| self.jobs[index].awaited_tokens == 0).collect();
        let demands = self.demands();
        let turn = self.scheduler.next(&Vec::from_iter(ready.iter().map(|&index| demands[index])))?;
        let mut shares = vec![0; self.jobs.len()];
        for (&index, &share) in ready.iter().zip(&turn.shares) {
            shares[index] = share;
        }
        Some(Turn { shares, ..turn })
    }

    fn demands(&self) -> Vec<Demand> {
        let demand = |job: &Job<T>| Demand {
            model: job.part,
            tokens_left: job.task.tokens_left(&self.parts[job.part]),
            bytes: job.task.memory.bytes,
            has_begun: job.task.has_begun,
        };
        self.jobs.iter().map(demand).collect()
    }

    /// Moves each job whose task is done on to its next part, and gives those that have none.
    fn take_finished(&mut self) -> Vec<Job<T>> {
        let is_done = |job: &Job<T>| job.task.tokens_left(&self.parts[job.part]) == 0;
        for job in self.jobs.iter_mut().filter(|job| is_done(job)) {
            self.prefixes.forget_if_spoilt(&job.task);
            job.cached_tokens += job.task.cached_tokens();
            job.logits.push(std::mem::take(&mut job.task.logits));
            if let Some(tree) = job.later_trees.pop_front() {
                job.part += 1;
                job.task = self.prefixes.task(job.owner, job.part, &self.parts[job.part], tree);
            }
        }
        self.jobs.extract_if(.., |job| is_done(job)).collect()
    }
}
