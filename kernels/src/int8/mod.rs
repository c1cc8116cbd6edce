//! One row of one block as int8: rotated, and then scaled so that even sums of 16 bits are exact.
//!
//! Without VNNI, x86 has one instruction for bytes. It multiplies unsigned ones by signed ones, adds each *pair* of
//! neighbours, and saturates at 16 bits. Four pairs, one from each word of a group, make a *run*. The limits below
//! keep every pair from saturating and every run's sum inside 16 bits, so a tile widens its sums only once a group.
//! They hold for every instruction set, so that all give the same bits.
//!
//! A block's values are taken as eight planes, each with one value of every run. That keeps these loops vectorised.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;

use crate::encoding::BLOCK_COLUMNS;
use crate::instruction_set::InstructionSet;
use crate::quantize::{degenerate_scale, largest_magnitude, round};
use crate::rotate::{rotate, rotate_back};
use crate::tiles::{Group, STEP_WORDS, Scales};

const RUN_VALUES: usize = 2 * STEP_WORDS;
const MAX_RUNS: usize = BLOCK_COLUMNS / RUN_VALUES;

/// What is added to a weight to make it unsigned. A lower bias leaves inputs more room, and this one rounds both alike.
pub const WEIGHT_BIAS: i8 = 110;

/// The most that a value and a pair's sum may be before they are rounded.
struct Limits {
    value: f32,
    pair: f32,
}

const WEIGHT_LIMITS: Limits = Limits { value: WEIGHT_BIAS as f32, pair: f32::INFINITY };
/// Rounding makes a pair at most 148, and a biased weight is at most 220: their product is 32,560.
const INPUT_LIMITS: Limits = Limits { value: 127.0, pair: 147.0 };
/// Rounding makes a run's norm at most 181. By Cauchy-Schwarz, its sum of products is then at most 32,761.
const RUN_NORM: f32 = 179.5;

impl Limits {
    /// Gives the most that values of up to 1 may be multiplied by, from their largest pair and largest squared run.
    #[inline(always)]
    fn factor(&self, largest_pair: f32, largest_square: f32) -> f32 {
        self.value.min(self.pair / largest_pair).min(RUN_NORM / largest_square.sqrt())
    }
}

pub struct EncodedInputs {
    pub scale: f32,
    /// What cancels the weights' bias in a sum over the whole block.
    pub offset: i32,
    /// The same for each run, in wrapping arithmetic.
    pub run_offsets: [i16; MAX_RUNS],
}

impl EncodedInputs {
    #[inline(always)]
    pub fn record(self, slot: usize, scales: &mut Scales) {
        scales.factors[slot] = self.scale;
        scales.offsets[slot] = self.offset;
        scales.run_offsets[slot] = bytemuck::cast(self.run_offsets);
    }
}

/// Encodes inputs as [`encode_inputs`] does, but straight into a `slot` of each group. It gives `None` if
/// `set` has no fast form for this row.
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub fn encode_in_registers(
    set: InstructionSet,
    row: &[f32],
    slot: usize,
    groups: &mut [Group],
) -> Option<EncodedInputs> {
    match (set.arch(), row.len()) {
        #[cfg(target_arch = "x86_64")]
        (pulp::Arch::V4(simd), BLOCK_COLUMNS) => simd.vectorize(crate::once(
            #[inline(always)]
            || avx512::encode_inputs::<16, 2>(simd, row, slot, groups),
        )),
        #[cfg(target_arch = "x86_64")]
        (pulp::Arch::V4(simd), crate::encoding::HALF_BLOCK) => simd.vectorize(crate::once(
            #[inline(always)]
            || avx512::encode_inputs::<8, 1>(simd, row, slot, groups),
        )),
        #[cfg(target_arch = "x86_64")]
        (pulp::Arch::V3(simd), BLOCK_COLUMNS) => simd.vectorize(crate::once(
            #[inline(always)]
            || avx2::encode_inputs::<4>(simd, row, slot, groups),
        )),
        #[cfg(target_arch = "x86_64")]
        (pulp::Arch::V3(simd), crate::encoding::HALF_BLOCK) => simd.vectorize(crate::once(
            #[inline(always)]
            || avx2::encode_inputs::<2>(simd, row, slot, groups),
        )),
        _ => None,
    }
}

/// Encodes a row of weights and gives its scale, which is NaN if any value is not finite. It overwrites
/// `values`.
#[inline(always)]
pub fn encode_weights(values: &mut [f32], words: &mut [u32]) -> f32 {
    let integers = &mut [0; BLOCK_COLUMNS][..values.len()];
    let scale = quantize(values, &WEIGHT_LIMITS, integers);
    for integer in integers.iter_mut() {
        *integer += i16::from(WEIGHT_BIAS);
    }
    interleave(integers, words);
    scale
}

pub fn decode_weights(words: &[u32], scale: f32, values: &mut [f32]) {
    let runs = values.len() / RUN_VALUES;
    for (plane, values) in values.chunks_exact_mut(runs).enumerate() {
        for (run, value) in values.iter_mut().enumerate() {
            let biased = words[run / 2 * STEP_WORDS + plane / 2].to_le_bytes()[run % 2 * 2 + plane % 2];
            *value = (f32::from(biased) - f32::from(WEIGHT_BIAS)) * scale;
        }
    }
    rotate_back(values);
}

/// Encodes a row of inputs. It overwrites `values`.
#[inline(always)]
pub fn encode_inputs(values: &mut [f32], words: &mut [u32]) -> EncodedInputs {
    let integers = &mut [0; BLOCK_COLUMNS][..values.len()];
    let scale = quantize(values, &INPUT_LIMITS, integers);
    interleave(integers, words);
    let mut sums = [0_i16; MAX_RUNS];
    for plane in integers.chunks_exact(integers.len() / RUN_VALUES) {
        for (sum, &integer) in sums.iter_mut().zip(plane) {
            *sum = sum.wrapping_add(integer);
        }
    }
    let total = sums.iter().fold(0_i32, |total, &sum| total.wrapping_add(sum.into()));
    for sum in &mut sums {
        *sum = sum.wrapping_mul(-i16::from(WEIGHT_BIAS));
    }
    EncodedInputs { scale, offset: -i32::from(WEIGHT_BIAS) * total, run_offsets: sums }
}

/// Scales and rounds a row within its limits, and gives the scale. `integers` must begin as zeros.
#[inline(always)]
fn quantize(values: &mut [f32], limits: &Limits, integers: &mut [i16]) -> f32 {
    rotate(values);
    let largest = largest_magnitude(values);
    if let Some(scale) = degenerate_scale(largest) {
        return scale;
    }
    // The values are first scaled to at most 1, so that no square overflows.
    let shrink = largest.recip();
    let mut squares = [0.0; MAX_RUNS];
    let mut largest_pair = 0;
    let runs = values.len() / RUN_VALUES;
    for planes in values.chunks_exact(2 * runs) {
        let (lefts, rights) = planes.split_at(runs);
        for (square, (left, right)) in squares.iter_mut().zip(lefts.iter().zip(rights)) {
            let left = left * shrink;
            let right = right * shrink;
            *square += left * left + right * right;
            largest_pair = largest_pair.max((left + right).abs().to_bits());
        }
    }
    let factor = limits.factor(f32::from_bits(largest_pair), largest_magnitude(&squares)) * shrink;
    for (integer, value) in integers.iter_mut().zip(&*values) {
        *integer = round(value * factor) as i16;
    }
    factor.recip()
}

/// Rearranges planes into words. Planes `2k` and `2k + 1` fill word `k` of each group: one run's pair, then
/// the next one's.
#[inline(always)]
fn interleave(integers: &[i16], words: &mut [u32]) {
    let runs = integers.len() / RUN_VALUES;
    let mut pairs = [[0_u16; MAX_RUNS]; STEP_WORDS];
    for (pairs, planes) in pairs.iter_mut().zip(integers.chunks_exact(2 * runs)) {
        let (lefts, rights) = planes.split_at(runs);
        for (pair, (&left, &right)) in pairs.iter_mut().zip(lefts.iter().zip(rights)) {
            *pair = left.cast_unsigned() & 0xff | right.cast_unsigned() << 8;
        }
    }
    let by_word: [[u32; MAX_RUNS / 2]; STEP_WORDS] = bytemuck::cast(pairs);
    for (group, words) in words.as_chunks_mut::<STEP_WORDS>().0.iter_mut().enumerate().take(MAX_RUNS / 2) {
        *words = [by_word[0][group], by_word[1][group], by_word[2][group], by_word[3][group]];
    }
}
