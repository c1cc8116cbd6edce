//! Tiles for AVX2 and AVX-512.
//!
//! Each step is inline assembly. Given intrinsics, the compiler reorders the steps of the unrolled loop, runs
//! out of registers, and keeps sums in memory.

use std::arch::x86_64::*;

use super::pairs::{avx2_int8, avx512_int8};
use super::register::{register, tile_function};
use super::{CALL_TILES, Kernel, TILE_TOKENS, Tile, Tiles};
use crate::encoding::Line;
use crate::packed::MAX_STRIP_PANELS;

pub const AVX2: Tiles = {
    let tiles = with_pairs(Tiles::new(1, avx2_f32_tiles, avx2_int16, avx2_int8));
    Tiles { f32: Kernel { call_tiles: CALL_TILES, ..tiles.f32 }, ..tiles }
};
pub const AVX512: Tiles = with_pairs(Tiles::new(4, avx512_f32, avx512_int16, avx512_int8));
pub const AVX512_VNNI: Tiles = Tiles::new(4, avx512_f32, vnni_int16, vnni_int8);

/// Gives int8 the shape that the functions of the `pairs` module have.
const fn with_pairs(tiles: Tiles) -> Tiles {
    Tiles { int8: Kernel { strip_panels: MAX_STRIP_PANELS, call_tiles: CALL_TILES, ..tiles.int8 }, ..tiles }
}

/// One instruction that multiplies and adds.
macro_rules! fused {
    ($instruction:literal, $class:ident, $sum:ident, $weights:ident, $inputs:ident) => {{
        let mut sum = $sum;
        // SAFETY: it touches only these registers.
        unsafe {
            std::arch::asm!(
                concat!($instruction, " {sum}, {weights}, {inputs}"),
                sum = inout($class) sum,
                weights = in($class) $weights,
                inputs = in($class) $inputs,
                options(nomem, nostack, preserves_flags),
            );
        }
        sum
    }};
}

/// One instruction that multiplies and adds neighbours, and another that adds the result to the sum.
macro_rules! pairs_then_add {
    ($multiply:literal, $add:literal, $class:ident, $sum:ident, $weights:ident, $inputs:ident) => {{
        let sum;
        // SAFETY: it touches only these registers.
        unsafe {
            std::arch::asm!(
                concat!($multiply, " {pairs}, {weights}, {inputs}"),
                concat!($add, " {sum}, {before}, {pairs}"),
                sum = lateout($class) sum,
                before = in($class) $sum,
                weights = in($class) $weights,
                inputs = in($class) $inputs,
                pairs = out($class) _,
                options(nomem, nostack, preserves_flags),
            );
        }
        sum
    }};
}
pub(super) use pairs_then_add;

tile_function! {
    #[target_feature(enable = "avx2,fma")]
    fn avx2_f32: [__m256; 2], integer: false,
    |sum, weights, inputs| fused!("vfmadd231ps", ymm_reg, sum, weights, inputs)
}

/// Runs several tiles of floats. One tile of one panel is too little work to be set up by itself.
#[target_feature(enable = "avx2,fma")]
unsafe fn avx2_f32_tiles(all: &Tile) {
    let mut tile = *all;
    for first in (0..all.tokens).step_by(TILE_TOKENS) {
        tile.tokens = TILE_TOKENS.min(all.tokens - first);
        tile.inputs.words = &all.inputs.words[first * all.inputs.token_stride..];
        tile.output = all.output.wrapping_add(first * all.output_stride);
        // SAFETY: this function's caller makes the same promises for every token.
        unsafe { avx2_f32(&tile) };
        tile.trickle.first = tile.trickle.first.wrapping_add(tile.groups * tile.trickle.bytes_per_group);
    }
}

tile_function! {
    #[target_feature(enable = "avx2,fma")]
    fn avx2_int16: [__m256; 2], integer: true,
    |sum, weights, inputs| pairs_then_add!("vpmaddwd", "vpaddd", ymm_reg, sum, weights, inputs)
}

tile_function! {
    #[target_feature(enable = "avx512f")]
    fn avx512_f32: [__m512; 4], integer: false,
    |sum, weights, inputs| fused!("vfmadd231ps", zmm_reg, sum, weights, inputs)
}

tile_function! {
    #[target_feature(enable = "avx512f,avx512bw")]
    fn avx512_int16: [__m512; 4], integer: true,
    |sum, weights, inputs| pairs_then_add!("vpmaddwd", "vpaddd", zmm_reg, sum, weights, inputs)
}

tile_function! {
    #[target_feature(enable = "avx512f,avx512vnni")]
    fn vnni_int16: [__m512; 4], integer: true,
    |sum, weights, inputs| fused!("vpdpwssd", zmm_reg, sum, weights, inputs)
}

tile_function! {
    #[target_feature(enable = "avx512f,avx512vnni")]
    fn vnni_int8: [__m512; 4], integer: true,
    |sum, weights, inputs| fused!("vpdpbusd", zmm_reg, sum, weights, inputs)
}

register! {
    __m256, 8, _mm256_loadu_ps, _mm256_storeu_ps, _mm256_set1_ps,
    _mm256_castps_si256, _mm256_cvtepi32_ps, _mm256_mul_ps, _mm256_add_ps
}
register! {
    __m512, 16, _mm512_loadu_ps, _mm512_storeu_ps, _mm512_set1_ps,
    _mm512_castps_si512, _mm512_cvtepi32_ps, _mm512_mul_ps, _mm512_add_ps
}

/// Each line of pairs becomes a line of its first halves and a line of its second.
#[target_feature(enable = "avx512f,avx512bw")]
pub fn avx512_widen_f16(block: &[Line], wide: &mut [Line]) {
    let apart: [u16; 32] = std::array::from_fn(|at| (at % 16 * 2 + at / 16) as u16);
    for (line, [first, second]) in block.iter().zip(wide.as_chunks_mut().0) {
        let halves = _mm512_permutexvar_epi16(pulp::cast(apart), pulp::cast(*line));
        *first = pulp::cast(_mm512_cvtph_ps(_mm512_castsi512_si256(halves)));
        *second = pulp::cast(_mm512_cvtph_ps(_mm512_extracti64x4_epi64::<1>(halves)));
    }
}

/// The same, half a line at a time.
#[target_feature(enable = "avx2,f16c")]
pub fn avx2_widen_f16(block: &[Line], wide: &mut [Line]) {
    // Bytes move only within each half of a register, so a second step joins the halves' shares.
    let apart: [u8; 32] = std::array::from_fn(|at| (at % 8 / 2 * 4 + at % 16 / 8 * 2 + at % 2) as u8);
    for (line, [first, second]) in block.iter().zip(wide.as_chunks_mut().0) {
        let outputs = first.as_chunks_mut::<8>().0.iter_mut().zip(second.as_chunks_mut::<8>().0);
        for (&pairs, (first, second)) in line.as_chunks::<8>().0.iter().zip(outputs) {
            let shares = _mm256_shuffle_epi8(pulp::cast(pairs), pulp::cast(apart));
            let halves = _mm256_permute4x64_epi64::<0b11_01_10_00>(shares);
            *first = pulp::cast(_mm256_cvtph_ps(_mm256_castsi256_si128(halves)));
            *second = pulp::cast(_mm256_cvtph_ps(_mm256_extracti128_si256::<1>(halves)));
        }
    }
}
