//! What a job keeps between passes.
//!
//! A tree is walked depth first, so all that later passes need lies on one path from the root. Attention's
//! keys and values are therefore stored by position, a new branch overwriting the old. Recurrent layers,
//! and sliding layers in a long job, keep only what they need at each *fork*: a position on that path where
//! a later pass resumes. A job that fits in one pass keeps nothing for itself.
//!
//! For the prefix cache, a job also keeps those layers at its *points*, and all positions up to the last.

mod saved;

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use candle_core::{Context, Result, Tensor};

pub use saved::{Point, Positions, Recurrence, TENSOR_OVERHEAD_BYTES};

use crate::ops::{History, KeysAndValues, Later, Pass};
use saved::{copy_of, value_bytes};

pub struct Past {
    /// The length of the job's longest prompt, or `None` if the job has only one pass.
    longest_row: Option<usize>,
    sliding: Sliding,
    /// The forks that remain once the pass under way is over.
    forks: Vec<usize>,
    points: Vec<usize>,
    /// By layer.
    by_position: HashMap<usize, KeysAndValues>,
    /// By layer: the window of each sliding layer that is kept by position.
    window_lengths: HashMap<usize, usize>,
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

impl Past {
    pub fn for_one_pass() -> Self {
        Self {
            longest_row: None,
            sliding: Sliding::Windows,
            forks: Vec::new(),
            points: Vec::new(),
            by_position: HashMap::new(),
            window_lengths: HashMap::new(),
            windows: HashMap::new(),
            recurrences: HashMap::new(),
        }
    }

    pub fn for_many_passes(longest_row: usize, sliding: Sliding) -> Self {
        Self { longest_row: Some(longest_row), sliding, ..Self::for_one_pass() }
    }

    /// Lets the first pass begin at `position`, where `point` was saved. A job of one pass reads `positions` in
    /// place. Any other copies them, since it will write after them.
    pub fn resume(&mut self, position: usize, positions: &Positions, point: &Point) -> Result<()> {
        for (&layer, all) in &positions.layers {
            if self.longest_row.is_some() {
                self.write(layer, 0, &view_of(all, 0, position)?)?;
            } else {
                self.by_position.insert(layer, all.clone());
            }
        }
        for (&layer, window) in &point.windows {
            if self.sliding == Sliding::ByPosition {
                self.write(layer, position - window.keys.dim(0)?, window)?;
            } else {
                self.windows.insert((layer, position), window.clone());
            }
        }
        for (&layer, recurrence) in &point.recurrences {
            self.save_recurrence(layer, position, recurrence.clone());
        }
        Ok(())
    }

    /// Call before the first pass with the rising positions of the points, and with none once they are taken.
    pub fn expect_points(&mut self, points: Vec<usize>) {
        self.points = points;
        self.drop_unneeded(|_| true);
    }

    /// Marks the pieces of job number `job` that its points need, which its own later passes may not.
    pub fn keep_points(&self, job: usize, pass: &mut Pass) {
        let Some(&last) = self.points.last() else { return };
        for index in 0..pass.pieces().len() {
            let piece = &pass.pieces()[index];
            if piece.job != job || piece.end() > last {
                continue;
            }
            if self.points.contains(&piece.end()) {
                pass.keep(index, Later::Resume);
            } else if piece.later == Later::Nothing {
                pass.keep(index, Later::Attend);
            }
        }
    }

    /// `position` is a point or a fork that has been computed.
    pub fn point(&self, position: usize) -> Result<Point> {
        let mut point =
            Point { windows: at(&self.windows, position), recurrences: at(&self.recurrences, position) };
        for (&layer, &length) in &self.window_lengths {
            let all = self.by_position.get(&layer).context("a point lies where nothing was kept")?;
            let count = length.min(position);
            point.windows.insert(layer, copy_of(all, position - count, count)?);
        }
        Ok(point)
    }

    /// Its own tensors, not copies. Points lie on the trunk, which no later pass overwrites.
    pub fn positions(&self) -> Positions {
        let mut layers = self.by_position.clone();
        layers.retain(|layer, _| !self.window_lengths.contains_key(layer));
        Positions { layers }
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
        attention.chain(recurrent).map(value_bytes).sum()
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
        self.drop_unneeded(|other| other == layer);
    }

    fn drop_unneeded(&mut self, is_done: impl Fn(usize) -> bool) {
        let is_needed = |&(layer, position): &(usize, usize)| {
            !is_done(layer) || self.forks.contains(&position) || self.points.contains(&position)
        };
        self.windows.retain(|key, _| is_needed(key));
        self.recurrences.retain(|key, _| is_needed(key));
    }

    fn before(&self, layer: usize, position: usize) -> Result<KeysAndValues> {
        if let Some(window) = self.windows.get(&(layer, position)) {
            return Ok(window.clone());
        }
        let all = self.by_position.get(&layer).context("a piece resumes a job that has no past")?;
        view_of(all, 0, position)
    }

    /// Makes room for all of the job's positions at the first write.
    fn write(&mut self, layer: usize, position: usize, new: &KeysAndValues) -> Result<()> {
        let KeysAndValues { keys, values } = new;
        let height = self.longest_row.context("a job of one pass has no past to write to")?;
        let blank = |like: &Tensor| Tensor::zeros((height, like.dim(1)?), like.dtype(), like.device());
        let all = match self.by_position.entry(layer) {
            Entry::Occupied(kept) => kept.into_mut(),
            Entry::Vacant(place) => {
                place.insert(KeysAndValues { keys: blank(keys)?, values: blank(values)? })
            }
        };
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
        if let (Some(length), Sliding::ByPosition) = (window, past.sliding) {
            past.window_lengths.insert(layer, length);
        }
        let window = window.filter(|_| past.sliding == Sliding::Windows);
        match (piece.later, window) {
            (Later::Nothing, _) | (Later::Attend, Some(_)) => {}
            (Later::Resume, Some(window)) => {
                let kept = history.gather(pass, index, piece.end().saturating_sub(window))?;
                past.windows.insert((layer, piece.end()), kept);
            }
            (Later::Attend | Later::Resume, None) if past.longest_row.is_some() => {
                let own = view_of(&history.present, piece.span.start, piece.span.len())?;
                past.write(layer, piece.position, &own)?;
            }
            (Later::Resume, None) if past.points.last() == Some(&piece.end()) => {
                past.by_position.insert(layer, history.gather(pass, index, 0)?);
            }
            (Later::Attend | Later::Resume, None) => {}
        }
    }
    for past in pasts {
        past.drop_passed(layer);
    }
    Ok(())
}

fn view_of(all: &KeysAndValues, first: usize, count: usize) -> Result<KeysAndValues> {
    Ok(KeysAndValues { keys: all.keys.narrow(0, first, count)?, values: all.values.narrow(0, first, count)? })
}

/// What each layer kept at one position.
fn at<T: Clone>(kept: &HashMap<(usize, usize), T>, position: usize) -> HashMap<usize, T> {
    let here = kept.iter().filter(|((_, other), _)| *other == position);
    here.map(|((layer, _), kept)| (*layer, kept.clone())).collect()
}
