//! Tiles for int8 on x86 without VNNI. A group's products are added up in 16 bits, and only then widened.
//!
//! The `int8` module says why that is exact. The 16-bit sums fill the registers, so the 32-bit ones stay in
//! memory.

use std::arch::x86_64::*;

use super::register::{Dot, Register, add_words, multiply};
use super::x86::pairs_then_add;
use super::{Tile, Words};
use crate::encoding::PANEL_ROWS;
use crate::packed::MAX_STRIP_PANELS;

macro_rules! pairs_function {
    (
        $name:ident, $features:literal, [$register:ty; $registers:literal], $class:ident,
        $multiply_pairs:ident, $add:ident
    ) => {
        #[target_feature(enable = $features)]
        pub unsafe fn $name(tile: &Tile) {
            struct Pairs;

            #[inline]
            #[target_feature(enable = $features)]
            fn add_widened(sum: &mut $register, runs: $register) {
                let ones = pulp::cast([1_i16; size_of::<$register>() / 2]);
                let widened = $multiply_pairs(pulp::cast(runs), ones);
                let sum = std::ptr::from_mut(sum);
                // SAFETY: it comes from a reference. Volatile access keeps the sum out of the registers.
                unsafe { sum.write_volatile(pulp::cast($add(widened, pulp::cast(sum.read_volatile())))) }
            }

            impl Dot for Pairs {
                const IS_INTEGER: bool = true;
                type Register = $register;
                type Sum = $register;

                /// Each run cancels its own share of the weights' bias, so the block's offset is not needed.
                #[inline(always)]
                unsafe fn start(_offset: $register) -> $register {
                    // SAFETY: by the trait's contract.
                    unsafe { Register::splat(0) }
                }

                #[inline]
                #[target_feature(enable = $features)]
                unsafe fn add_products(runs: $register, weights: $register, inputs: $register) -> $register {
                    pairs_then_add!("vpmaddubsw", "vpaddw", $class, runs, weights, inputs)
                }

                #[inline(always)]
                unsafe fn finish(sum: $register) -> $register {
                    sum
                }

                #[allow(clippy::needless_range_loop)]
                #[inline(always)]
                unsafe fn add_group<const REGISTERS: usize, const TOKENS: usize>(
                    sums: &mut [[$register; REGISTERS]; TOKENS],
                    lines: [*const u32; REGISTERS],
                    inputs: Words<TOKENS>,
                    run_offsets: impl Fn(usize) -> u32,
                ) {
                    // SAFETY: the caller makes the same promises.
                    unsafe {
                        let mut runs = [[Register::splat(0); REGISTERS]; TOKENS];
                        for token in 0..TOKENS {
                            runs[token] = [Register::splat(run_offsets(token)); REGISTERS];
                        }
                        add_words::<Self, REGISTERS, TOKENS>(&mut runs, lines, inputs);
                        for token in 0..TOKENS {
                            for register in 0..REGISTERS {
                                add_widened(&mut sums[token][register], runs[token][register]);
                            }
                        }
                    }
                }
            }
            // The registers of AVX2 hold one panel's sums, which is too little work for a call of its own.
            for first_row in (0..MAX_STRIP_PANELS * PANEL_ROWS).step_by($registers * <$register>::LANES) {
                // SAFETY: this function's caller makes the same promises.
                unsafe { multiply::<Pairs, $registers>(tile, first_row) }
            }
        }
    };
}

pairs_function!(avx2_int8, "avx2,fma", [__m256; 2], ymm_reg, _mm256_madd_epi16, _mm256_add_epi32);
pairs_function!(avx512_int8, "avx512f,avx512bw", [__m512; 4], zmm_reg, _mm512_madd_epi16, _mm512_add_epi32);
