//! The hidden states that reads see, along the path from a tree's root to its latest token.
//!
//! A form is scored when its last token is computed, which may be many passes after its first.

use std::ops::Range;

use candle_core::{Result, Tensor};

#[derive(Default)]
pub struct Trail(Vec<Stretch>);

/// States from one visit to one segment.
struct Stretch {
    /// Rising, and never empty.
    positions: Vec<usize>,
    states: Tensor,
    /// Whether `states` is a view of a whole pass's.
    is_view: bool,
}

impl Trail {
    /// Forgets the branch that went on from `position`.
    pub fn go_back_to(&mut self, position: usize) {
        self.0.retain(|stretch| stretch.positions[0] < position);
    }

    pub fn push(&mut self, positions: Vec<usize>, states: Tensor) {
        debug_assert!(!positions.is_empty());
        self.0.push(Stretch { positions, states, is_view: true });
    }

    /// The states at the positions in `seen`, which rise, in pieces.
    pub fn states(&self, seen: &[Range<usize>]) -> Result<Vec<Tensor>> {
        let is_seen = |position: usize| {
            let next = seen.partition_point(|range| range.end <= position);
            seen.get(next).is_some_and(|range| range.contains(&position))
        };
        let mut pieces = Vec::new();
        for Stretch { positions, states, .. } in &self.0 {
            let rows: Vec<u32> =
                (0..).zip(positions).filter(|(_, at)| is_seen(**at)).map(|(row, _)| row).collect();
            if rows.len() == positions.len() {
                pieces.push(states.clone());
            } else if !rows.is_empty() {
                pieces.push(states.index_select(&Tensor::new(rows, states.device())?, 0)?);
            }
        }
        Ok(pieces)
    }

    /// Copies its states out of the latest pass's, so that those can be freed.
    pub fn outlast_pass(&mut self) -> Result<()> {
        for stretch in self.0.iter_mut().filter(|stretch| stretch.is_view) {
            stretch.states = stretch.states.force_contiguous()?;
            stretch.is_view = false;
        }
        Ok(())
    }
}
