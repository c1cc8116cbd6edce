//! Runs prefix trees through one model in packed passes.
//!
//! A pass first takes every job that it can finish, so a short request waits for the pass under way and
//! no longer. What is left goes to one long job: the oldest and the nearest to done take turns. Nothing
//! starves, and few jobs hold a cache at once.

#[cfg(test)]
mod tests;
mod tree;
mod walk;

use std::rc::Rc;

use candle_core::Result;

pub use tree::{Tree, TreeBuilder};

use crate::model::{Cache, Footprint, Model};
use crate::ops::{Ops, Pass};
use walk::Walk;

pub struct Engine {
    ops: Rc<dyn Ops>,
    model: Model,
    budget: Budget,
    /// Oldest first.
    jobs: Vec<Job>,
    oldest_leads: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub pass_tokens: usize,
    pub footprint: Footprint,
    /// For the caches of all jobs that span passes.
    pub cache_bytes: u64,
}

/// What one pass did.
#[derive(Debug, Default)]
pub struct Step {
    pub tokens: usize,
    pub jobs: usize,
    /// Job ids, each with the logits of its reads.
    pub finished: Vec<(u64, Vec<Vec<f32>>)>,
}

struct Job {
    id: u64,
    tree: Tree,
    walk: Walk,
    cache: Cache,
    cache_bytes: u64,
    begun: bool,
    logits: Vec<Vec<f32>>,
}

impl Budget {
    /// The buffers of the largest ordinary pass.
    pub fn pass_bytes(&self) -> u64 {
        (self.pass_tokens + self.trickle()) as u64 * self.footprint.pass_token_bytes
    }

    /// A long job's tokens in a pass with short ones: only enough to keep moving, since they wait for it.
    fn trickle(&self) -> usize {
        self.pass_tokens.div_ceil(8)
    }

    /// The most that a job of this shape holds, beyond an ordinary pass's buffers.
    pub fn job_bytes(&self, longest_row: usize, leaves: usize, largest_block: usize) -> u64 {
        // A pass holds the states that it resumes from together with those that it saves.
        let states = 2 * (u64::from(leaves.max(1).ilog2()) + 1);
        longest_row as u64 * self.footprint.past_token_bytes
            + states * self.footprint.state_bytes
            + largest_block as u64 * self.footprint.pass_token_bytes
    }
}

impl Engine {
    pub fn new(ops: Rc<dyn Ops>, model: Model, budget: Budget) -> Self {
        Self { ops, model, budget, jobs: Vec::new(), oldest_leads: false }
    }

    pub fn model(&self) -> &Model {
        &self.model
    }

    pub fn is_idle(&self) -> bool {
        self.jobs.is_empty()
    }

    pub fn submit(&mut self, id: u64, tree: Tree) {
        self.jobs.push(Job {
            id,
            walk: Walk::new(&tree),
            cache: Cache::new(tree.longest_row()),
            cache_bytes: self.budget.job_bytes(tree.longest_row(), tree.leaves(), tree.largest_block()),
            begun: false,
            logits: vec![Vec::new(); tree.read_count],
            tree,
        });
    }

    pub fn cancel(&mut self, id: u64) {
        self.jobs.retain(|job| job.id != id);
    }

    /// Runs one pass. After an error the device may be spoilt, and the engine must not be used again.
    pub fn step(&mut self) -> Result<Step> {
        let shares = self.share_out();
        let mut pass = Pass::default();
        let (mut caches, mut results, mut resume_at) = (Vec::new(), Vec::new(), Vec::new());
        let (mut probes, mut destinations) = (Vec::new(), Vec::new());
        for (job, tokens) in self.jobs.iter_mut().zip(shares).filter(|(_, tokens)| *tokens > 0) {
            let share = job.walk.advance(&job.tree, caches.len(), tokens, &mut pass);
            for (number, probe) in share.probes {
                probes.push(probe);
                destinations.push((results.len(), number));
            }
            job.begun = true;
            caches.push(&mut job.cache);
            results.push(&mut job.logits);
            resume_at.push(share.resume_at);
        }
        if !pass.tokens.is_empty() {
            let logits = self.model.forward(&*self.ops, &pass, &mut caches, &probes)?;
            destinations
                .into_iter()
                .zip(logits)
                .for_each(|((job, read), logits)| results[job][read] = logits);
        }
        caches.iter_mut().zip(resume_at).for_each(|(cache, positions)| cache.keep_only_states_at(&positions));
        let jobs = caches.len();
        let finished =
            self.jobs.extract_if(.., |job| job.walk.remaining == 0).map(|job| (job.id, job.logits));
        Ok(Step { tokens: pass.tokens.len(), jobs, finished: finished.collect() })
    }

    /// How many tokens each job gets in the next pass.
    fn share_out(&mut self) -> Vec<usize> {
        let pass_tokens = self.budget.pass_tokens;
        let mut room = pass_tokens;
        let mut shares = vec![0; self.jobs.len()];
        for (job, share) in self.jobs.iter().zip(&mut shares) {
            if job.walk.remaining <= room {
                *share = job.walk.remaining;
                room -= *share;
            }
        }

        let held: u64 = self.jobs.iter().filter(|job| job.begun).map(|job| job.cache_bytes).sum();
        // A job alone is always tried: the start checked that the largest one fits.
        let fits = |job: &Job| job.begun || held == 0 || held + job.cache_bytes <= self.budget.cache_bytes;
        let long = || self.jobs.iter().enumerate().filter(|(_, job)| job.walk.remaining > pass_tokens);
        // While the oldest waits for memory no other may begin, or it could wait for ever.
        let blocked = long().next().is_some_and(|(_, oldest)| !fits(oldest));
        let mut candidates = long().filter(|(_, job)| if blocked { job.begun } else { fits(job) });
        let lead = if self.oldest_leads {
            candidates.next()
        } else {
            candidates.min_by_key(|(_, job)| job.walk.remaining)
        };
        if let Some((index, _)) = lead {
            shares[index] = if room == pass_tokens { pass_tokens } else { self.budget.trickle() };
        }
        self.oldest_leads = !self.oldest_leads;
        shares
    }
}
