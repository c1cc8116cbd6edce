//! What a job keeps between passes.
//!
//! A tree is walked depth first, so all that later passes need lies on one path from the root. Keys and
//! values are therefore stored by position, a new branch overwriting the old. A job that fits in one
//! pass keeps nothing.

use std::collections::HashMap;

use candle_core::{Context, Result, Tensor};

use crate::ops::{KeysAndValues, Pass};

pub struct Cache {
    positions: usize,
    /// By layer.
    past: HashMap<usize, KeysAndValues>,
    /// By layer, and the position that comes next.
    states: HashMap<(usize, usize), State>,
}

/// A recurrent layer at the end of a piece.
pub struct State {
    pub inputs: Tensor,
    pub memory: Tensor,
}

impl Cache {
    /// `positions` is the length of the job's longest prompt.
    pub fn new(positions: usize) -> Self {
        Self { positions, past: HashMap::new(), states: HashMap::new() }
    }

    pub fn keep_only_states_at(&mut self, positions: &[usize]) {
        self.states.retain(|(_, position), _| positions.contains(position));
    }

    pub(super) fn past(&self, layer: usize) -> Option<KeysAndValues> {
        self.past.get(&layer).cloned()
    }

    pub(super) fn state(&self, layer: usize, position: usize) -> Result<&State> {
        self.states.get(&(layer, position)).context("a piece resumes where no state was saved")
    }

    pub(super) fn save_state(&mut self, layer: usize, position: usize, state: State) {
        self.states.insert((layer, position), state);
    }
}

/// Copies into each job's cache the keys and values that its later passes attend to.
pub(super) fn remember(
    pass: &Pass,
    caches: &mut [&mut Cache],
    layer: usize,
    present: &KeysAndValues,
) -> Result<()> {
    for piece in pass.pieces.iter().filter(|piece| piece.attended_later) {
        let cache = &mut *caches[piece.job];
        if !cache.past.contains_key(&layer) {
            let blank =
                |like: &Tensor| Tensor::zeros((cache.positions, like.dim(1)?), like.dtype(), like.device());
            let past = KeysAndValues { keys: blank(&present.keys)?, values: blank(&present.values)? };
            cache.past.insert(layer, past);
        }
        let past = &cache.past[&layer];
        for (past, present) in [(&past.keys, &present.keys), (&past.values, &present.values)] {
            past.slice_set(
                &present.narrow(0, piece.rows.start, piece.rows.len())?.contiguous()?,
                0,
                piece.position,
            )?;
        }
    }
    Ok(())
}
