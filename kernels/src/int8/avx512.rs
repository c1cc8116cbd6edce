//! [`encode_inputs`](super::encode_inputs) for a whole block or half of one, with the row held in registers.
//!
//! It does the same arithmetic in the same order, so it gives the same bits. A small model quantises one input for
//! every few hundred that it multiplies, so the portable form would take a third as long as the products do.

use std::arch::x86_64::{__m512, __m512i};

use pulp::cast;
use pulp::x86::V4;

use super::{EncodedInputs, INPUT_LIMITS, MAX_RUNS, RUN_VALUES, WEIGHT_BIAS};
use crate::quantize::{ROUNDER, degenerate_scale};
use crate::rotate::SIGNS;
use crate::tiles::{Group, STEP_WORDS};

const LANES: usize = 16;
/// The groups that sixteen runs fill.
const LINE_GROUPS: usize = LANES / 2;

/// Writes `row` to its `slot` of each group. A plane of the row is `PLANE_LINES` of its `LINES`.
///
/// It gives `None`, and writes nothing, for a row that is all zeros or is not finite.
#[inline(always)]
pub fn encode_inputs<const LINES: usize, const PLANE_LINES: usize>(
    simd: V4,
    row: &[f32],
    slot: usize,
    groups: &mut [Group],
) -> Option<EncodedInputs> {
    const { assert!(LINES == RUN_VALUES * PLANE_LINES) };
    let f = simd.avx512f;
    let lines = rotated::<LINES>(simd, row);
    let factor = factor::<LINES, PLANE_LINES>(simd, &lines)?;

    let mut run_offsets = [0; MAX_RUNS];
    let mut total = f._mm512_setzero_si512();
    for part in 0..PLANE_LINES {
        let mut sums = f._mm512_setzero_si512();
        let mut planes = [sums; RUN_VALUES];
        for (plane, integers) in planes.iter_mut().enumerate() {
            let scaled = f._mm512_mul_ps(lines[plane * PLANE_LINES + part], f._mm512_set1_ps(factor));
            let rounder = f._mm512_set1_ps(ROUNDER);
            *integers = f._mm512_sub_epi32(cast(f._mm512_add_ps(scaled, rounder)), cast(rounder));
            sums = f._mm512_add_epi32(sums, *integers);
        }
        for (group, words) in
            groups[part * LINE_GROUPS..][..LINE_GROUPS].iter_mut().zip(interleaved(simd, planes))
        {
            group[slot] = words;
        }
        total = f._mm512_add_epi32(total, sums);
        let offsets = f._mm512_mullo_epi32(sums, f._mm512_set1_epi32(-i32::from(WEIGHT_BIAS)));
        let offsets: [i16; LANES] = cast(f._mm512_cvtepi32_epi16(offsets));
        run_offsets[part * LANES..][..LANES].copy_from_slice(&offsets);
    }
    let offset = -i32::from(WEIGHT_BIAS) * f._mm512_reduce_add_epi32(total);
    Some(EncodedInputs { scale: factor.recip(), offset, run_offsets })
}

/// Applies the Hadamard transform. The stages pair values that are ever closer: first whole lines, and then
/// the lanes of each.
#[inline(always)]
fn rotated<const LINES: usize>(simd: V4, row: &[f32]) -> [__m512; LINES] {
    let f = simd.avx512f;
    let (values, signs) = (&row.as_chunks::<LANES>().0[..LINES], SIGNS.as_chunks::<LANES>().0);
    let mut lines = [f._mm512_setzero_ps(); LINES];
    for (index, line) in lines.iter_mut().enumerate() {
        *line = f._mm512_mul_ps(cast(values[index]), cast(signs[index]));
    }
    pair_lines::<LINES, 8>(simd, &mut lines);
    pair_lines::<LINES, 4>(simd, &mut lines);
    pair_lines::<LINES, 2>(simd, &mut lines);
    pair_lines::<LINES, 1>(simd, &mut lines);
    let shrink = f._mm512_set1_ps(((LINES * LANES) as f32).sqrt().recip());
    for line in &mut lines {
        let mut x = *line;
        x = pair_lanes::<8>(simd, x, f._mm512_shuffle_f32x4::<0b01_00_11_10>(x, x));
        x = pair_lanes::<4>(simd, x, f._mm512_shuffle_f32x4::<0b10_11_00_01>(x, x));
        x = pair_lanes::<2>(simd, x, f._mm512_permute_ps::<0b01_00_11_10>(x));
        x = pair_lanes::<1>(simd, x, f._mm512_permute_ps::<0b10_11_00_01>(x));
        *line = f._mm512_mul_ps(x, shrink);
    }
    lines
}

#[inline(always)]
fn pair_lines<const LINES: usize, const DISTANCE: usize>(simd: V4, lines: &mut [__m512; LINES]) {
    for left in 0..LINES {
        let right = left + DISTANCE;
        if left & DISTANCE == 0 && right < LINES {
            let (a, b) = (lines[left], lines[right]);
            (lines[left], lines[right]) =
                (simd.avx512f._mm512_add_ps(a, b), simd.avx512f._mm512_sub_ps(a, b));
        }
    }
}

/// Does one butterfly stage within a line. The lower lane of a pair gets the sum, and the upper one the
/// difference. A product with ±1 is exact.
#[inline(always)]
fn pair_lanes<const DISTANCE: usize>(simd: V4, line: __m512, partners: __m512) -> __m512 {
    let signs = const {
        let mut signs = [1.0_f32; LANES];
        let mut lane = 0;
        while lane < LANES {
            if lane & DISTANCE != 0 {
                signs[lane] = -1.0;
            }
            lane += 1;
        }
        signs
    };
    simd.avx512f._mm512_fmadd_ps(line, cast(signs), partners)
}

/// Gives the factor that the values are multiplied by before they are rounded.
#[inline(always)]
fn factor<const LINES: usize, const PLANE_LINES: usize>(simd: V4, lines: &[__m512; LINES]) -> Option<f32> {
    let f = simd.avx512f;
    let mut largest = f._mm512_setzero_si512();
    for &line in lines {
        largest = with_magnitudes(simd, largest, line);
    }
    let largest = f32::from_bits(f._mm512_reduce_max_epu32(largest));
    if degenerate_scale(largest).is_some() {
        return None;
    }
    let shrink = largest.recip();
    let (mut pairs, mut runs) = (f._mm512_setzero_si512(), f._mm512_setzero_si512());
    for part in 0..PLANE_LINES {
        let mut squares = f._mm512_setzero_ps();
        for word in 0..STEP_WORDS {
            let left = f._mm512_mul_ps(lines[2 * word * PLANE_LINES + part], f._mm512_set1_ps(shrink));
            let right = f._mm512_mul_ps(lines[(2 * word + 1) * PLANE_LINES + part], f._mm512_set1_ps(shrink));
            let both = f._mm512_add_ps(f._mm512_mul_ps(left, left), f._mm512_mul_ps(right, right));
            squares = f._mm512_add_ps(squares, both);
            pairs = with_magnitudes(simd, pairs, f._mm512_add_ps(left, right));
        }
        runs = with_magnitudes(simd, runs, squares);
    }
    let largest_pair = f32::from_bits(f._mm512_reduce_max_epu32(pairs));
    let largest_square = f32::from_bits(f._mm512_reduce_max_epu32(runs));
    Some(INPUT_LIMITS.factor(largest_pair, largest_square) * shrink)
}

/// Raises each lane of `largest` to the bits of that lane's magnitude in `line`.
#[inline(always)]
fn with_magnitudes(simd: V4, largest: __m512i, line: __m512) -> __m512i {
    simd.avx512f._mm512_max_epu32(largest, cast(simd.avx512f._mm512_abs_ps(line)))
}

/// Rearranges the planes of sixteen runs into their groups' words.
#[inline(always)]
fn interleaved(simd: V4, planes: [__m512i; RUN_VALUES]) -> [[u32; STEP_WORDS]; LINE_GROUPS] {
    // Half-word `8 · group + 2 · word + run` of the result is that run's pair for that word.
    const PICKS: [[u16; 2 * LANES]; 2] = {
        let mut picks = [[0; 2 * LANES]; 2];
        let mut at = 0;
        while at < 4 * LANES {
            let (run, word) = (at / 8 * 2 + at % 2, at % 8 / 2);
            picks[at / (2 * LANES)][at % (2 * LANES)] = (word / 2 * 2 * LANES + 2 * run + word % 2) as u16;
            at += 1;
        }
        picks
    };
    let (f, bw) = (simd.avx512f, simd.avx512bw);
    // Each lane gets one byte from each of four planes.
    let mut quads = [planes[0], planes[4]];
    for (quad, planes) in quads.iter_mut().zip(planes.as_chunks::<4>().0) {
        *quad = bw._mm512_mask_blend_epi8(0x2222_2222_2222_2222, *quad, f._mm512_slli_epi32::<8>(planes[1]));
        *quad = bw._mm512_mask_blend_epi8(0x4444_4444_4444_4444, *quad, f._mm512_slli_epi32::<16>(planes[2]));
        *quad = bw._mm512_mask_blend_epi8(0x8888_8888_8888_8888, *quad, f._mm512_slli_epi32::<24>(planes[3]));
    }
    cast([
        bw._mm512_permutex2var_epi16(quads[0], cast(PICKS[0]), quads[1]),
        bw._mm512_permutex2var_epi16(quads[0], cast(PICKS[1]), quads[1]),
    ])
}
