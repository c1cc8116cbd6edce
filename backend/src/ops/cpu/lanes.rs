//! Sixteen floats at a time, in whichever vector instructions this CPU has.

use std::array::from_fn;
use std::ops::{Deref, DerefMut};

use bytemuck::{Pod, Zeroable};
use gavel_kernels::{InstructionSet, prefetch};
use pulp::Simd;

pub const LANES: usize = 16;
/// Adding 1.5 · 2²³ rounds to an integer and leaves it in the low bits.
pub const ROUND: f32 = 12_582_912.0;

/// One cache line of floats.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Line(pub [f32; LANES]);

/// An instruction set, in which a [`Line`] takes `N` registers.
#[derive(Clone, Copy)]
pub struct Lanes<S, const N: usize>(pub S);

#[inline(always)]
pub fn prefetch_all(values: &[f32]) {
    for line in values.chunks(LANES) {
        prefetch(line.as_ptr());
    }
}

/// Compiles `$body` once for each instruction set and runs the form for `$set`.
///
/// Only inlined code gets the instructions, so all that the body calls is `#[inline(always)]`.
macro_rules! vectorize {
    ($set:expr, |$lanes:pat_param| $body:expr) => {
        match $set.arch() {
            #[cfg(target_arch = "x86_64")]
            pulp::Arch::V4(simd) => vectorize!(@with simd, 1, $lanes, $body),
            #[cfg(target_arch = "x86_64")]
            pulp::Arch::V3(simd) => vectorize!(@with simd, 2, $lanes, $body),
            #[cfg(target_arch = "aarch64")]
            pulp::Arch::Neon(simd) => vectorize!(@with simd, 4, $lanes, $body),
            _ => vectorize!(@with pulp::Scalar::new(), 16, $lanes, $body),
        }
    };
    (@with $simd:expr, $registers:literal, $lanes:pat_param, $body:expr) => {
        pulp::Simd::vectorize(
            $simd,
            gavel_kernels::once(
                #[inline(always)]
                || {
                    let $lanes = $crate::ops::cpu::lanes::Lanes::<_, $registers>($simd);
                    $body
                },
            ),
        )
    };
}
pub(super) use vectorize;

impl<S: Simd, const N: usize> Lanes<S, N> {
    /// Rows of a product's tile: enough sums in flight to hide an FMA's latency, and no spills.
    #[inline(always)]
    pub fn tile_rows(self) -> usize {
        if N == 1 { 12 } else { 6 }
    }

    #[inline(always)]
    pub fn load(self, line: &Line) -> [S::f32s; N] {
        bytemuck::cast(line.0)
    }

    #[inline(always)]
    pub fn store(self, registers: [S::f32s; N]) -> Line {
        Line(bytemuck::cast(registers))
    }

    /// `factor · x + sum`.
    #[inline(always)]
    pub fn mul_add(self, factor: f32, x: [S::f32s; N], mut sum: [S::f32s; N]) -> [S::f32s; N] {
        let factor = self.0.splat_f32s(factor);
        for i in 0..N {
            sum[i] = self.0.mul_add_e_f32s(factor, x[i], sum[i]);
        }
        sum
    }

    #[inline(always)]
    pub fn mul(self, factor: f32, mut x: [S::f32s; N]) -> [S::f32s; N] {
        let factor = self.0.splat_f32s(factor);
        for register in &mut x {
            *register = self.0.mul_f32s(factor, *register);
        }
        x
    }
}

macro_rules! lanewise {
    ($($name:ident = $instruction:ident),+) => {
        impl<S: Simd, const N: usize> Lanes<S, N> {
            $(
                #[inline(always)]
                pub fn $name(self, left: &Line, right: &Line) -> Line {
                    let mut left = self.load(left);
                    let right = self.load(right);
                    for i in 0..N {
                        left[i] = self.0.$instruction(left[i], right[i]);
                    }
                    self.store(left)
                }
            )+
        }
    };
}
lanewise!(plus = add_f32s, minus = sub_f32s, times = mul_f32s, max = max_f32s);

impl Line {
    pub const ZERO: Self = Self([0.0; LANES]);

    /// Up to sixteen values, then zeros.
    #[inline(always)]
    pub fn padded(values: &[f32]) -> Self {
        match values.first_chunk() {
            Some(whole) => Self(*whole),
            None => Self(from_fn(|lane| values.get(lane).copied().unwrap_or(0.0))),
        }
    }
}

impl Deref for Line {
    type Target = [f32; LANES];

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Line {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

/// Swaps lanes and lines.
#[inline(always)]
pub fn transpose(set: InstructionSet, square: &mut [Line; LANES]) {
    match set.arch() {
        // A round interleaves the first eight lines with the last eight, and four rounds do it all.
        #[cfg(target_arch = "x86_64")]
        pulp::Arch::V4(simd) => {
            const HALF: usize = LANES / 2;
            let low: [u32; LANES] = [0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23];
            let picks = [low, low.map(|pick| pick + HALF as u32)];
            let mut lines: [std::arch::x86_64::__m512; LANES] = pulp::cast(*square);
            for _ in 0..4 {
                let before = lines;
                for (index, line) in lines.iter_mut().enumerate() {
                    let picks = pulp::cast(picks[index % 2]);
                    *line = simd.avx512f._mm512_permutex2var_ps(
                        before[index / 2],
                        picks,
                        before[HALF + index / 2],
                    );
                }
            }
            *square = pulp::cast(lines);
        }
        // Each quarter is transposed by itself, and two of them change places.
        #[cfg(target_arch = "x86_64")]
        pulp::Arch::V3(simd) => {
            let before: [[std::arch::x86_64::__m256; 2]; LANES] = pulp::cast(*square);
            let after: &mut [[[f32; LANES / 2]; 2]; LANES] = bytemuck::cast_mut(square);
            for (half, lines) in before.as_chunks::<{ LANES / 2 }>().0.iter().enumerate() {
                for (other_half, targets) in after.chunks_exact_mut(LANES / 2).enumerate() {
                    let mut quarter = [lines[0][0]; LANES / 2];
                    for (vector, line) in quarter.iter_mut().zip(lines) {
                        *vector = line[other_half];
                    }
                    for (target, vector) in targets.iter_mut().zip(transpose_eight(simd, quarter)) {
                        target[half] = pulp::cast(vector);
                    }
                }
            }
        }
        _ => *square = from_fn(|line| Line(from_fn(|lane| square[lane][line]))),
    }
}

/// Two rounds transpose the four squares of four, and a third puts each in its place.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn transpose_eight(
    simd: pulp::x86::V3,
    mut rows: [std::arch::x86_64::__m256; 8],
) -> [std::arch::x86_64::__m256; 8] {
    let avx = simd.avx;
    for _ in 0..2 {
        for four in rows.as_chunks_mut().0 {
            let [a, b, c, d] = *four;
            let (low, high) = (avx._mm256_unpacklo_ps(a, c), avx._mm256_unpackhi_ps(a, c));
            *four = [low, high, avx._mm256_unpacklo_ps(b, d), avx._mm256_unpackhi_ps(b, d)];
        }
    }
    for row in 0..4 {
        let (upper, lower) = (rows[row], rows[row + 4]);
        rows[row] = avx._mm256_permute2f128_ps::<0x20>(upper, lower);
        rows[row + 4] = avx._mm256_permute2f128_ps::<0x31>(upper, lower);
    }
    rows
}

/// `eˣ` to about an ulp, without branches so that loops over it vectorise. It is exactly 1 at 0, keeps
/// NaN, and is 0 below -60, where products with it would soon be denormal and slow.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    let bounded = if x > 88.0 { 88.0 } else { x };
    let rounded = bounded * std::f32::consts::LOG2_E + ROUND;
    let halvings = rounded - ROUND;
    let r = bounded - halvings * LN_2_HIGH - halvings * LN_2_LOW;
    let tail = 1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0 + r * (1.0 / 5040.0)));
    let series = 1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * tail)));
    let power_of_two = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    if x < -60.0 { 0.0 } else { series * power_of_two }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    let small = exp(-x.abs());
    (if x < 0.0 { small } else { 1.0 }) / (1.0 + small)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_square_is_transposed_in_every_instruction_set() {
        for set in InstructionSet::available() {
            let mut square = from_fn(|line| Line(from_fn(|lane| (100 * line + lane) as f32)));
            transpose(set, &mut square);
            let expected = from_fn(|line| from_fn(|lane| (100 * lane + line) as f32));
            assert_eq!(square.map(|line| line.0), expected, "{set:?}");
        }
    }

    #[test]
    fn exp_is_within_two_ulps_and_exact_where_attention_needs_it() {
        for x in (-6000..8800).map(|step| step as f32 / 100.0) {
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 2.4e-7, "at {x}");
        }
        assert_eq!((exp(0.0), exp(f32::NEG_INFINITY)), (1.0, 0.0));
        assert!(exp(f32::NAN).is_nan());
    }
}
