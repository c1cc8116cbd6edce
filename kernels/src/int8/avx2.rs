//! [`encode_inputs`](super::encode_inputs) for a whole block or half of one, in AVX2.
//!
//! It does the same arithmetic in the same order, so it gives the same bits. The registers cannot hold a row, so each
//! sweep takes either one vector of every plane, or the whole of one plane.

use std::arch::x86_64::{__m256, __m256i};

use pulp::cast;
use pulp::x86::V3;

use super::{EncodedInputs, INPUT_LIMITS, MAX_RUNS, RUN_VALUES, WEIGHT_BIAS};
use crate::quantize::{ROUNDER, degenerate_scale};
use crate::rotate::SIGNS;
use crate::tiles::{Group, STEP_WORDS};

const LANES: usize = 8;
/// The groups that eight runs fill.
const VECTOR_GROUPS: usize = LANES / 2;

/// A row, by plane.
type Planes<const PARTS: usize> = [[__m256; PARTS]; RUN_VALUES];

/// Writes `row` to its `slot` of each group. Each plane of the row takes `PARTS` vectors.
///
/// It gives `None`, and writes nothing, for a row that is all zeros or is not finite.
#[inline(always)]
pub fn encode_inputs<const PARTS: usize>(
    simd: V3,
    row: &[f32],
    slot: usize,
    groups: &mut [Group],
) -> Option<EncodedInputs> {
    let (avx, avx2) = (simd.avx, simd.avx2);
    let mut planes = rotated_across_planes::<PARTS>(simd, row);
    let largest = rotate_within_planes(simd, &mut planes);
    if degenerate_scale(largest).is_some() {
        return None;
    }
    let factor = factor(simd, &planes, largest.recip());

    let mut run_offsets = [0; MAX_RUNS];
    let mut total = avx._mm256_setzero_si256();
    for part in 0..PARTS {
        let mut sums = avx._mm256_setzero_si256();
        let mut integers = [sums; RUN_VALUES];
        for (integers, plane) in integers.iter_mut().zip(&planes) {
            let scaled = avx._mm256_mul_ps(plane[part], avx._mm256_set1_ps(factor));
            let rounder = avx._mm256_set1_ps(ROUNDER);
            *integers = avx2._mm256_sub_epi32(cast(avx._mm256_add_ps(scaled, rounder)), cast(rounder));
            sums = avx2._mm256_add_epi32(sums, *integers);
        }
        let groups = &mut groups[part * VECTOR_GROUPS..][..VECTOR_GROUPS];
        for (group, words) in groups.iter_mut().zip(interleaved(simd, integers)) {
            group[slot] = words;
        }
        total = avx2._mm256_add_epi32(total, sums);
        let [low, high] = cast(sums);
        let bias = simd.sse2._mm_set1_epi16(-i16::from(WEIGHT_BIAS));
        let offsets: [i16; LANES] =
            cast(simd.sse2._mm_mullo_epi16(simd.sse2._mm_packs_epi32(low, high), bias));
        run_offsets[part * LANES..][..LANES].copy_from_slice(&offsets);
    }
    let offset = -i32::from(WEIGHT_BIAS) * cast::<_, [i32; LANES]>(total).iter().sum::<i32>();
    Some(EncodedInputs { scale: factor.recip(), offset, run_offsets })
}

/// Does the first three stages of the Hadamard transform, which pair values of different planes.
#[inline(always)]
fn rotated_across_planes<const PARTS: usize>(simd: V3, row: &[f32]) -> Planes<PARTS> {
    let (values, signs) = (&row.as_chunks::<LANES>().0[..RUN_VALUES * PARTS], SIGNS.as_chunks::<LANES>().0);
    let zero = simd.avx._mm256_setzero_ps();
    let mut planes = [[zero; PARTS]; RUN_VALUES];
    for part in 0..PARTS {
        let mut vectors = [zero; RUN_VALUES];
        for (plane, vector) in vectors.iter_mut().enumerate() {
            let index = plane * PARTS + part;
            *vector = simd.avx._mm256_mul_ps(cast(values[index]), cast(signs[index]));
        }
        pair_vectors::<RUN_VALUES, 4>(simd, &mut vectors);
        pair_vectors::<RUN_VALUES, 2>(simd, &mut vectors);
        pair_vectors::<RUN_VALUES, 1>(simd, &mut vectors);
        for (plane, vector) in planes.iter_mut().zip(vectors) {
            plane[part] = vector;
        }
    }
    planes
}

/// Does the other stages, and gives the largest magnitude of the result.
#[inline(always)]
fn rotate_within_planes<const PARTS: usize>(simd: V3, planes: &mut Planes<PARTS>) -> f32 {
    let avx = simd.avx;
    let shrink = avx._mm256_set1_ps(((RUN_VALUES * PARTS * LANES) as f32).sqrt().recip());
    let mut largest = Largest::new(simd);
    for plane in planes {
        pair_vectors::<PARTS, 2>(simd, plane);
        pair_vectors::<PARTS, 1>(simd, plane);
        for vector in plane {
            let mut x = *vector;
            x = pair_lanes(simd, x, avx._mm256_permute2f128_ps::<1>(x, x), [1, 1, 1, 1, -1, -1, -1, -1]);
            x = pair_lanes(simd, x, avx._mm256_permute_ps::<0b01_00_11_10>(x), [1, 1, -1, -1, 1, 1, -1, -1]);
            x = pair_lanes(simd, x, avx._mm256_permute_ps::<0b10_11_00_01>(x), [1, -1, 1, -1, 1, -1, 1, -1]);
            *vector = avx._mm256_mul_ps(x, shrink);
            largest.include(*vector);
        }
    }
    largest.value()
}

#[inline(always)]
fn pair_vectors<const COUNT: usize, const DISTANCE: usize>(simd: V3, vectors: &mut [__m256; COUNT]) {
    for left in 0..COUNT {
        let right = left + DISTANCE;
        if left & DISTANCE == 0 && right < COUNT {
            let difference = simd.avx._mm256_sub_ps(vectors[left], vectors[right]);
            vectors[left] = simd.avx._mm256_add_ps(vectors[left], vectors[right]);
            vectors[right] = difference;
        }
    }
}

/// Adds each lane to its partner, or takes it from its partner. A product with ±1 is exact.
#[inline(always)]
fn pair_lanes(simd: V3, vector: __m256, partners: __m256, signs: [i32; LANES]) -> __m256 {
    simd.fma._mm256_fmadd_ps(vector, simd.avx._mm256_cvtepi32_ps(cast(signs)), partners)
}

/// Gives the factor that the values are multiplied by before they are rounded.
#[inline(always)]
fn factor<const PARTS: usize>(simd: V3, planes: &Planes<PARTS>, shrink: f32) -> f32 {
    let avx = simd.avx;
    let (mut pairs, mut runs) = (Largest::new(simd), Largest::new(simd));
    for part in 0..PARTS {
        let mut squares = avx._mm256_setzero_ps();
        for [lefts, rights] in planes.as_chunks().0 {
            let left = avx._mm256_mul_ps(lefts[part], avx._mm256_set1_ps(shrink));
            let right = avx._mm256_mul_ps(rights[part], avx._mm256_set1_ps(shrink));
            let both = avx._mm256_add_ps(avx._mm256_mul_ps(left, left), avx._mm256_mul_ps(right, right));
            squares = avx._mm256_add_ps(squares, both);
            pairs.include(avx._mm256_add_ps(left, right));
        }
        runs.include(squares);
    }
    INPUT_LIMITS.factor(pairs.value(), runs.value()) * shrink
}

/// The largest magnitude so far, by lane. It compares bits, so that NaN counts as largest.
struct Largest {
    simd: V3,
    bits: __m256i,
}

impl Largest {
    #[inline(always)]
    fn new(simd: V3) -> Self {
        Self { simd, bits: simd.avx._mm256_setzero_si256() }
    }

    #[inline(always)]
    fn include(&mut self, vector: __m256) {
        let V3 { avx, avx2, .. } = self.simd;
        let magnitudes = avx2._mm256_and_si256(cast(vector), avx._mm256_set1_epi32(i32::MAX));
        self.bits = avx2._mm256_max_epu32(self.bits, magnitudes);
    }

    #[inline(always)]
    fn value(&self) -> f32 {
        f32::from_bits(cast::<_, [u32; LANES]>(self.bits).into_iter().fold(0, u32::max))
    }
}

/// Rearranges the planes of eight runs into their groups' words.
#[inline(always)]
fn interleaved(simd: V3, planes: [__m256i; RUN_VALUES]) -> [[u32; STEP_WORDS]; VECTOR_GROUPS] {
    // Packing leaves each half of a register with four runs of four planes, by plane. These make two words of each
    // of two groups.
    const PICKS: [[u8; 16]; 2] = [[0, 4, 1, 5, 8, 12, 9, 13, 2, 6, 3, 7, 10, 14, 11, 15]; 2];
    let avx2 = simd.avx2;
    let mut words = [planes[0]; 2];
    for (words, &[a, b, c, d]) in words.iter_mut().zip(planes.as_chunks().0) {
        let bytes = avx2._mm256_packs_epi16(avx2._mm256_packs_epi32(a, b), avx2._mm256_packs_epi32(c, d));
        *words = avx2._mm256_shuffle_epi8(bytes, cast(PICKS));
    }
    let [first, third] = cast(avx2._mm256_unpacklo_epi64(words[0], words[1]));
    let [second, fourth] = cast(avx2._mm256_unpackhi_epi64(words[0], words[1]));
    [first, second, third, fourth]
}
