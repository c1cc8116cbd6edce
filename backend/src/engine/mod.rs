//! Runs jobs' trees through their models, in packed passes.
//!
//! A job has one tree for each part of its model, and runs them one after another. The scheduler
//! chooses each pass, and the engine only carries it out. A job begins from the prefix cache where it can.

mod cache;
mod prefixes;
mod reading;
mod reuse;
mod task;
#[cfg(test)]
mod tests;
mod trail;
mod walk;

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

use candle_core::Result;
use gavel_protocol::link::{Owner, Shed};
use gavel_scheduler::{Pass, Scheduler, Terms};

pub use task::Logits;

use crate::family::Family;
use crate::memory::{EngineLimits, Footprint};
use crate::model::{Head, Model};
use crate::ops::Ops;
use crate::tree::Tree;
use prefixes::Prefixes;
use task::Task;

/// `T` is whatever the caller knows a job by. It comes back with the job's logits.
pub struct Engine<T> {
    parts: Vec<Part>,
    limits: EngineLimits,
    scheduler: Scheduler,
    prefixes: Prefixes,
    /// Oldest first.
    jobs: Vec<Job<T>>,
}

/// One checkpoint, on the device. A clone shares its weights.
#[derive(Clone)]
pub struct Part {
    model: Rc<Model>,
    head: Rc<Head>,
    footprint: Footprint,
}

/// What one pass did.
pub struct Step<T> {
    pub tokens: usize,
    pub jobs: usize,
    pub took: Duration,
    /// Each with its logits, by part.
    pub finished: Vec<(T, Vec<Logits>)>,
    /// For each of those, how many of its trees' tokens came from the prefix cache.
    pub cached_tokens: Vec<usize>,
}

struct Job<T> {
    ticket: T,
    terms: Terms,
    /// Whose prefixes it reads and adds to. The backend's own jobs leave the cache alone.
    cache_owner: Option<Owner>,
    tokens_done: usize,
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
        Ok(Self { head: Head::load(&family.head, &model)?.into(), model: model.into(), footprint })
    }
}

impl<T> Engine<T> {
    pub fn new(parts: Vec<Part>, limits: EngineLimits) -> Self {
        let scheduler = Scheduler::new(limits.pass_tokens, limits.jobs_bytes, parts.len());
        Self { parts, limits, scheduler, prefixes: Prefixes::new(limits), jobs: Vec::new() }
    }

    /// Gives a new engine with the same parts and limits, for tickets of another type.
    pub fn for_tickets<U>(self) -> Engine<U> {
        debug_assert!(self.is_idle());
        Engine::new(self.parts, self.limits)
    }

    pub fn scheduler(&mut self) -> &mut Scheduler {
        &mut self.scheduler
    }

    pub fn is_idle(&self) -> bool {
        self.jobs.is_empty()
    }

    /// What the prefix cache holds now.
    pub fn prefix_cache_bytes(&self) -> u64 {
        self.prefixes.bytes()
    }

    /// Adds one of the backend's own jobs, for the first parts.
    pub fn submit(&mut self, ticket: T, trees: Vec<Tree>) {
        self.submit_to(0, None, ticket, trees);
    }

    /// Adds a job whose trees are for the parts from `part` on. Without `terms` it is one of the backend's own,
    /// which has no deadline and leaves the prefix cache alone.
    ///
    /// # Panics
    /// Unless it has a tree, and there is a part for each.
    pub fn submit_to(&mut self, part: usize, terms: Option<Terms>, ticket: T, trees: Vec<Tree>) {
        assert!(part + trees.len() <= self.parts.len());
        debug_assert!(trees.iter().all(|tree| tree.token_count() > 0));
        let mut later_trees = VecDeque::from(trees);
        let first = later_trees.pop_front().expect("a job has a tree");
        let cache_owner = terms.map(|terms| terms.owner);
        let task = self.prefixes.task(cache_owner, part, &self.parts[part], first);
        self.jobs.push(Job {
            ticket,
            terms: terms.unwrap_or_else(|| without_deadline(Owner::default())),
            cache_owner,
            tokens_done: 0,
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

    /// Gives the id and the refusal of each job that cannot finish in time. Cancel those.
    pub fn late_jobs(&mut self) -> Vec<(u64, Shed)> {
        self.look_up_prefixes();
        self.scheduler.shed_late_jobs(&self.schedulable(), Instant::now())
    }

    /// The jobs' tickets, oldest first, as a [`Pass`] numbers them.
    pub fn tickets(&mut self) -> impl Iterator<Item = &mut T> {
        self.jobs.iter_mut().map(|job| &mut job.ticket)
    }

    /// The jobs as the scheduler sees them, in the same order.
    pub fn schedulable(&self) -> Vec<gavel_scheduler::Job> {
        let describe = |job: &Job<T>| {
            let in_this_part = job.task.tokens_left(&self.parts[job.part]);
            let later_tokens: usize = job.later_trees.iter().map(Tree::token_count).sum();
            gavel_scheduler::Job {
                terms: job.terms,
                model: job.part,
                tokens_done: job.tokens_done,
                tokens_left: in_this_part - job.awaited_tokens + later_tokens,
                tokens_ready: if job.awaited_tokens == 0 { in_this_part } else { 0 },
                bytes: job.task.memory.bytes,
                holds_memory: job.task.has_begun,
            }
        };
        self.jobs.iter().map(describe).collect()
    }

    /// Chooses the next pass, if there is any job. Nothing may be submitted or cancelled before it is run.
    pub fn next_pass(&mut self) -> Option<Pass> {
        // A pass is chosen again only if the cache has shrunk for it, so this ends.
        loop {
            self.look_up_prefixes();
            let pass = self.scheduler.next_pass(&self.schedulable(), Instant::now())?;
            let tasks = self.jobs.iter_mut().map(|job| &mut job.task);
            if self.prefixes.make_room(tasks.zip(pass.tokens.iter().copied())) {
                return Some(pass);
            }
        }
    }

    /// Chooses a pass and runs it.
    pub fn step(&mut self) -> Result<Step<T>> {
        let pass = self.next_pass().unwrap_or(Pass { model: 0, tokens: Vec::new() });
        self.run(&pass)
    }

    /// Runs one pass. After an error the device may be spoilt, and the engine must not be used again.
    pub fn run(&mut self, pass: &Pass) -> Result<Step<T>> {
        let before = self.schedulable();
        let began = Instant::now();
        self.compute(pass)?;
        let took = began.elapsed();

        // A block cannot be cut, so a job may have done more or fewer tokens than it was given.
        let after = self.schedulable();
        let tokens = before.iter().zip(after).map(|(before, after)| before.tokens_left - after.tokens_left);
        let done = Pass { model: pass.model, tokens: tokens.collect() };
        for (job, tokens) in self.jobs.iter_mut().zip(&done.tokens) {
            job.tokens_done += tokens;
        }
        self.scheduler.finish_pass(&before, &done, took, Instant::now());
        let finished = self.take_finished();
        Ok(Step {
            tokens: done.tokens.iter().sum(),
            jobs: pass.tokens.iter().filter(|&&tokens| tokens > 0).count(),
            took,
            cached_tokens: finished.iter().map(|job| job.cached_tokens).collect(),
            finished: finished.into_iter().map(|job| (job.ticket, job.logits)).collect(),
        })
    }

    fn compute(&mut self, pass: &Pass) -> Result<()> {
        let part = &self.parts[pass.model];
        let pass_tokens = self.limits.pass_tokens;
        let mut packed = Vec::new();
        let mut packed_shares = Vec::new();
        for (job, &share) in self.jobs.iter_mut().zip(&pass.tokens).filter(|(_, share)| **share > 0) {
            if !job.task.has_begun {
                self.prefixes.begin(&mut job.task, share)?;
            }
            if job.task.is_at_long_block(pass_tokens) {
                job.task.advance_long_block(part, share, pass_tokens)?;
            } else {
                packed.push(&mut job.task);
                packed_shares.push(share);
            }
        }
        if !packed.is_empty() {
            task::run_together(part, &mut packed, &packed_shares)?;
        }
        self.jobs.iter_mut().try_for_each(|job| self.prefixes.save_completed(&mut job.task))
    }

    fn look_up_prefixes(&mut self) {
        for index in 0..self.jobs.len() {
            let (older, rest) = self.jobs.split_at_mut(index);
            let job = &mut rest[0];
            self.prefixes.look_up(&mut job.task);
            // Most jobs have no prefix to wait for, and comparing each with all the others would outlast a short pass.
            let older = if self.prefixes.may_wait(&job.task) { older } else { &mut [] };
            let mut gains = older.iter().map(|older| self.prefixes.awaited_tokens(&job.task, &older.task));
            job.awaited_tokens = gains.find(|&tokens| tokens > 0).unwrap_or(0);
        }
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
                job.task = self.prefixes.task(job.cache_owner, job.part, &self.parts[job.part], tree);
            }
        }
        self.jobs.extract_if(.., |job| is_done(job)).collect()
    }
}

fn without_deadline(owner: Owner) -> Terms {
    Terms { id: 0, owner, arrived: Instant::now(), timeout: Duration::MAX, is_suspect: false }
}
