//! A product's inputs as tiles read them. Floats are read where they lie, and integers are quantised first.

use std::ops::Range;

use crate::encoding::{BLOCK_COLUMNS, Encoding, HALF_BLOCK};
use crate::instruction_set::InstructionSet;
use crate::int8;
use crate::packed::Shape;
use crate::quantize::{self, COLUMN_STEP};
use crate::tasks::for_each_task;
use crate::tiles::{Group, STEP_WORDS, Scales, TILE_TOKENS, TileInputs, prefetch, prefetch_to_write};

/// An f32 matrix with a row for each token. Rows begin `stride` values apart.
///
/// An odd number of cache lines is the best stride. Rows that lie a power of two apart push each other out of the cache.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub values: &'a [f32],
    pub stride: usize,
    pub tokens: usize,
}

/// Buffers for inputs that must be copied or quantised before tiles can read them.
#[derive(Default)]
pub struct Converted {
    /// Floats whose rows had to be padded to whole steps.
    floats: Vec<f32>,
    /// These two are ordered by block and then by tile, so that a block's integers are read as one stream.
    groups: Vec<Group>,
    scales: Vec<Scales>,
}

/// The inputs of every tile.
pub struct Prepared<'a> {
    words: &'a [u32],
    token_stride: usize,
    tile_stride: usize,
    block_stride: usize,
    scales: &'a [Scales],
    tiles: usize,
    weights: Shape,
}

impl Converted {
    /// Prepares the inputs of one product, reusing the memory of the last.
    pub fn prepare<'a>(
        &'a mut self,
        set: InstructionSet,
        inputs: Inputs<'a>,
        weights: Shape,
    ) -> Prepared<'a> {
        let tiles = inputs.tokens.div_ceil(TILE_TOKENS);
        self.scales.resize(weights.block_count() * tiles, Scales::default());
        if weights.encoding.is_integer() {
            self.quantize(set, inputs, weights, tiles);
            let tile_stride = group_count(weights.encoding, BLOCK_COLUMNS) * TILE_TOKENS * STEP_WORDS;
            return Prepared {
                words: bytemuck::cast_slice(&self.groups),
                token_stride: STEP_WORDS,
                tile_stride,
                block_stride: tiles * tile_stride,
                scales: &self.scales,
                tiles,
                weights,
            };
        }
        let inputs = in_whole_steps(inputs, weights.width, &mut self.floats);
        Prepared {
            words: bytemuck::cast_slice(inputs.values),
            token_stride: inputs.stride,
            tile_stride: TILE_TOKENS * inputs.stride,
            block_stride: BLOCK_COLUMNS,
            scales: &self.scales,
            tiles,
            weights,
        }
    }

    fn quantize(&mut self, set: InstructionSet, inputs: Inputs, weights: Shape, tiles: usize) {
        let tile_groups = group_count(weights.encoding, BLOCK_COLUMNS);
        let count = self.scales.len() * tile_groups;
        if self.groups.len() < count {
            self.groups.reserve_exact(count - self.groups.len());
            self.groups.resize(count, Group::default());
        }

        let blocks = weights.block_count();
        let (groups, scales) = (Slots(self.groups.as_mut_ptr()), Slots(self.scales.as_mut_ptr()));
        for_each_task(
            tiles * blocks,
            || (),
            |(), task| {
                let (tile, block) = (task / blocks, task % blocks);
                let index = block * tiles + tile;
                // SAFETY: both lists have room for every block of every tile, and each is one task's.
                let (groups, scales) =
                    unsafe { (groups.take(index * tile_groups, tile_groups), scales.take(index, 1)) };
                quantize_tile(
                    set,
                    inputs,
                    tile,
                    weights.columns(block),
                    weights.encoding,
                    groups,
                    &mut scales[0],
                );
            },
        );
    }
}

/// A list that tasks fill in disjoint places.
struct Slots<T>(*mut T);

// SAFETY: `take` asks that each thread keeps to places of its own.
unsafe impl<T: Send> Sync for Slots<T> {}

impl<T> Slots<T> {
    /// # Safety
    /// The places must be inside the list, and nobody else may use them while the result lives.
    unsafe fn take<'a>(&self, first: usize, count: usize) -> &'a mut [T] {
        // SAFETY: by the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.0.add(first), count) }
    }
}

fn quantize_tile(
    set: InstructionSet,
    inputs: Inputs,
    tile: usize,
    columns: Range<usize>,
    encoding: Encoding,
    groups: &mut [Group],
    scales: &mut Scales,
) {
    // The rows are too far apart for the processor's own prefetcher to follow.
    let prefetch_row = |token: usize| {
        let first = inputs.values.as_ptr().wrapping_add(token * inputs.stride);
        columns.clone().step_by(COLUMN_STEP).for_each(|column| prefetch(first.wrapping_add(column)));
    };
    let tokens = tile * TILE_TOKENS..inputs.tokens.min((tile + 1) * TILE_TOKENS);
    prefetch_row(tokens.start);
    // Every core has read these places for the last product.
    let places: &[u32] = bytemuck::cast_slice(&groups[..group_count(encoding, columns.len())]);
    places.chunks(COLUMN_STEP).for_each(|line| prefetch_to_write(line.as_ptr()));
    scales.run_offsets.iter().for_each(|offsets| prefetch_to_write(offsets));
    for (slot, token) in tokens.clone().enumerate() {
        let row = &inputs.values[token * inputs.stride..][columns.clone()];
        if token + 1 < tokens.end {
            prefetch_row(token + 1);
        }
        if encoding == Encoding::Int8
            && let Some(encoded) = int8::encode_in_registers(set, row, slot, groups)
        {
            encoded.record(slot, scales);
            continue;
        }
        set.run(
            #[inline(always)]
            // All arms do the same, but the compiler makes much faster code for a constant length.
            || match row.len() {
                BLOCK_COLUMNS => quantize_row(&row[..BLOCK_COLUMNS], encoding, slot, groups, scales),
                HALF_BLOCK => quantize_row(&row[..HALF_BLOCK], encoding, slot, groups, scales),
                _ => quantize_row(row, encoding, slot, groups, scales),
            },
        );
    }
}

impl Prepared<'_> {
    /// How many groups each tile has in a block.
    #[inline]
    pub fn groups(&self, block: usize) -> usize {
        group_count(self.weights.encoding, self.weights.columns(block).len())
    }

    #[inline(always)]
    pub fn tile(&self, block: usize, tile: usize) -> TileInputs<'_> {
        TileInputs {
            words: &self.words[block * self.block_stride + tile * self.tile_stride..],
            token_stride: self.token_stride,
            scales: &self.scales[block * self.tiles + tile..],
        }
    }
}

#[inline]
fn group_count(weights: Encoding, columns: usize) -> usize {
    let columns_per_word = if weights.is_integer() { weights.columns_per_word() } else { 1 };
    columns.next_multiple_of(COLUMN_STEP) / (columns_per_word * STEP_WORDS)
}

/// Pads each row with zeros to whole steps, in `copy` if need be. The weights' own padding is not enough,
/// since whatever follows a row might be NaN.
fn in_whole_steps<'a>(inputs: Inputs<'a>, width: usize, copy: &'a mut Vec<f32>) -> Inputs<'a> {
    let stride = width.next_multiple_of(COLUMN_STEP);
    if stride == width {
        return inputs;
    }
    copy.clear();
    copy.resize(inputs.tokens * stride, 0.0);
    for (token, row) in copy.chunks_exact_mut(stride).enumerate() {
        row[..width].copy_from_slice(&inputs.values[token * inputs.stride..][..width]);
    }
    Inputs { values: copy, stride, ..inputs }
}

#[inline(always)]
fn quantize_row(row: &[f32], encoding: Encoding, slot: usize, groups: &mut [Group], scales: &mut Scales) {
    let columns = row.len().next_multiple_of(COLUMN_STEP);
    let copy;
    let mut values = row;
    if row.len() < columns {
        copy = padded(row);
        values = &copy[..columns];
    }
    if encoding == Encoding::Int16 {
        let integers = &mut [0; BLOCK_COLUMNS][..columns];
        scales.factors[slot] = quantize::to_int16(values, integers);
        scales.offsets[slot] = 0;
        place(bytemuck::cast_slice(integers), slot, groups);
    } else {
        let words = &mut [0; BLOCK_COLUMNS / 4][..columns / 4];
        int8::encode_inputs(&mut padded(values)[..columns], words).record(slot, scales);
        place(bytemuck::cast_slice(words), slot, groups);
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
