//! The prefixes that are kept between requests: finding them, counting their bytes, and forgetting them.
//!
//! An *entry* is a list of tokens, with the point at its end and the positions up to there. Entries along one
//! prompt share their positions. They are sorted by their tokens, so whichever shares most with a prompt
//! lies next to it.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::rc::Rc;

use gavel_protocol::link::Owner;

use crate::model::{Point, Positions};
use crate::row::shared_length;

/// An entry's places in the two maps, beside its tokens.
const ENTRY_BYTES: u64 = 512;
/// An entry that differs from another in only so many last tokens is of the same state, or of an earlier form of it.
const NEAR_TOKENS: usize = 64;
/// A long entry goes as soon as its state grows, so that a conversation does not hold its positions once for each turn.
const LONG_ENTRY: usize = 1024;

/// A prompt can use only the entries of its own scope. A hit shows in timing, so owners share nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Scope {
    pub owner: Owner,
    pub part: usize,
    pub resumes: Resumes,
}

/// Where a prompt can go on from an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Resumes {
    /// After any of its tokens, since every layer keeps every position.
    Anywhere,
    /// At its end, where its point is.
    AtPoints,
    /// At its end, if the prompt's first block is exactly that.
    AfterBlock,
}

#[derive(Default)]
pub struct Cache {
    scopes: BTreeMap<Scope, Entries>,
    /// By the time of their last use.
    by_use: BTreeMap<u64, (Scope, Rc<[u32]>)>,
    clock: u64,
    bytes: u64,
    changes: u64,
}

type Entries = BTreeMap<Rc<[u32]>, Entry>;

pub struct Entry {
    /// Only entries hold this handle, so the last to go gives back its bytes.
    positions: Rc<Positions>,
    point: Point,
    last_use: u64,
}

/// The first `length` tokens of a prompt are in the entry with these tokens. It does not keep the entry.
#[derive(Clone, Debug)]
pub struct Hit {
    entry: Rc<[u32]>,
    pub length: usize,
}

impl Cache {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// While this stays the same, so does the answer to any search.
    pub fn changes(&self) -> u64 {
        self.changes
    }

    /// The entry from which `tokens` can go on furthest.
    pub fn find(&self, scope: Scope, tokens: &[u32]) -> Option<Hit> {
        let entries = self.scopes.get(&scope)?;
        let whole = |entry: &Rc<[u32]>| Hit { entry: entry.clone(), length: entry.len() };
        match scope.resumes {
            Resumes::Anywhere => neighbours(entries, tokens).max_by_key(|hit| hit.length),
            Resumes::AtPoints => starts_of(entries, tokens).next().map(whole),
            Resumes::AfterBlock => entries.get_key_value(tokens).map(|(entry, _)| whole(entry)),
        }
    }

    /// The most of `tokens` that any entry begins with, whether or not it has a point there.
    pub fn known_length(&self, scope: Scope, tokens: &[u32]) -> usize {
        let Some(entries) = self.scopes.get(&scope) else { return 0 };
        neighbours(entries, tokens).map(|hit| hit.length).max().unwrap_or(0)
    }

    pub fn get(&self, scope: Scope, hit: &Hit) -> Option<&Entry> {
        self.scopes.get(&scope)?.get(&hit.entry)
    }

    /// What stays in memory for as long as the hit's entry does.
    pub fn bytes_of(&self, scope: Scope, hit: &Hit) -> u64 {
        let tensors = self.get(scope, hit).map_or(0, |entry| entry.positions.bytes() + entry.point.bytes());
        tensors + bookkeeping_bytes(hit.entry.len())
    }

    /// Makes the entry the last to be forgotten, unless the hit uses only a small part of it. An entry just short of it
    /// stays with it, since the state will need that one if it grows.
    pub fn touch(&mut self, scope: Scope, hit: &Hit) {
        let Some(entries) = self.scopes.get_mut(&scope) else { return };
        if !is_most_of(hit.length, hit.entry.len()) {
            return;
        }
        let near =
            starts_of(entries, &hit.entry).take_while(|start| hit.entry.len() - start.len() < NEAR_TOKENS);
        for tokens in Vec::from_iter(near.cloned()).into_iter().rev() {
            let entry = entries.get_mut(&tokens).expect("it was just found");
            self.by_use.remove(&entry.last_use);
            self.clock += 1;
            entry.last_use = self.clock;
            self.by_use.insert(self.clock, (scope, tokens));
        }
    }

    /// Adds an entry for each point, which is given with its position. The last is at the end of `tokens`.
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
        if scope.resumes != Resumes::AfterBlock {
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

    /// Forgets the entries that were used longest ago until at most `bytes` are held.
    pub fn shrink_to(&mut self, bytes: u64) {
        while self.bytes > bytes
            && let Some((_, (scope, tokens))) = self.by_use.pop_first()
        {
            self.remove(scope, &tokens);
        }
        debug_assert_eq!(self.bytes == 0, self.scopes.is_empty());
    }

    pub fn forget(&mut self, scope: Scope) {
        let entries = Vec::from_iter(self.scopes.get(&scope).into_iter().flat_map(Entries::keys).cloned());
        for tokens in entries {
            self.remove(scope, &tokens);
        }
    }

    /// Lets go of the older copies of what `positions` hold for `tokens`.
    fn supersede(&mut self, scope: Scope, tokens: &[u32], positions: &Rc<Positions>) {
        let Some(entries) = self.scopes.get_mut(&scope) else { return };
        let is_outgrown = |Hit { entry, length }: &Hit| {
            let differs = entry.len() - length;
            *length >= LONG_ENTRY && (1..NEAR_TOKENS).contains(&differs) && entry.len() < tokens.len()
        };
        let mut needless: Vec<_> =
            neighbours(entries, tokens).filter(is_outgrown).map(|hit| hit.entry).collect();
        let starts = starts_of(entries, tokens).take_while(|start| is_most_of(start.len(), tokens.len()));
        for start in Vec::from_iter(starts.cloned()) {
            if scope.resumes == Resumes::Anywhere {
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

/// What an entry of this many tokens takes beside its tensors.
pub fn bookkeeping_bytes(tokens: usize) -> u64 {
    ENTRY_BYTES + (tokens * size_of::<u32>()) as u64
}

/// Whether a prefix may share the positions of a longer one. If any could, a short prefix in steady use would keep
/// a long prompt's positions for ever.
pub fn is_most_of(length: usize, longer: usize) -> bool {
    2 * length >= longer
}

/// Gives the bytes that are freed.
fn release(positions: Rc<Positions>) -> u64 {
    Rc::into_inner(positions).map_or(0, |positions| positions.bytes())
}

/// The entries just after and just before `tokens`, each with the length that it shares with them.
fn neighbours(entries: &Entries, tokens: &[u32]) -> impl Iterator<Item = Hit> {
    let after = entries.range::<[u32], _>((Excluded(tokens), Unbounded)).next();
    let before = entries.range::<[u32], _>((Unbounded, Included(tokens))).next_back();
    let hit = move |(entry, _): (&Rc<[u32]>, _)| Hit {
        entry: entry.clone(),
        length: shared_length(entry.iter(), tokens),
    };
    after.into_iter().chain(before).map(hit)
}

/// The entries that `tokens` begin with, longest first.
fn starts_of<'a>(entries: &'a Entries, mut tokens: &'a [u32]) -> impl Iterator<Item = &'a Rc<[u32]>> {
    std::iter::from_fn(move || {
        loop {
            let (entry, _) = entries.range::<[u32], _>((Unbounded, Included(tokens))).next_back()?;
            let shared = shared_length(entry.iter(), tokens);
            if shared == entry.len() {
                tokens = &tokens[..shared - 1];
                return Some(entry);
            }
            // Any longer start of `tokens` would have been sorted after this entry.
            tokens = &tokens[..shared];
        }
    })
}
