//! How tasks and the prefix cache share the engine's memory, and pass tensors to each other.
//!
//! The scheduler may give all of that memory to jobs, and the cache keeps to what they leave. A task that
//! has not begun holds no entry: if its entry goes, it merely has more to compute.

use candle_core::Result;
use gavel_protocol::link::Owner;

use super::Part;
use super::cache::{Cache, is_most_of};
use super::reuse::{LEAST_TOKENS, Reuse};
use super::task::Task;
use crate::memory::EngineLimits;
use crate::tree::Tree;

pub struct Prefixes {
    cache: Cache,
    limits: EngineLimits,
}

impl Prefixes {
    pub fn new(limits: EngineLimits) -> Self {
        Self { cache: Cache::default(), limits }
    }

    pub fn bytes(&self) -> u64 {
        self.cache.bytes()
    }

    /// A task for part number `number`. It uses the cache if there is one and it has an owner.
    pub fn task(&self, owner: Option<Owner>, number: usize, part: &Part, tree: Tree) -> Task {
        let owner = owner.filter(|_| self.limits.prefix_cache_bytes > 0);
        let reuse = owner.and_then(|owner| Reuse::new(owner, number, &tree.trunk, part.footprint));
        let mut task = Task::new(tree, part, reuse);
        self.look_up(&mut task);
        task
    }

    /// Tells a task that has not begun what the cache holds for it now.
    pub fn look_up(&self, task: &mut Task) {
        if !task.has_begun
            && let Some(reuse) = &mut task.reuse
        {
            reuse.choose(&self.cache, self.limits.prefix_cache_bytes);
        }
    }

    /// A task that fits in a pass as it is never waits for another's prefix.
    pub fn may_wait(&self, task: &Task) -> bool {
        task.reuse.is_some() && !task.has_begun && task.unwalked_tokens() > self.limits.pass_tokens
    }

    /// The tokens that `task` will find in the cache by waiting for `older`, or 0 if it should not wait. It waits when
    /// most of what `older` is about to save is its own too.
    pub fn awaited_tokens(&self, task: &Task, older: &Task) -> usize {
        let (Some(own), Some(other)) = (&task.reuse, &older.reuse) else { return 0 };
        let Some(end) = other.points.last() else { return 0 };
        let gain = own.gain_from(other);
        if gain >= LEAST_TOKENS && is_most_of(gain, end - other.cached_tokens()) { gain } else { 0 }
    }

    /// Makes room for a pass that gives each task this share. It is false if that cost a task its hit, so that the
    /// pass has to be chosen again.
    pub fn make_room<'a>(&mut self, shares: impl Iterator<Item = (&'a mut Task, usize)>) -> bool {
        let mut room = self.limits.jobs_bytes;
        let mut begun = Vec::new();
        let mut beginning = Vec::new();
        for (task, share) in shares.filter(|(task, share)| task.has_begun || *share > 0) {
            if task.has_begun || self.spans_passes(task, share) {
                room = room.saturating_sub(task.memory.bytes);
            }
            if task.has_begun {
                begun.push(task);
            } else {
                beginning.push(task);
            }
        }
        let mut hits = Vec::new();
        for reuse in beginning.iter().filter_map(|task| task.reuse.as_ref()) {
            if let Some(hit) = &reuse.hit {
                self.cache.touch(reuse.scope, hit);
                hits.push((reuse.scope, hit.clone()));
            }
        }

        // Saving is optional, and never worth the loss of a hit.
        let hit_bytes: u64 = hits.iter().map(|(scope, hit)| self.cache.bytes_of(*scope, hit)).sum();
        let beside_hits = room.saturating_sub(hit_bytes.min(self.cache.bytes()));
        let mut for_saving = beside_hits.min(self.limits.prefix_cache_bytes);
        for task in begun.into_iter().chain(beginning) {
            let bytes = task.reuse.as_ref().map_or(0, Reuse::saving_bytes);
            if bytes <= for_saving {
                for_saving -= bytes;
                room -= bytes;
            } else {
                task.stop_saving();
            }
        }
        self.cache.shrink_to(room);
        hits.iter().all(|(scope, hit)| self.cache.get(*scope, hit).is_some())
    }

    /// Readies a task for its first pass, for which room has been made.
    pub fn begin(&self, task: &mut Task, share: usize) -> Result<()> {
        let entry = task.reuse.as_ref().and_then(|reuse| self.cache.get(reuse.scope, reuse.hit.as_ref()?));
        let spans_passes = self.spans_passes(task, share);
        task.begin(entry, spans_passes)
    }

    /// Takes a task's prefix if it has computed as far as its last point.
    pub fn save_completed(&mut self, task: &mut Task) -> Result<()> {
        let end = task.reuse.as_ref().and_then(|reuse| reuse.points.last());
        if task.has_begun && end.is_some_and(|&end| end <= task.trunk_progress()) {
            self.save(task)?;
        }
        Ok(())
    }

    /// Takes what a cancelled task has computed of its trunk, since its caller is likely to try again.
    pub fn save_interrupted(&mut self, task: &mut Task) -> Result<()> {
        let computed = task.trunk_progress();
        let Some(reuse) = &mut task.reuse else { return Ok(()) };
        if reuse.points.is_empty() || computed < reuse.cached_tokens() + LEAST_TOKENS {
            return Ok(());
        }
        // Its next pass would have resumed there, so its past holds all that a point does.
        reuse.points.retain(|&point| point < computed);
        reuse.points.push(computed);
        self.save(task)
    }

    /// Attention gives a later key a weight of zero, and zero times NaN is NaN. So a token that is not finite spoils the
    /// positions before it in its pass, which sound prompts may share. Which entries descend from those is not known.
    pub fn forget_if_spoilt(&mut self, task: &Task) {
        if let Some(reuse) = &task.reuse
            && task.logits.iter().flatten().any(|logit| !logit.is_finite())
        {
            self.cache.forget(reuse.scope);
        }
    }

    /// Any copy that this makes fits in the room that was made for the task's saving.
    fn save(&mut self, task: &mut Task) -> Result<()> {
        let capacity = self.limits.prefix_cache_bytes;
        let Some(reuse) = &task.reuse else { return Ok(()) };
        let Some(&end) = reuse.points.last() else { return Ok(()) };
        let mut positions = task.past.positions();
        let mut sharing = Vec::new();
        for &position in &reuse.points {
            let point = (position, task.past.point(position)?);
            if is_most_of(position, end) {
                sharing.push(point);
            } else {
                self.cache.insert(
                    reuse.scope,
                    &reuse.tokens()[..position],
                    positions.first(position)?,
                    vec![point],
                );
            }
        }
        if !reuse.can_keep_whole(positions.bytes(), capacity) {
            positions = positions.first(end)?;
        }
        self.cache.insert(reuse.scope, &reuse.tokens()[..end], positions, sharing);
        self.cache.shrink_to(capacity);
        task.stop_saving();
        Ok(())
    }

    fn spans_passes(&self, task: &Task, share: usize) -> bool {
        task.unwalked_tokens() > share.min(self.limits.pass_tokens)
    }
}
