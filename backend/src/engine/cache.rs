//! The prefix cache: it finds the longest cached prefix of a prompt, counts its own memory, and evicts the
//! least recently used entries.
//!
//! An entry holds a prefix's tokens and the model's state after them, in two parts. [`Positions`] are the
//! attention keys and values, which entries along one prompt share. A [`Point`] is a snapshot of the
//! recurrent and sliding layers at the prefix's end. Entries are sorted by their tokens, so the best match
//! for a prompt is its neighbour in that order.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::rc::Rc;

use gavel_protocol::link::Owner;

use crate::model::{Point, Positions};
use crate::row::shared_length;

/// The overhead of an entry in the two maps, not counting its tokens.
const ENTRY_BYTES: u64 = 512;
/// Two entries that differ in fewer last tokens than this are taken for versions of the same state.
const SAME_STATE_MARGIN_TOKENS: usize = 64;
/// An entry of at least this many tokens is dropped when a longer version of its state is saved. Otherwise a
/// conversation would keep one copy of its keys and values for each turn.
const LONG_ENTRY_TOKENS: usize = 1024;

/// A partition of the cache. Owners share nothing, because a hit shows in timing and would reveal another
/// owner's text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Scope {
    pub owner: Owner,
    pub part: usize,
    pub resumes: ResumeRule,
}

/// Where in an entry a prompt can resume.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ResumeRule {
    /// After any of its tokens, since every layer keeps every position.
    Anywhere,
    /// Only at its end, because recurrent and sliding layers were saved only there.
    AtPoints,
    /// Only at its end, and only if the entry is exactly the prompt's first bidirectional block.
    AfterBlock,
}

#[derive(Default)]
pub struct Cache {
    scopes: BTreeMap<Scope, Entries>,
    /// Every entry, keyed by the value of `clock` at its last use.
    by_use: BTreeMap<u64, (Scope, Rc<[u32]>)>,
    clock: u64,
    bytes: u64,
    changes: u64,
}

type Entries = BTreeMap<Rc<[u32]>, Entry>;

pub struct Entry {
    /// Only entries hold this handle, so removing the last of them frees the memory.
    positions: Rc<Positions>,
    point: Point,
    last_use: u64,
}

/// A match between the first `length` tokens of a prompt and an entry. The entry can still be evicted.
#[derive(Clone, Debug)]
pub struct Hit {
    entry: Rc<[u32]>,
    pub length: usize,
}

impl Cache {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Counts insertions and removals. While the count stays the same, so does the result of any search.
    pub fn changes(&self) -> u64 {
        self.changes
    }

    /// Finds the entry that lets `tokens` skip the most work.
    pub fn find(&self, scope: Scope, tokens: &[u32]) -> Option<Hit> {
        let entries = self.scopes.get(&scope)?;
        let whole = |entry: &Rc<[u32]>| Hit { entry: entry.clone(), length: entry.len() };
        match scope.resumes {
            ResumeRule::Anywhere => neighbours(entries, tokens).max_by_key(|hit| hit.length),
            ResumeRule::AtPoints => prefixes_of(entries, tokens).next().map(whole),
            ResumeRule::AfterBlock => entries.get_key_value(tokens).map(|(entry, _)| whole(entry)),
        }
    }

    /// Gives the longest prefix length that `tokens` share with any entry, even if they cannot resume there.
    pub fn longest_match(&self, scope: Scope, tokens: &[u32]) -> usize {
        let Some(entries) = self.scopes.get(&scope) else { return 0 };
        neighbours(entries, tokens).map(|hit| hit.length).max().unwrap_or(0)
    }

    pub fn get(&self, scope: Scope, hit: &Hit) -> Option<&Entry> {
        self.scopes.get(&scope)?.get(&hit.entry)
    }

    /// Gives the memory that the hit's entry keeps in use.
    pub fn bytes_of(&self, scope: Scope, hit: &Hit) -> u64 {
        let tensors = self.get(scope, hit).map_or(0, |entry| entry.positions.bytes() + entry.point.bytes());
        tensors + bookkeeping_bytes(hit.entry.len())
    }

    /// Marks the entry as recently used, unless the hit covers only a small part of it. Slightly shorter
    /// prefixes of it are marked too, since the state will resume from one of them if it grows.
    pub fn touch(&mut self, scope: Scope, hit: &Hit) {
        let Some(entries) = self.scopes.get_mut(&scope) else { return };
        if !is_at_least_half(hit.length, hit.entry.len()) {
            return;
        }
        let near = prefixes_of(entries, &hit.entry)
            .take_while(|start| hit.entry.len() - start.len() < SAME_STATE_MARGIN_TOKENS);
        for tokens in Vec::from_iter(near.cloned()).into_iter().rev() {
            let entry = entries.get_mut(&tokens).expect("it was just found");
            self.by_use.remove(&entry.last_use);
            self.clock += 1;
            entry.last_use = self.clock;
            self.by_use.insert(self.clock, (scope, tokens));
        }
    }

    /// Adds an entry for each pair of a position and its point. The last position must be the end of
    /// `tokens`.
    pub fn insert(
        &mut self,
        scope: Scope,
        tokens: &[u32],
        positions: Positions,
        points: Vec<(usize, Point)>,
    ) {
        debug_assert_eq!(points.last().map(|(position, _)| *position), Some(tokens.len()));
        let positions = Rc::new(positions);
        self.bytes += positions.bytes();
        self.changes += 1;
        if scope.resumes != ResumeRule::AfterBlock {
            self.supersede(scope, tokens, &positions);
        }
        for (position, point) in points {
            let tokens: Rc<[u32]> = tokens[..position].into();
            self.remove(scope, &tokens);
            self.bytes += bookkeeping_bytes(position) + point.bytes();
            self.clock += 1;
            self.by_use.insert(self.clock, (scope, tokens.clone()));
            let entry = Entry { positions: positions.clone(), point, last_use: self.clock };
            self.scopes.entry(scope).or_default().insert(tokens, entry);
        }
    }

    /// Evicts the least recently used entries until at most `bytes` are held.
    pub fn shrink_to(&mut self, bytes: u64) {
        while self.bytes > bytes
            && let Some((_, (scope, tokens))) = self.by_use.pop_first()
        {
            self.remove(scope, &tokens);
        }
        debug_assert_eq!(self.bytes == 0, self.scopes.is_empty());
    }

    /// Removes every entry of a scope.
    pub fn forget(&mut self, scope: Scope) {
        let entries = Vec::from_iter(self.scopes.get(&scope).into_iter().flat_map(Entries::keys).cloned());
        for tokens in entries {
            self.remove(scope, &tokens);
        }
    }

    /// Frees the older copies of the keys and values that `positions` now hold for `tokens`.
    fn supersede(&mut self, scope: Scope, tokens: &[u32], positions: &Rc<Positions>) {
        let Some(entries) = self.scopes.get_mut(&scope) else { return };
        let is_outgrown = |Hit { entry, length }: &Hit| {
            let differs = entry.len() - length;
            *length >= LONG_ENTRY_TOKENS
                && (1..SAME_STATE_MARGIN_TOKENS).contains(&differs)
                && entry.len() < tokens.len()
        };
        let mut needless: Vec<_> =
            neighbours(entries, tokens).filter(is_outgrown).map(|hit| hit.entry).collect();
        let prefixes =
            prefixes_of(entries, tokens).take_while(|start| is_at_least_half(start.len(), tokens.len()));
        for start in Vec::from_iter(prefixes.cloned()) {
            if scope.resumes == ResumeRule::Anywhere {
                needless.push(start);
            } else if let Some(entry) = entries.get_mut(&start) {
                self.bytes -= release(std::mem::replace(&mut entry.positions, positions.clone()));
            }
        }
        for tokens in needless {
            self.remove(scope, &tokens);
        }
    }

    fn remove(&mut self, scope: Scope, tokens: &[u32]) {
        let Some(entries) = self.scopes.get_mut(&scope) else { return };
        let Some(Entry { positions, point, last_use }) = entries.remove(tokens) else { return };
        if entries.is_empty() {
            self.scopes.remove(&scope);
        }
        self.by_use.remove(&last_use);
        self.bytes -= bookkeeping_bytes(tokens.len()) + point.bytes() + release(positions);
        self.changes += 1;
    }
}

impl Entry {
    pub fn positions(&self) -> &Positions {
        &self.positions
    }

    pub fn point(&self) -> &Point {
        &self.point
    }
}

/// Gives the memory of an entry with this many tokens, not counting its tensors.
pub fn bookkeeping_bytes(tokens: usize) -> u64 {
    ENTRY_BYTES + (tokens * size_of::<u32>()) as u64
}

/// Tells whether `length` is at least half of `longer`. Only such a prefix may share the keys and values of a
/// longer one. Otherwise a short prefix in steady use would keep a long prompt in memory for ever.
pub fn is_at_least_half(length: usize, longer: usize) -> bool {
    2 * length >= longer
}

/// Drops a handle, and gives the number of bytes that this frees.
fn release(positions: Rc<Positions>) -> u64 {
    Rc::into_inner(positions).map_or(0, |positions| positions.bytes())
}

/// Gives the entries that sort just after and just before `tokens`, each with the length that it shares with
/// them.
fn neighbours(entries: &Entries, tokens: &[u32]) -> impl Iterator<Item = Hit> {
    let after = entries.range::<[u32], _>((Excluded(tokens), Unbounded)).next();
    let before = entries.range::<[u32], _>((Unbounded, Included(tokens))).next_back();
    let hit = move |(entry, _): (&Rc<[u32]>, _)| Hit {
        entry: entry.clone(),
        length: shared_length(entry.iter(), tokens),
    };
    after.into_iter().chain(before).map(hit)
}

/// Gives the entries that are prefixes of `tokens`, longest first.
fn prefixes_of<'a>(entries: &'a Entries, mut tokens: &'a [u32]) -> impl Iterator<Item = &'a Rc<[u32]>> {
    std::iter::from_fn(move || {
        loop {
            let (entry, _) = entries.range::<[u32], _>((Unbounded, Included(tokens))).next_back()?;
            let shared = shared_length(entry.iter(), tokens);
            if shared == entry.len() {
                tokens = &tokens[..shared - 1];
                return Some(entry);
            }
            // Any longer prefix of `tokens` would have been sorted after this entry.
            tokens = &tokens[..shared];
        }
    })
}
