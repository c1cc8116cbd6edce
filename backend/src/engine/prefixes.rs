//! Moves tensors between tasks and the prefix cache, and divides the engine's memory between the two.
//!
//! The scheduler may give all of that memory to jobs, and the cache uses what they leave. A task that has not
//! begun does not pin its entry. If the entry is evicted, the task only has more to compute.

use candle_core::Result;
use gavel_protocol::link::Owner;

use super::Part;
use super::cache::{Cache, is_at_least_half};
use super::reuse::{MIN_PREFIX_TOKENS, Reuse};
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

    /// Creates a task for part `number`. The task uses the cache if the cache is on and `owner` is given.
    pub fn task(&self, owner: Option<Owner>, number: usize, part: &Part, tree: Tree) -> Task {
        let owner = owner.filter(|_| self.limits.prefix_cache_bytes > 0);
        let reuse = owner.and_then(|owner| Reuse::new(owner, number, &tree.trunk, part.footprint));
        let mut task = Task::new(tree, part, reuse);
        self.look_up(&mut task);
        task
    }

    /// Updates the cache hit of a task that has not begun.
    pub fn look_up(&self, task: &mut Task) {
        if !task.has_begun
            && let Some(reuse) = &mut task.reuse
        {
            reuse.choose(&self.cache, self.limits.prefix_cache_bytes);
        }
    }

    /// Tells whether a task may wait for another task to compute their common prefix. One that fits in a
    /// single pass never waits.
    pub fn may_wait(&self, task: &Task) -> bool {
        task.reuse.is_some() && !task.has_begun && task.unscheduled_tokens() > self.limits.pass_tokens
    }

    /// Gives the number of tokens that `task` saves by waiting for `older`, or 0 if it should not wait. It
    /// waits if it shares most of what `older` is about to add to the cache.
    pub fn awaited_tokens(&self, task: &Task, older: &Task) -> usize {
        let (Some(own), Some(other)) = (&task.reuse, &older.reuse) else { return 0 };
        let Some(end) = other.points.last() else { return 0 };
        let gain = own.gain_from(other);
        if gain >= MIN_PREFIX_TOKENS && is_at_least_half(gain, end - other.cached_tokens()) {
            gain
        } else {
            0
        }
    }

    /// Evicts entries to make room for a pass that gives each task its share of tokens. It returns false if
    /// that evicted a task's hit, in which case the pass must be chosen again.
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

        // Saving a prefix is optional, so it never gets memory that a hit is using.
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

    /// Prepares a task for its first pass. Call it after [`Self::make_room`].
    pub fn begin(&self, task: &mut Task, share: usize) -> Result<()> {
        let entry = task.reuse.as_ref().and_then(|reuse| self.cache.get(reuse.scope, reuse.hit.as_ref()?));
        let spans_passes = self.spans_passes(task, share);
        task.begin(entry, spans_passes)
    }

    /// Adds a task's prefix to the cache, once the task has computed all of it.
    pub fn save_completed(&mut self, task: &mut Task) -> Result<()> {
        let end = task.reuse.as_ref().and_then(|reuse| reuse.points.last());
        if task.has_begun && end.is_some_and(|&end| end <= task.trunk_progress()) {
            self.save(task)?;
        }
        Ok(())
    }

    /// Caches the part of its trunk that a cancelled task has computed, since its caller is likely to try
    /// again.
    pub fn save_interrupted(&mut self, task: &mut Task) -> Result<()> {
        let computed = task.trunk_progress();
        let Some(reuse) = &mut task.reuse else { return Ok(()) };
        if reuse.points.is_empty() || computed < reuse.cached_tokens() + MIN_PREFIX_TOKENS {
            return Ok(());
        }
        // The task's next pass would have resumed here, so its past has all that a point needs.
        reuse.points.retain(|&point| point < computed);
        reuse.points.push(computed);
        self.save(task)
    }

    /// Empties the task's scope of the cache if one of its results is not finite. Attention gives a later
    /// token a weight of zero, but zero times NaN is NaN. So one bad token corrupts the earlier positions of
    /// its pass, and we do not track which entries were made from those.
    pub fn forget_if_spoilt(&mut self, task: &Task) {
        if let Some(reuse) = &task.reuse
            && task.logits.iter().flatten().any(|logit| !logit.is_finite())
        {
            self.cache.forget(reuse.scope);
        }
    }

    /// Adds an entry for each of the task's points. [`Self::make_room`] has reserved the memory for any copy.
    fn save(&mut self, task: &mut Task) -> Result<()> {
        let capacity = self.limits.prefix_cache_bytes;
        let Some(reuse) = &task.reuse else { return Ok(()) };
        let Some(&end) = reuse.points.last() else { return Ok(()) };
        let mut positions = task.past.positions();
        let mut sharing = Vec::new();
        for &position in &reuse.points {
            let point = (position, task.past.point(position)?);
            if is_at_least_half(position, end) {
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
        task.unscheduled_tokens() > share.min(self.limits.pass_tokens)
    }
}
