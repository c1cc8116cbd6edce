//! The rotation that int8 gives each block, which spreads an outlier over all its columns.
//!
//! Weights and inputs get the same rotation, so their product is unchanged.

use crate::encoding::BLOCK_COLUMNS;

/// Fixed signs that look random. Without them a row of equal values would rotate into a single spike.
pub const SIGNS: [f32; BLOCK_COLUMNS] = {
    let mut signs = [1.0; BLOCK_COLUMNS];
    let mut state: u32 = 1;
    let mut column = 0;
    while column < BLOCK_COLUMNS {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        if state >> 31 == 1 {
            signs[column] = -1.0;
        }
        column += 1;
    }
    signs
};

#[inline(always)]
pub fn rotate(values: &mut [f32]) {
    flip_signs(values);
    hadamard(values);
}

#[inline(always)]
pub fn rotate_back(values: &mut [f32]) {
    hadamard(values);
    flip_signs(values);
}

#[inline(always)]
fn flip_signs(values: &mut [f32]) {
    for (value, sign) in values.iter_mut().zip(&SIGNS) {
        *value *= sign;
    }
}

/// The orthonormal Hadamard transform, which is its own inverse. A short block goes in parts that are powers of two.
#[inline(always)]
fn hadamard(mut values: &mut [f32]) {
    let mut spare = [0.0; BLOCK_COLUMNS];
    while !values.is_empty() {
        let stages = values.len().ilog2();
        let (part, rest) = values.split_at_mut(1 << stages);
        let spare = &mut spare[..part.len()];
        for _ in 0..stages / 2 {
            butterflies(part, spare);
            butterflies(spare, part);
        }
        if stages % 2 == 1 {
            butterflies(part, spare);
            part.copy_from_slice(spare);
        }
        let shrink = (part.len() as f32).sqrt().recip();
        for value in part {
            *value *= shrink;
        }
        values = rest;
    }
}

/// Does one stage of the transform in Pease's constant-geometry order, in which every stage is the same loop.
#[inline(always)]
fn butterflies(from: &[f32], to: &mut [f32]) {
    let (lefts, rights) = from.split_at(from.len() / 2);
    for ((left, right), pair) in lefts.iter().zip(rights).zip(to.as_chunks_mut().0) {
        *pair = [left + right, left - right];
    }
}
