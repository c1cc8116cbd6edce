//! Tiles in plain Rust. They define what the others compute, and serve CPUs that have nothing better.

use std::array::from_fn;

use super::Tiles;
use super::register::{Register, tile_function};
use crate::encoding::{Line, PANEL_ROWS};

pub const PORTABLE: Tiles = Tiles::new(1, floats, shorts, bytes);

tile_function! { fn floats: [Line; 1], integer: false, |sum, weights, inputs| add_floats(sum, weights, inputs) }
tile_function! { fn shorts: [Line; 1], integer: true, |sum, weights, inputs| add_shorts(sum, weights, inputs) }
tile_function! { fn bytes: [Line; 1], integer: true, |sum, weights, inputs| add_bytes(sum, weights, inputs) }

#[cfg(test)]
pub const WIDEST: Tiles = {
    tile_function! { fn floats: [Line; 4], integer: false, |sum, weights, inputs| add_floats(sum, weights, inputs) }
    tile_function! { fn shorts: [Line; 4], integer: true, |sum, weights, inputs| add_shorts(sum, weights, inputs) }
    tile_function! { fn bytes: [Line; 4], integer: true, |sum, weights, inputs| add_bytes(sum, weights, inputs) }
    Tiles::new(4, floats, shorts, bytes)
};

/// Multiplies and adds with two roundings, where the other sets have one. Without the instruction, fusing is
/// very slow.
#[inline(always)]
fn add_floats(sum: Line, weights: Line, inputs: Line) -> Line {
    as_floats(sum, as_floats(weights, inputs, |weight, input| weight * input), |sum, product| sum + product)
}

#[inline(always)]
fn add_shorts(sum: Line, weights: Line, inputs: Line) -> Line {
    add_integers::<i16, i16, 2>(sum, bytemuck::cast(weights), bytemuck::cast(inputs))
}

#[inline(always)]
fn add_bytes(sum: Line, weights: Line, inputs: Line) -> Line {
    add_integers::<u8, i8, 4>(sum, bytemuck::cast(weights), bytemuck::cast(inputs))
}

/// The sums are not wrapping ones, so a build with overflow checks proves that the scaling leaves room.
#[inline(always)]
fn add_integers<W: Copy + Into<i32>, I: Copy + Into<i32>, const COLUMNS: usize>(
    mut sums: Line,
    weights: [[W; COLUMNS]; PANEL_ROWS],
    inputs: [[I; COLUMNS]; PANEL_ROWS],
) -> Line {
    for (sum, (weights, inputs)) in sums.iter_mut().zip(weights.iter().zip(&inputs)) {
        for (&weight, &input) in weights.iter().zip(inputs) {
            *sum = (sum.cast_signed() + weight.into() * input.into()).cast_unsigned();
        }
    }
    sums
}

#[inline(always)]
fn as_floats(left: Line, right: Line, operation: impl Fn(f32, f32) -> f32) -> Line {
    from_fn(|lane| operation(f32::from_bits(left[lane]), f32::from_bits(right[lane])).to_bits())
}

impl Register for Line {
    const LANES: usize = PANEL_ROWS;

    #[inline(always)]
    unsafe fn load(from: *const u32) -> Self {
        // SAFETY: by the trait's contract.
        unsafe { from.cast::<Self>().read() }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut u32) {
        // SAFETY: by the trait's contract.
        unsafe { to.cast::<Self>().write(self) }
    }

    #[inline(always)]
    unsafe fn splat(word: u32) -> Self {
        [word; PANEL_ROWS]
    }

    #[inline(always)]
    unsafe fn integers_to_floats(self) -> Self {
        self.map(|word| (word.cast_signed() as f32).to_bits())
    }

    #[inline(always)]
    unsafe fn times(self, other: Self) -> Self {
        as_floats(self, other, |left, right| left * right)
    }

    #[inline(always)]
    unsafe fn plus(self, other: Self) -> Self {
        as_floats(self, other, |left, right| left + right)
    }
}
