//! What a job keeps between passes.
//!
//! A tree is walked depth first, so all that later passes need lies on one path from the root. Attention's
//! keys and values are therefore stored by position, a new branch overwriting the old. Recurrent layers,
//! and sliding layers in a long job, keep only what they need at each *fork*: a position on that path where
//! a later pass resumes. A job that fits in one pass keeps nothing.

use std::collections::HashMap;

use candle_core::{Context, Result, Tensor};

use crate::ops::{History, KeysAndValues, Later, Pass};

pub struct Past {
    /// The length of the job's longest prompt.
    positions: usize,
    sliding: Sliding,
    /// The forks that remain once the pass under way is over.
    forks: Vec<usize>,
    /// By layer.
    by_position: HashMap<usize, KeysAndValues>,
    /// By layer and fork.
    windows: HashMap<(usize, usize), KeysAndValues>,
    recurrences: HashMap<(usize, usize), Recurrence>,
}

/// How a job keeps the keys and values of sliding layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sliding {
    /// One window at each fork.
    Windows,
    /// As other layers do, which takes less where prompts are only a few windows long.
    ByPosition,
}

/// A recurrent layer at a fork.
pub struct Recurrence {
    /// The last inputs of its convolution.
    pub inputs: Tensor,
    pub state: Tensor,
}

impl Past {
    pub fn new(positions: usize, sliding: Sliding) -> Self {
        Self {
            positions,
            sliding,
            forks: Vec::new(),
            by_position: HashMap::new(),
            windows: HashMap::new(),
            recurrences: HashMap::new(),
        }
    }

    /// Call before a pass, with the forks that will remain after it.
    pub fn expect_forks(&mut self, forks: Vec<usize>) {
        self.forks = forks;
    }

    /// The memory that it holds now.
    pub fn bytes(&self) -> u64 {
        let attention = self.by_position.values().chain(self.windows.values());
        let attention = attention.flat_map(|kept| [&kept.keys, &kept.values]);
        let recurrent = self.recurrences.values().flat_map(|kept| [&kept.inputs, &kept.state]);
        attention.chain(recurrent).map(|kept| (kept.elem_count() * kept.dtype().size_in_bytes()) as u64).sum()
    }

    pub(super) fn recurrence(&self, layer: usize, fork: usize) -> Result<&Recurrence> {
        self.recurrences.get(&(layer, fork)).context("a piece resumes where no state was saved")
    }

    pub(super) fn save_recurrence(&mut self, layer: usize, fork: usize, recurrence: Recurrence) {
        self.recurrences.insert((layer, fork), recurrence);
    }

    /// Frees what a layer kept at forks that the pass has now left behind. Doing so a layer at a time means
    /// that old and new forks never coexist in all layers at once.
    pub(super) fn drop_passed(&mut self, layer: usize) {
        let is_needed = |&(owner, fork): &(usize, usize)| owner != layer || self.forks.contains(&fork);
        self.windows.retain(|key, _| is_needed(key));
        self.recurrences.retain(|key, _| is_needed(key));
    }

    fn before(&self, layer: usize, position: usize) -> Result<KeysAndValues> {
        if let Some(window) = self.windows.get(&(layer, position)) {
            return Ok(window.clone());
        }
        let all = self.by_position.get(&layer).context("a piece resumes a job that has no past")?;
        Ok(KeysAndValues {
            keys: all.keys.narrow(0, 0, position)?,
            values: all.values.narrow(0, 0, position)?,
        })
    }

    /// Makes room for all of the job's positions at the first write.
    fn write(&mut self, layer: usize, position: usize, keys: &Tensor, values: &Tensor) -> Result<()> {
        if !self.by_position.contains_key(&layer) {
            let blank =
                |like: &Tensor| Tensor::zeros((self.positions, like.dim(1)?), like.dtype(), like.device());
            let all = KeysAndValues { keys: blank(keys)?, values: blank(values)? };
            self.by_position.insert(layer, all);
        }
        let all = &self.by_position[&layer];
        all.keys.slice_set(&keys.contiguous()?, 0, position)?;
        all.values.slice_set(&values.contiguous()?, 0, position)
    }
}

/// Joins a layer's new keys and values with those that the pass's jobs kept.
pub(super) fn history(
    pass: &Pass,
    pasts: &[&mut Past],
    layer: usize,
    present: KeysAndValues,
) -> Result<History> {
    let mut past = vec![None; pass.pieces().len()];
    for (index, piece) in pass.pieces().iter().enumerate().filter(|(_, piece)| piece.resumes()) {
        past[index] = Some(pasts[piece.job].before(layer, piece.position)?);
    }
    Ok(History { present, past })
}

/// Copies into each job's past the keys and values that its later passes attend to.
pub(super) fn keep_history(
    pass: &Pass,
    pasts: &mut [&mut Past],
    layer: usize,
    window: Option<usize>,
    history: &History,
) -> Result<()> {
    for (index, piece) in pass.pieces().iter().enumerate() {
        let past = &mut *pasts[piece.job];
        let window = window.filter(|_| past.sliding == Sliding::Windows);
        match (piece.later, window) {
            (Later::Nothing, _) | (Later::Attend, Some(_)) => {}
            (Later::Resume, Some(window)) => {
                let kept = history.gather(pass, index, piece.end().saturating_sub(window))?;
                past.windows.insert((layer, piece.end()), kept);
            }
            (Later::Attend | Later::Resume, None) => {
                let own = |all: &Tensor| all.narrow(0, piece.span.start, piece.span.len());
                past.write(
                    layer,
                    piece.position,
                    &own(&history.present.keys)?,
                    &own(&history.present.values)?,
                )?;
            }
        }
    }
    for past in pasts {
        past.drop_passed(layer);
    }
    Ok(())
}
