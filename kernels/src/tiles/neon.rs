//! Tiles for 64-bit ARM.

use std::arch::aarch64::*;
use std::arch::asm;

use super::register::{Dot, multiply, register, tile_function};
use super::{Tile, Tiles};
use crate::encoding::PANEL_ROWS;
use crate::int8::WEIGHT_BIAS;

pub const NEON: Tiles = Tiles::new(1, neon_f32, neon_int16, neon_int8);
pub const NEON_DOT: Tiles = Tiles::new(1, neon_f32, neon_int16, dot_int8);

tile_function! {
    #[target_feature(enable = "neon")]
    fn neon_f32: [float32x4_t; 4], integer: false,
    |sum, weights, inputs| vfmaq_f32(sum, weights, inputs)
}

/// NEON cannot add neighbouring int16 products as it makes them. So each has a sum of its own until the end.
struct Int16;

/// Both sides of an ARM product have the same sign, so the weights lose their bias and sums start from zero.
struct Int8;

/// The same with `sdot`, which adds four products at once.
struct DotInt8;

unsafe fn neon_int16(tile: &Tile) {
    // The sums take twice the registers, so a panel goes in halves.
    for first_row in [0, PANEL_ROWS / 2] {
        // SAFETY: the caller makes the same promises.
        unsafe { multiply::<Int16, 2>(tile, first_row) }
    }
}

unsafe fn neon_int8(tile: &Tile) {
    // SAFETY: the caller makes the same promises.
    unsafe { multiply::<Int8, 4>(tile, 0) }
}

#[target_feature(enable = "neon,dotprod")]
unsafe fn dot_int8(tile: &Tile) {
    // SAFETY: the caller makes the same promises.
    unsafe { multiply::<DotInt8, 4>(tile, 0) }
}

impl Dot for Int16 {
    const IS_INTEGER: bool = true;
    type Register = float32x4_t;
    type Sum = [int32x4_t; 2];

    #[inline]
    #[target_feature(enable = "neon")]
    unsafe fn start(_offset: float32x4_t) -> Self::Sum {
        [vdupq_n_s32(0); 2]
    }

    #[inline]
    #[target_feature(enable = "neon")]
    unsafe fn add_products([low, high]: Self::Sum, weights: float32x4_t, inputs: float32x4_t) -> Self::Sum {
        let weights = vreinterpretq_s16_f32(weights);
        let inputs = vreinterpretq_s16_f32(inputs);
        [vmlal_s16(low, vget_low_s16(weights), vget_low_s16(inputs)), vmlal_high_s16(high, weights, inputs)]
    }

    #[inline]
    #[target_feature(enable = "neon")]
    unsafe fn finish([low, high]: Self::Sum) -> float32x4_t {
        vreinterpretq_f32_s32(vpaddq_s32(low, high))
    }
}

impl Dot for Int8 {
    const IS_INTEGER: bool = true;
    type Register = float32x4_t;
    type Sum = int32x4_t;

    #[inline]
    #[target_feature(enable = "neon")]
    unsafe fn start(_offset: float32x4_t) -> int32x4_t {
        vdupq_n_s32(0)
    }

    #[inline]
    #[target_feature(enable = "neon")]
    unsafe fn add_products(sum: int32x4_t, weights: float32x4_t, inputs: float32x4_t) -> int32x4_t {
        let weights = unbias(weights);
        let inputs = vreinterpretq_s8_f32(inputs);
        let low = vmull_s8(vget_low_s8(weights), vget_low_s8(inputs));
        vpadalq_s16(sum, vpaddq_s16(low, vmull_high_s8(weights, inputs)))
    }

    #[inline]
    #[target_feature(enable = "neon")]
    unsafe fn finish(sum: int32x4_t) -> float32x4_t {
        vreinterpretq_f32_s32(sum)
    }
}

impl Dot for DotInt8 {
    const IS_INTEGER: bool = true;
    type Register = float32x4_t;
    type Sum = int32x4_t;

    #[inline]
    #[target_feature(enable = "neon")]
    unsafe fn start(_offset: float32x4_t) -> int32x4_t {
        vdupq_n_s32(0)
    }

    #[inline]
    #[target_feature(enable = "neon,dotprod")]
    unsafe fn add_products(mut sum: int32x4_t, weights: float32x4_t, inputs: float32x4_t) -> int32x4_t {
        let weights = unbias(weights);
        // SAFETY: it touches only these registers. Its intrinsic is not stable.
        unsafe {
            asm!(
                "sdot {sum:v}.4s, {weights:v}.16b, {inputs:v}.16b",
                sum = inout(vreg) sum,
                weights = in(vreg) weights,
                inputs = in(vreg) inputs,
                options(nomem, nostack, preserves_flags),
            );
        }
        sum
    }

    #[inline]
    #[target_feature(enable = "neon")]
    unsafe fn finish(sum: int32x4_t) -> float32x4_t {
        vreinterpretq_f32_s32(sum)
    }
}

#[inline]
#[target_feature(enable = "neon")]
fn unbias(weights: float32x4_t) -> int8x16_t {
    vsubq_s8(vreinterpretq_s8_f32(weights), vdupq_n_s8(WEIGHT_BIAS))
}

register! {
    float32x4_t, 4, vld1q_f32, vst1q_f32, vdupq_n_f32,
    vreinterpretq_s32_f32, vcvtq_f32_s32, vmulq_f32, vaddq_f32
}
