//! Divides a pass among the delta rule's blocks.
//!
//! A *walk* takes consecutive pieces, one token after another, and walks run side by side. One that begins inside a
//! tree first *replays* that piece's ancestors to reach their state. That gives the same bits, and no block ever
//! waits for another.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::tables::NONE;
use crate::ops::Pass;

/// This many fill a large GPU, and each needs its own slots.
const MOST_WALKS: usize = 16;
/// A walk mostly waits for its own last result, so about this many run as fast as one.
const FREE_WALKS: usize = 3;

#[derive(Default)]
pub struct Walks {
    pub steps: Vec<Step>,
    /// Walk `i` takes the steps from `bounds[i]` up to `bounds[i + 1]`.
    pub bounds: Vec<u32>,
    pub slot_count: usize,
}

/// As in `delta.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Step {
    piece: i32,
    is_replay: i32,
    restore_slot: i32,
    save_slot: i32,
}

/// Some pieces, and the tokens that their walk takes with its replay.
struct Share {
    pieces: Range<usize>,
    tokens: usize,
}

impl Walks {
    pub fn of(pass: &Pass) -> Self {
        let mut walks = Self { bounds: vec![0], ..Self::default() };
        for share in fastest_shares(pass) {
            walks.add(pass, share.pieces);
        }
        walks
    }

    /// A first child takes over its parent's state where it is. For the others the state waits in a slot, which is
    /// free again once the last has begun.
    fn add(&mut self, pass: &Pass, own: Range<usize>) {
        let mut order: Vec<_> = pass.lineage(own.start).skip(1).chain(own.clone()).collect();
        order.sort_unstable();
        let parent_of = |piece: usize| order.binary_search(&pass.pieces()[piece].parent?).ok();
        let mut last_child = vec![None; order.len()];
        for (at, &piece) in order.iter().enumerate() {
            if let Some(parent) = parent_of(piece) {
                last_child[parent] = Some(at);
            }
        }

        let first_step = self.steps.len();
        let mut free_slots = Vec::new();
        for (at, &piece) in order.iter().enumerate() {
            let mut step = Step {
                piece: piece as i32,
                is_replay: (piece < own.start).into(),
                restore_slot: NONE,
                save_slot: NONE,
            };
            if let Some(parent) = parent_of(piece).filter(|&parent| parent + 1 != at) {
                step.restore_slot = self.steps[first_step + parent].save_slot;
                if last_child[parent] == Some(at) {
                    free_slots.push(step.restore_slot);
                }
            }
            if last_child[at] > Some(at + 1) {
                step.save_slot = free_slots.pop().unwrap_or(self.slot_count as i32);
                self.slot_count = self.slot_count.max(step.save_slot as usize + 1);
            }
            self.steps.push(step);
        }
        self.bounds.push(self.steps.len() as u32);
    }
}

/// More walks shorten the longest, and add to the replays. This tries lengths from the whole pass downwards.
fn fastest_shares(pass: &Pass) -> Vec<Share> {
    let limits =
        std::iter::successors(Some(pass.tokens().len()), |&limit| (limit > 1).then(|| limit * 7 / 8));
    let candidates = limits.map(|limit| shares(pass, limit)).take_while(|shares| shares.len() <= MOST_WALKS);
    let duration = |shares: &Vec<Share>| {
        let longest = shares.iter().map(|share| share.tokens).max().unwrap_or(0);
        let total: usize = shares.iter().map(|share| share.tokens).sum();
        longest.max(total.div_ceil(FREE_WALKS))
    };
    candidates.min_by_key(duration).expect("one walk can take the whole pass")
}

/// Begins a new walk at each branch that would take the last one over `limit` tokens.
fn shares(pass: &Pass, limit: usize) -> Vec<Share> {
    let pieces = pass.pieces();
    let mut shares: Vec<Share> = Vec::new();
    let mut first = 0;
    while first < pieces.len() {
        // To part a first child from its parent would only replay all that came before it.
        let end = (first + 1..pieces.len()).find(|&next| pieces[next].parent != Some(next - 1));
        let end = end.unwrap_or(pieces.len());
        let tokens = pieces[end - 1].span.end - pieces[first].span.start;
        match shares.last_mut() {
            Some(last) if last.tokens + tokens <= limit => {
                last.pieces.end = end;
                last.tokens += tokens;
            }
            _ => {
                let replayed: usize = pass.lineage(first).skip(1).map(|piece| pieces[piece].span.len()).sum();
                shares.push(Share { pieces: first..end, tokens: replayed + tokens });
            }
        }
        first = end;
    }
    shares
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::Origin;

    /// The tokens of each walk, for jobs that each have a state of 300 tokens and 13 questions of 30.
    fn walk_lengths(jobs: usize) -> Vec<usize> {
        let mut pass = Pass::default();
        for job in 0..jobs {
            let state = pass.push(Origin::Root { job, position: 0 }, [0; 300], false);
            for _ in 0..13 {
                pass.push(Origin::After(state), [0; 30], false);
            }
        }
        fastest_shares(&pass).iter().map(|share| share.tokens).collect()
    }

    #[test]
    fn the_questions_of_one_request_are_walked_side_by_side() {
        assert_eq!(walk_lengths(1), [450, 450, 390]);
    }

    #[test]
    fn a_full_pass_replays_nothing() {
        let lengths = walk_lengths(6);
        assert!(lengths.len() >= FREE_WALKS);
        assert_eq!(lengths.iter().sum::<usize>(), 6 * 690);
    }
}
