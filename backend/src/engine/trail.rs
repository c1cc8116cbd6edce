//! Keeps the hidden states that a form's head will need, along the path from a tree's root to its latest
//! token.
//!
//! A form is scored when its last token is computed, which may be many passes after its first.

use std::ops::Range;

use candle_core::{Result, Tensor};

#[derive(Default)]
pub struct Trail(Vec<StateRun>);

/// The hidden states that one pass computed for one segment.
struct StateRun {
    /// The positions ascend, and there is at least one.
    positions: Vec<usize>,
    states: Tensor,
    /// Whether `states` is still a view into the output of a whole pass.
    is_view: bool,
}

impl Trail {
    /// Drops the states from `position` on, which belong to a finished branch.
    pub fn go_back_to(&mut self, position: usize) {
        self.0.retain(|run| run.positions[0] < position);
    }

    pub fn push(&mut self, positions: Vec<usize>, states: Tensor) {
        debug_assert!(!positions.is_empty());
        self.0.push(StateRun { positions, states, is_view: true });
    }

    /// Gives the states at the positions in `seen`, as several tensors. The ranges must ascend.
    pub fn states(&self, seen: &[Range<usize>]) -> Result<Vec<Tensor>> {
        let is_seen = |position: usize| {
            let next = seen.partition_point(|range| range.end <= position);
            seen.get(next).is_some_and(|range| range.contains(&position))
        };
        let mut pieces = Vec::new();
        for StateRun { positions, states, .. } in &self.0 {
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

    /// Copies its states out of the latest pass's output, so that the output can be freed.
    pub fn copy_out_of_pass(&mut self) -> Result<()> {
        for run in self.0.iter_mut().filter(|run| run.is_view) {
            run.states = run.states.force_contiguous()?;
            run.is_view = false;
        }
        Ok(())
    }
}
