//! A pass's trees as the kernels read them, uploaded once for all layers.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use candle_core::Result;

use super::Cuda;
use super::launch::Table;
use super::walks::Walks;
use crate::ops::{Pass, Piece};

pub const NONE: i32 = -1;

type TileKey = (usize, Range<usize>);

pub struct Tables {
    pub pieces: Table,
    /// See `Convolve` in `convolution.cuh`.
    pub previous: Table,
    /// See `Delta` in `delta.cuh`.
    pub steps: Table,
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
}

impl Tables {
    pub fn upload(cuda: &Cuda, pass: &Pass) -> Result<Self> {
        let walks = Walks::of(pass);
        Ok(Self {
            pieces: cuda.upload(&Vec::from_iter(pass.pieces().iter().map(entry)))?,
            previous: cuda.upload(&previous_rows(pass.pieces()))?,
            steps: cuda.upload(&walks.steps)?,
            walks: cuda.upload(&walks.bounds)?,
            walk_count: walks.bounds.len() - 1,
            slot_count: walks.slot_count,
            tiles: RefCell::default(),
        })
    }
}

fn entry(piece: &Piece) -> Entry {
    Entry {
        first_row: piece.span.start as i32,
        length: piece.span.len() as i32,
        position: piece.position as i32,
        parent: piece.parent.map_or(NONE, |parent| parent as i32),
        bidirectional: piece.bidirectional.into(),
    }
}

fn previous_rows(pieces: &[Piece]) -> Vec<i32> {
    let mut previous = Vec::new();
    for (piece, index) in pieces.iter().zip(0i32..) {
        previous.push(piece.parent.map_or(!index, |parent| pieces[parent].span.end as i32 - 1));
        previous.extend(piece.span.start as i32..piece.span.end as i32 - 1);
    }
    previous
}
