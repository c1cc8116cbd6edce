//! Decides which cached prefix a tree resumes from, and which of its own prefixes it saves.

use gavel_protocol::link::Owner;

use super::cache::{Cache, Hit, ResumeRule, Scope, bookkeeping_bytes, is_at_least_half};
use crate::memory::Footprint;
use crate::row::{Landmarks, shared_length};
use crate::tree::Trunk;

/// A prefix of fewer tokens than this is neither saved nor resumed.
pub const MIN_PREFIX_TOKENS: usize = 16;
/// A point is saved only if it lies this many tokens past the one before, or is sure to be used. Saving one
/// takes the time of a token or two, and the memory of hundreds of positions.
const TOKENS_PER_POINT: usize = 64;
/// Saving copies every position, and copying this many takes about as long as computing one.
const COPIES_PER_TOKEN: usize = 64;
/// When a state grows, its last word and closing brackets change. They lie within this many tokens of its
/// end.
const UNSETTLED_TOKENS: usize = 16;
/// With this many tokens to compute, one more point costs little, so the trunk's very end gets one too.
const LONG_TRUNK_TOKENS: usize = 512;

pub struct Reuse {
    pub scope: Scope,
    trunk: Trunk,
    footprint: Footprint,
    pub hit: Option<Hit>,
    /// The positions at which it has yet to save a prefix, in ascending order.
    pub points: Vec<usize>,
    /// The value of [`Cache::changes`] when `hit` and `points` were chosen.
    chosen_at: Option<u64>,
}

impl Reuse {
    /// Gives `None` for a trunk that is too short to be worth caching.
    pub fn new(owner: Owner, part: usize, trunk: &Trunk, footprint: Footprint) -> Option<Self> {
        if trunk.tokens().len() < MIN_PREFIX_TOKENS {
            return None;
        }
        let resumes = if trunk.is_block {
            ResumeRule::AfterBlock
        } else if footprint.needs_points() {
            ResumeRule::AtPoints
        } else {
            ResumeRule::Anywhere
        };
        let scope = Scope { owner, part, resumes };
        Some(Self { scope, trunk: trunk.clone(), footprint, hit: None, points: Vec::new(), chosen_at: None })
    }

    pub fn tokens(&self) -> &[u32] {
        self.trunk.tokens()
    }

    pub fn cached_tokens(&self) -> usize {
        self.hit.as_ref().map_or(0, |hit| hit.length)
    }

    /// Chooses the hit and the points from the cache's present contents. The new entries will fit in
    /// `capacity` bytes.
    pub fn choose(&mut self, cache: &Cache, capacity: u64) {
        if self.chosen_at == Some(cache.changes()) {
            return;
        }
        self.chosen_at = Some(cache.changes());
        self.hit = cache.find(self.scope, self.tokens()).filter(|hit| hit.length >= MIN_PREFIX_TOKENS);
        self.points.clear();
        let end = self.longest_within(capacity);
        if end < self.cached_tokens() + MIN_PREFIX_TOKENS.max(end / COPIES_PER_TOKEN) {
            return;
        }
        match self.scope.resumes {
            ResumeRule::AfterBlock if end < self.tokens().len() => {}
            ResumeRule::AfterBlock | ResumeRule::Anywhere => self.points.push(end),
            ResumeRule::AtPoints => {
                self.choose_points(cache.longest_match(self.scope, self.tokens()), end);
                while self.saving_bytes() > capacity {
                    self.points.remove(0);
                }
            }
        }
    }

    /// Counts the further tokens that it would find in the cache once `other` has saved its points.
    pub fn gain_from(&self, other: &Self) -> usize {
        let Some(&end) = other.points.last().filter(|_| self.scope == other.scope) else { return 0 };
        let shared = shared_length(self.tokens(), &other.tokens()[..end]);
        let usable = match self.scope.resumes {
            ResumeRule::Anywhere => shared,
            ResumeRule::AtPoints => other.points.iter().copied().rfind(|&point| point <= shared).unwrap_or(0),
            ResumeRule::AfterBlock if self.tokens() == other.tokens() => end,
            ResumeRule::AfterBlock => 0,
        };
        usable.saturating_sub(self.cached_tokens())
    }

    /// Gives an upper bound on the memory of the entries that it has yet to save.
    pub fn saving_bytes(&self) -> u64 {
        self.entries_bytes(&self.points)
    }

    /// Gives an upper bound on the memory of entries at these ascending positions.
    fn entries_bytes(&self, points: &[usize]) -> u64 {
        let Some(&end) = points.last() else { return 0 };
        let mut bytes = self.footprint.positions_bytes(end);
        for &point in points {
            bytes += self.footprint.point_bytes(point) + bookkeeping_bytes(point);
            if !is_at_least_half(point, end) {
                bytes += self.footprint.positions_bytes(point);
            }
        }
        bytes
    }

    /// Tells whether the cache should take the task's keys and values as they are, instead of copying the
    /// prefix out of them. They take `bytes`, which includes room for the task's questions.
    pub fn can_keep_whole(&self, bytes: u64, capacity: u64) -> bool {
        let needed = self.footprint.positions_bytes(self.points.last().copied().unwrap_or(0));
        let excess = bytes.saturating_sub(needed);
        excess <= needed / 2 && self.saving_bytes() + excess <= capacity
    }

    /// Puts points where later prompts are likely to diverge from this one: after the layout's fixed opening,
    /// near where this one diverged from a cached prompt, just before the state's end, and before the
    /// questions.
    fn choose_points(&mut self, longest_match: usize, end: usize) {
        let Landmarks { opening_end, state_end } = self.trunk.landmarks;
        let mut latest = self.cached_tokens();
        if (latest + MIN_PREFIX_TOKENS..=end).contains(&opening_end) {
            self.points.push(opening_end);
            latest = opening_end;
        }
        let settled = |length: usize| length.saturating_sub(UNSETTLED_TOKENS);
        let mut candidates = [settled(longest_match), settled(state_end), end];
        candidates.sort_unstable();
        for candidate in candidates {
            if (latest + TOKENS_PER_POINT..=end).contains(&candidate) {
                self.points.push(candidate);
                latest = candidate;
            }
        }
        if latest < end && end >= self.cached_tokens() + LONG_TRUNK_TOKENS {
            self.points.push(end);
        }
    }

    /// Finds the most tokens of the trunk that one entry of at most `capacity` bytes can hold.
    fn longest_within(&self, capacity: u64) -> usize {
        let mut fits = 0;
        let mut too_long = self.tokens().len() + 1;
        while too_long - fits > 1 {
            let middle = fits.midpoint(too_long);
            if self.entries_bytes(&[middle]) <= capacity {
                fits = middle;
            } else {
                too_long = middle;
            }
        }
        fits
    }
}
