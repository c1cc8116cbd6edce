//! A product's inputs, quantised and put in the order in which tiles read them.

use rayon::prelude::*;

use crate::encoding::{BLOCK_COLUMNS, Encoding};
use crate::instruction_set::InstructionSet;
use crate::int8;
use crate::packed::Shape;
use crate::quantize::{self, COLUMN_STEP};
use crate::tiles::{Group, STEP_WORDS, Scales, TILE_TOKENS, group_count, prefetch};

/// Less than this many tiles' inputs are ready sooner than another thread wakes.
const TASK_TILES: usize = 8;

/// An f32 matrix with a row for each token. Rows begin `stride` values apart.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub values: &'a [f32],
    pub stride: usize,
    pub tokens: usize,
}

/// The inputs of every tile, by block and then by tile, so that a block's are read as one stream.
#[derive(Default)]
pub struct Arranged {
    groups: Vec<Group>,
    scales: Vec<Scales>,
    /// How many groups each tile has room for.
    tile_groups: usize,
    tiles: usize,
}

impl Arranged {
    /// Replaces what it holds, keeping its memory.
    pub fn fill(&mut self, set: InstructionSet, inputs: Inputs, weights: Shape) {
        self.tile_groups = group_count(weights.encoding, BLOCK_COLUMNS);
        self.tiles = inputs.tokens.div_ceil(TILE_TOKENS);
        let count = weights.block_count() * self.tiles;
        if self.groups.len() < count * self.tile_groups {
            self.groups.reserve_exact(count * self.tile_groups - self.groups.len());
            self.groups.resize(count * self.tile_groups, Group::default());
        }
        self.scales.resize(count.max(self.scales.len()), Scales::default());

        let tiles = self.tiles;
        let all = self.groups.par_chunks_mut(self.tile_groups).zip(&mut self.scales[..count]).enumerate();
        all.with_min_len(TASK_TILES).for_each(|(index, (groups, scales))| {
            let columns = weights.columns(index / tiles);
            let tokens = (index % tiles * TILE_TOKENS..inputs.tokens).take(TILE_TOKENS);
            set.run(
                #[inline(always)]
                || {
                    for (slot, token) in tokens.enumerate() {
                        let row = &inputs.values[token * inputs.stride..][columns.clone()];
                        // The rows are too far apart for the processor to see the pattern.
                        let below = row.as_ptr().wrapping_add(2 * inputs.stride);
                        for line in (0..BLOCK_COLUMNS).step_by(COLUMN_STEP) {
                            prefetch(below.wrapping_add(line));
                        }
                        // Both arms do the same, but with a length that is known the first is much faster.
                        match row.first_chunk::<BLOCK_COLUMNS>() {
                            Some(whole) => arrange_row(whole, weights.encoding, slot, groups, scales),
                            None => arrange_row(row, weights.encoding, slot, groups, scales),
                        }
                    }
                },
            );
        });
    }

    /// The groups of one block of one tile, with room for a whole block, and their scales.
    #[inline(always)]
    pub fn tile(&self, block: usize, tile: usize) -> (&[Group], &Scales) {
        let index = block * self.tiles + tile;
        (&self.groups[index * self.tile_groups..][..self.tile_groups], &self.scales[index])
    }
}

#[inline(always)]
fn arrange_row(row: &[f32], encoding: Encoding, slot: usize, groups: &mut [Group], scales: &mut Scales) {
    let columns = row.len().next_multiple_of(COLUMN_STEP);
    let copy;
    let mut values = row;
    if row.len() < columns {
        copy = padded(row);
        values = &copy[..columns];
    }
    match encoding {
        Encoding::Exact(_) | Encoding::Fp8 => place(bytemuck::cast_slice(values), slot, groups),
        Encoding::Int16 => {
            let integers = &mut [0; BLOCK_COLUMNS][..columns];
            scales.factors[slot] = quantize::to_int16(values, integers);
            scales.offsets[slot] = 0;
            place(bytemuck::cast_slice(integers), slot, groups);
        }
        Encoding::Int8 => {
            let words = &mut [0; BLOCK_COLUMNS / 4][..columns / 4];
            let encoded = int8::encode_inputs(&mut padded(values)[..columns], words);
            scales.factors[slot] = encoded.scale;
            scales.offsets[slot] = encoded.offset;
            scales.run_offsets[slot] = bytemuck::cast(encoded.run_offsets);
            place(bytemuck::cast_slice(words), slot, groups);
        }
    }
}

#[inline(always)]
fn padded(row: &[f32]) -> [f32; BLOCK_COLUMNS] {
    if let Some(whole) = row.first_chunk() {
        return *whole;
    }
    let mut values = [0.0; BLOCK_COLUMNS];
    values[..row.len()].copy_from_slice(row);
    values
}

#[inline(always)]
fn place(bytes: &[u8], slot: usize, groups: &mut [Group]) {
    for (group, &step) in groups.iter_mut().zip(bytes.as_chunks::<{ 4 * STEP_WORDS }>().0) {
        group[slot] = bytemuck::cast(step);
    }
}
