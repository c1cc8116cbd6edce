//! What a model needs in order to go on from a position that some other job computed.
//!
//! Nothing here is ever written to, so any number of jobs may read it at once.

use std::collections::HashMap;

use candle_core::{Result, Tensor};

use crate::ops::KeysAndValues;

/// What a tensor takes beside its values: its handle, its layout, its place in a map, and the allocator's headers.
pub const TENSOR_OVERHEAD_BYTES: u64 = 384;

/// The keys and values of the layers that see every position, from the first position on.
#[derive(Default)]
pub struct Positions {
    /// By layer.
    pub(super) layers: HashMap<usize, KeysAndValues>,
}

/// The sliding and recurrent layers at one position. It is empty in a model that has neither.
#[derive(Default)]
pub struct Point {
    /// By layer.
    pub(super) windows: HashMap<usize, KeysAndValues>,
    pub(super) recurrences: HashMap<usize, Recurrence>,
}

/// A recurrent layer at one position.
#[derive(Clone)]
pub struct Recurrence {
    /// The last inputs of its convolution.
    pub inputs: Tensor,
    pub state: Tensor,
}

impl Positions {
    pub fn bytes(&self) -> u64 {
        with_overhead(self.layers.values().flat_map(|kept| [&kept.keys, &kept.values]))
    }

    /// A copy of the first `count` positions, in no more memory than they need.
    pub fn first(&self, count: usize) -> Result<Self> {
        let layers = self.layers.iter().map(|(&layer, all)| Ok((layer, copy_of(all, 0, count)?)));
        Ok(Self { layers: layers.collect::<Result<_>>()? })
    }
}

impl Point {
    pub fn bytes(&self) -> u64 {
        let windows = self.windows.values().flat_map(|kept| [&kept.keys, &kept.values]);
        with_overhead(windows.chain(self.recurrences.values().flat_map(|kept| [&kept.inputs, &kept.state])))
    }
}

/// A view would keep all of its source alive.
pub(super) fn copy_of(all: &KeysAndValues, first: usize, count: usize) -> Result<KeysAndValues> {
    let copy = |all: &Tensor| all.narrow(0, first, count)?.force_contiguous();
    Ok(KeysAndValues { keys: copy(&all.keys)?, values: copy(&all.values)? })
}

pub(super) fn value_bytes(tensor: &Tensor) -> u64 {
    (tensor.elem_count() * tensor.dtype().size_in_bytes()) as u64
}

fn with_overhead<'a>(tensors: impl Iterator<Item = &'a Tensor>) -> u64 {
    tensors.map(|tensor| value_bytes(tensor) + TENSOR_OVERHEAD_BYTES).sum()
}
