//! A pass's trees as the kernels read them, uploaded once for all layers.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use bytemuck::{Pod, Zeroable};
use candle_core::{Result, bail};

use super::Cuda;
use super::launch::Table;
use crate::ops::{Pass, Piece};

/// The delta rule's walks that run side by side. This many fill a large GPU, and each needs its own slots.
const MOST_WALKS: usize = 16;
const NONE: i32 = -1;

pub struct Tables {
    source: Vec<Piece>,
    pub pieces: Table,
    /// See `Convolve` in `convolution.cuh`.
    pub previous: Table,
    /// See `Delta` in `delta.cuh`.
    pub walks: Table,
    pub walk_count: usize,
    pub slot_count: usize,
    /// Attention's tiles and their count, by how many query heads share a key head.
    pub tiles: RefCell<HashMap<usize, (Table, usize)>>,
}

/// `Piece` in `common.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Entry {
    job: i32,
    first_row: i32,
    length: i32,
    position: i32,
    parent: i32,
    bidirectional: i32,
    restore_slot: i32,
    save_slot: i32,
}

impl Cuda {
    pub(super) fn tables(&self, pass: &Pass) -> Result<Rc<Tables>> {
        let mut latest = self.tables.borrow_mut();
        if let Some(tables) = latest.as_ref().filter(|tables| tables.source == pass.pieces) {
            return Ok(tables.clone());
        }
        check(pass)?;
        let walks = walks(pass);
        let (entries, slot_count) = entries(&pass.pieces, &walks);
        let tables = Tables {
            source: pass.pieces.clone(),
            pieces: self.upload(&entries)?,
            previous: self.upload(&previous_rows(&pass.pieces))?,
            walks: self.upload(&walks)?,
            walk_count: walks.len() - 1,
            slot_count,
            tiles: RefCell::default(),
        };
        Ok(latest.insert(Rc::new(tables)).clone())
    }
}

/// What keeps the kernels inside their matrices.
fn check(pass: &Pass) -> Result<()> {
    let (mut row, mut root) = (0, 0);
    for (index, piece) in pass.pieces.iter().enumerate() {
        let follows = |parent: usize| {
            (root..index).contains(&parent)
                && (pass.pieces[parent].job, pass.pieces[parent].end()) == (piece.job, piece.position)
        };
        if piece.rows.start != row || piece.rows.is_empty() || !piece.parent.is_none_or(follows) {
            bail!("piece {index} of a pass is out of place");
        }
        row = piece.rows.end;
        root = if piece.parent.is_none() { index } else { root };
    }
    if row != pass.tokens.len() {
        bail!("a pass has {} tokens, and its pieces {row}", pass.tokens.len());
    }
    Ok(())
}

/// The bounds of ranges of pieces, each of whole trees.
fn walks(pass: &Pass) -> Vec<u32> {
    let share = pass.tokens.len().div_ceil(MOST_WALKS);
    let (mut bounds, mut next_row) = (Vec::new(), 0);
    for (piece, index) in pass.pieces.iter().zip(0..) {
        if piece.parent.is_none() && piece.rows.start >= next_row {
            bounds.push(index);
            next_row = piece.rows.start + share;
        }
    }
    bounds.push(pass.pieces.len() as u32);
    bounds
}

/// Also gives the number of slots. A first child takes over its parent's state where it is; for the others
/// the state waits in a slot, which is free again once the last has begun.
fn entries(pieces: &[Piece], walks: &[u32]) -> (Vec<Entry>, usize) {
    let mut last_child = vec![0; pieces.len()];
    for (index, piece) in pieces.iter().enumerate() {
        piece.parent.inspect(|&parent| last_child[parent] = index);
    }
    let (mut entries, mut slot_count) = (Vec::<Entry>::new(), 0);
    for walk in walks.windows(2) {
        let mut free = Vec::new();
        for index in walk[0] as usize..walk[1] as usize {
            let piece = &pieces[index];
            let distant_parent = piece.parent.filter(|&parent| parent + 1 != index);
            let restore_slot = distant_parent.map_or(NONE, |parent| entries[parent].save_slot);
            if distant_parent.is_some_and(|parent| last_child[parent] == index) {
                free.push(restore_slot);
            }
            let save_slot =
                if last_child[index] > index + 1 { free.pop().unwrap_or(slot_count) } else { NONE };
            slot_count = slot_count.max(save_slot + 1);
            entries.push(Entry {
                job: piece.job as i32,
                first_row: piece.rows.start as i32,
                length: piece.rows.len() as i32,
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
        previous.push(piece.parent.map_or(!index, |parent| pieces[parent].rows.end as i32 - 1));
        previous.extend(piece.rows.start as i32..piece.rows.end as i32 - 1);
    }
    previous
}
