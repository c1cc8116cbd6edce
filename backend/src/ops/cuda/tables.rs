//! A pass's trees as the kernels read them, uploaded once for all layers.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use candle_core::Result;

use super::Cuda;
use super::launch::Table;
use crate::ops::{Pass, Piece};

/// The delta rule's walks that run side by side. This many fill a large GPU, and each needs its own slots.
const MOST_WALKS: usize = 16;
const NONE: i32 = -1;

type TileKey = (usize, Range<usize>);

pub struct Tables {
    pub pieces: Table,
    /// See `Convolve` in `convolution.cuh`.
    pub previous: Table,
    /// See `Delta` in `delta.cuh`.
    pub walks: Table,
    pub walk_count: usize,
    pub slot_count: usize,
    /// Attention's tiles and their count, by how many query heads share a key head and by the tokens.
    pub tiles: RefCell<HashMap<TileKey, (Table, usize)>>,
}

/// `Piece` in `common.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Entry {
    first_row: i32,
    length: i32,
    position: i32,
    parent: i32,
    bidirectional: i32,
    restore_slot: i32,
    save_slot: i32,
}

impl Tables {
    pub fn upload(cuda: &Cuda, pass: &Pass) -> Result<Self> {
        let walks = walks(pass);
        let (entries, slot_count) = entries(pass, &walks);
        Ok(Self {
            pieces: cuda.upload(&entries)?,
            previous: cuda.upload(&previous_rows(pass.pieces()))?,
            walks: cuda.upload(&walks)?,
            walk_count: walks.len() - 1,
            slot_count,
            tiles: RefCell::default(),
        })
    }
}

/// The bounds of ranges of pieces, each of whole trees.
fn walks(pass: &Pass) -> Vec<u32> {
    let share = pass.tokens().len().div_ceil(MOST_WALKS);
    let mut bounds = Vec::new();
    let mut next_row = 0;
    for (piece, index) in pass.pieces().iter().zip(0..) {
        if piece.parent.is_none() && piece.span.start >= next_row {
            bounds.push(index);
            next_row = piece.span.start + share;
        }
    }
    bounds.push(pass.pieces().len() as u32);
    bounds
}

/// Also gives the number of slots. A first child takes over its parent's state where it is; for the others
/// the state waits in a slot, which is free again once the last has begun.
fn entries(pass: &Pass, walks: &[u32]) -> (Vec<Entry>, usize) {
    let pieces = pass.pieces();
    let last_child = pass.last_children();
    let mut entries = Vec::<Entry>::new();
    let mut slot_count = 0;
    for walk in walks.windows(2) {
        let mut free = Vec::new();
        for index in walk[0] as usize..walk[1] as usize {
            let piece = &pieces[index];
            let distant_parent = piece.parent.filter(|&parent| parent + 1 != index);
            let restore_slot = distant_parent.map_or(NONE, |parent| entries[parent].save_slot);
            if distant_parent.is_some_and(|parent| last_child[parent] == Some(index)) {
                free.push(restore_slot);
            }
            let save_slot =
                if last_child[index] > Some(index + 1) { free.pop().unwrap_or(slot_count) } else { NONE };
            slot_count = slot_count.max(save_slot + 1);
            entries.push(Entry {
                first_row: piece.span.start as i32,
                length: piece.span.len() as i32,
                position: piece.position as i32,
                parent: piece.parent.map_or(NONE, |parent| parent as i32),
                bidirectional: piece.bidirectional.into(),
                restore_slot,
                save_slot,
            });
        }
    }
    (entries, slot_count as usize)
}

fn previous_rows(pieces: &[Piece]) -> Vec<i32> {
    let mut previous = Vec::new();
    for (piece, index) in pieces.iter().zip(0i32..) {
        previous.push(piece.parent.map_or(!index, |parent| pieces[parent].span.end as i32 - 1));
        previous.extend(piece.span.start as i32..piece.span.end as i32 - 1);
    }
    previous
}
