//! What one tree takes from the prefix cache, and at which positions it adds to it.

use gavel_protocol::link::Owner;

use super::cache::{Cache, Hit, Resumes, Scope, bookkeeping_bytes, is_most_of};
use crate::memory::Footprint;
use crate::row::{Landmarks, shared_length};
use crate::tree::Trunk;

/// A prefix of fewer tokens than this is neither saved nor resumed.
pub const LEAST_TOKENS: usize = 16;
/// A point takes as long to save as a token or two take to compute, and the memory of hundreds of positions.
/// So it must spare this many tokens, unless it is sure to be used.
const TOKENS_PER_POINT: usize = 64;
/// Saving copies every position, and copying this many takes about as long as computing one.
const COPIES_PER_TOKEN: usize = 64;
/// A state that grows changes in its last word and its closing brackets, which lie within this many tokens.
const UNSETTLED_TOKENS: usize = 16;
/// Beside this much work a second point costs nothing, so that a state's very end gets one too.
const LONG_TRUNK: usize = 512;

pub struct Reuse {
    pub scope: Scope,
    trunk: Trunk,
    footprint: Footprint,
    pub hit: Option<Hit>,
    /// The rising positions at which it is yet to save.
    pub points: Vec<usize>,
    /// The cache's count of changes when those two were chosen.
    chosen_at: Option<u64>,
}

impl Reuse {
    /// `None` for a trunk that is too short to matter.
    pub fn new(owner: Owner, part: usize, trunk: &Trunk, footprint: Footprint) -> Option<Self> {
        if trunk.tokens().len() < LEAST_TOKENS {
            return None;
        }
        let resumes = if trunk.is_block {
            Resumes::AfterBlock
        } else if footprint.needs_points() {
            Resumes::AtPoints
        } else {
            Resumes::Anywhere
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

    /// Chooses the hit and the points for the cache as it is now. What it saves will fit in `capacity`.
    pub fn choose(&mut self, cache: &Cache, capacity: u64) {
        if self.chosen_at == Some(cache.changes()) {
            return;
        }
        self.chosen_at = Some(cache.changes());
        self.hit = cache.find(self.scope, self.tokens()).filter(|hit| hit.length >= LEAST_TOKENS);
        self.points.clear();
        let end = self.longest_within(capacity);
        if end < self.cached_tokens() + LEAST_TOKENS.max(end / COPIES_PER_TOKEN) {
            return;
        }
        match self.scope.resumes {
            Resumes::AfterBlock if end < self.tokens().len() => {}
            Resumes::AfterBlock | Resumes::Anywhere => self.points.push(end),
            Resumes::AtPoints => {
                self.choose_points(cache.known_length(self.scope, self.tokens()), end);
                while self.saving_bytes() > capacity {
                    self.points.remove(0);
                }
            }
        }
    }

    /// How many more of its tokens it would find in the cache once `other` has saved its points.
    pub fn gain_from(&self, other: &Self) -> usize {
        let Some(&end) = other.points.last().filter(|_| self.scope == other.scope) else { return 0 };
        let shared = shared_length(self.tokens(), &other.tokens()[..end]);
        let usable = match self.scope.resumes {
            Resumes::Anywhere => shared,
            Resumes::AtPoints => other.points.iter().copied().rfind(|&point| point <= shared).unwrap_or(0),
            Resumes::AfterBlock if self.tokens() == other.tokens() => end,
            Resumes::AfterBlock => 0,
        };
        usable.saturating_sub(self.cached_tokens())
    }

    /// An upper bound on what the entries that it is yet to save will take.
    pub fn saving_bytes(&self) -> u64 {
        self.entries_bytes(&self.points)
    }

    /// The same for entries at these rising positions.
    fn entries_bytes(&self, points: &[usize]) -> u64 {
        let Some(&end) = points.last() else { return 0 };
        let mut bytes = self.footprint.positions_bytes(end);
        for &point in points {
            bytes += self.footprint.point_bytes(point) + bookkeeping_bytes(point);
            if !is_most_of(point, end) {
                bytes += self.footprint.positions_bytes(point);
            }
        }
        bytes
    }

    /// Whether positions of `bytes`, which have room for its questions too, are better kept whole than copied.
    pub fn can_keep_whole(&self, bytes: u64, capacity: u64) -> bool {
        let needed = self.footprint.positions_bytes(self.points.last().copied().unwrap_or(0));
        let excess = bytes.saturating_sub(needed);
        excess <= needed / 2 && self.saving_bytes() + excess <= capacity
    }

    /// Later prompts are likely to leave this one after the fixed opening, about where it left an earlier one, just
    /// before the state's end, and at the questions.
    fn choose_points(&mut self, known_length: usize, end: usize) {
        let Landmarks { opening_end, state_end } = self.trunk.landmarks;
        let mut latest = self.cached_tokens();
        if (latest + LEAST_TOKENS..=end).contains(&opening_end) {
            self.points.push(opening_end);
            latest = opening_end;
        }
        let settled = |length: usize| length.saturating_sub(UNSETTLED_TOKENS);
        let mut candidates = [settled(known_length), settled(state_end), end];
        candidates.sort_unstable();
        for candidate in candidates {
            if (latest + TOKENS_PER_POINT..=end).contains(&candidate) {
                self.points.push(candidate);
                latest = candidate;
            }
        }
        if latest < end && end >= self.cached_tokens() + LONG_TRUNK {
            self.points.push(end);
        }
    }

    /// How many of the trunk's tokens one entry of at most `capacity` bytes can hold.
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
