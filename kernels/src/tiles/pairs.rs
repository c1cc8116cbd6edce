//! Tiles for int8 on x86 without VNNI. A group's products are added up in 16 bits, and only then widened.
//!
//! The `int8` module says why that is exact. The 32-bit sums are needed once a group, so they stay in memory. That
//! leaves the registers to a group's weights, and lets several tiles share each load of them.

use std::arch::x86_64::*;
use std::mem::MaybeUninit;

use super::register::{Register, unrolled};
use super::x86::pairs_then_add;
use super::{CALL_TILES, Group, STEP_WORDS, Scales, TILE_GROUPS, TILE_TOKENS, Tile, prefetch};
use crate::encoding::{Line, PANEL_ROWS};
use crate::packed::MAX_STRIP_PANELS;

/// Every method needs the register's instruction set.
trait Pairs: Register {
    /// Multiplies bytes, and adds each two neighbouring products to a 16-bit run.
    unsafe fn add_products(runs: Self, weights: Self, inputs: Self) -> Self;
    /// Adds each two neighbouring runs to a 32-bit sum.
    unsafe fn add_runs(sums: Self, runs: Self) -> Self;
}

macro_rules! pairs_function {
    (
        $name:ident, $features:literal, [$register:ty; $registers:literal], $class:ident,
        $multiply_shorts:ident, $add:ident
    ) => {
        impl Pairs for $register {
            #[inline]
            #[target_feature(enable = $features)]
            unsafe fn add_products(runs: Self, weights: Self, inputs: Self) -> Self {
                pairs_then_add!("vpmaddubsw", "vpaddw", $class, runs, weights, inputs)
            }

            #[inline]
            #[target_feature(enable = $features)]
            unsafe fn add_runs(sums: Self, runs: Self) -> Self {
                let ones = pulp::cast([1_i16; 2 * Self::LANES]);
                pulp::cast($add(pulp::cast(sums), $multiply_shorts(pulp::cast(runs), ones)))
            }
        }

        #[target_feature(enable = $features)]
        pub unsafe fn $name(tile: &Tile) {
            // SAFETY: this function's caller makes the same promises.
            unsafe { multiply::<$register, $registers>(tile) }
        }
    };
}

pairs_function!(avx2_int8, "avx2,fma", [__m256; 2], ymm_reg, _mm256_madd_epi16, _mm256_add_epi32);
pairs_function!(avx512_int8, "avx512f,avx512bw", [__m512; 4], zmm_reg, _mm512_madd_epi16, _mm512_add_epi32);

/// # Safety
/// As for `Kernel::run`, which also checks the lengths. The CPU must have `R`'s instructions.
#[inline(always)]
unsafe fn multiply<R: Pairs, const REGISTERS: usize>(tile: &Tile) {
    let mut room = MaybeUninit::<[[R; REGISTERS]; CALL_TILES * TILE_TOKENS]>::uninit();
    // SAFETY: there is room for every token's sums, and zeros are valid ones. The rest is the caller's promise.
    unsafe {
        let first = room.as_mut_ptr().cast::<[R; REGISTERS]>();
        first.write_bytes(0, tile.tokens);
        let sums = std::slice::from_raw_parts_mut(first, tile.tokens);
        for panel in (0..MAX_STRIP_PANELS).step_by(REGISTERS * R::LANES / PANEL_ROWS) {
            let row_scales = match tile.tokens % TILE_TOKENS {
                0 => add_block::<R, REGISTERS, 0>(tile, panel, sums),
                1 => add_block::<R, REGISTERS, 1>(tile, panel, sums),
                2 => add_block::<R, REGISTERS, 2>(tile, panel, sums),
                3 => add_block::<R, REGISTERS, 3>(tile, panel, sums),
                4 => add_block::<R, REGISTERS, 4>(tile, panel, sums),
                _ => add_block::<R, REGISTERS, 5>(tile, panel, sums),
            };
            take_sums(tile, panel, sums, row_scales);
        }
    }
}

/// Adds up the products of `REGISTERS` registers' worth of rows, from `first_panel` on, and gives those rows' scales.
///
/// # Safety
/// As for [`multiply`]. There must be `sums` for every token, and `REST` tokens must follow the whole tiles.
#[inline(always)]
unsafe fn add_block<R: Pairs, const REGISTERS: usize, const REST: usize>(
    tile: &Tile,
    first_panel: usize,
    sums: &mut [[R; REGISTERS]],
) -> [R; REGISTERS] {
    let Tile { weights, next_weights, panel_stride, inputs, groups, tokens, .. } = *tile;
    let panels = REGISTERS * R::LANES / PANEL_ROWS;
    let panel = |index: usize| weights.as_ptr().wrapping_add(index * panel_stride);
    let part_of = |line: *const Line, register: usize| {
        let row = register * R::LANES;
        line.wrapping_add(row / PANEL_ROWS * panel_stride).cast::<u32>().wrapping_add(row % PANEL_ROWS)
    };
    let mut line = panel(first_panel);
    // A group takes so long that the weights which follow can be fetched at the pace at which these are used.
    let mut ahead =
        if first_panel + panels < MAX_STRIP_PANELS { panel(first_panel + panels) } else { next_weights };
    for panel in 0..panels {
        prefetch(ahead.wrapping_add(panel * panel_stride));
    }

    // SAFETY: `line` stays inside the block and its line of scales, and the other addresses inside the tiles' own.
    unsafe {
        for index in 0..groups {
            let mut weights = [[R::splat(0); REGISTERS]; STEP_WORDS];
            unrolled!(for word in 0..STEP_WORDS {
                unrolled!(for register in 0..REGISTERS {
                    weights[word][register] = R::load(part_of(line, register));
                });
                (line, ahead) = (line.add(1), ahead.wrapping_add(1));
                for panel in 0..panels {
                    prefetch(ahead.wrapping_add(panel * panel_stride));
                }
            });

            let mut sums = sums.as_mut_ptr();
            let mut group = inputs.words.as_ptr().cast::<Group>().add(index);
            let mut scales = inputs.scales.as_ptr();
            for _ in 0..tokens / TILE_TOKENS {
                add_group::<R, REGISTERS, TILE_TOKENS>(sums, &weights, group, scales, index);
                sums = sums.add(TILE_TOKENS);
                group = group.wrapping_add(TILE_GROUPS);
                scales = scales.add(1);
            }
            add_group::<R, REGISTERS, REST>(sums, &weights, group, scales, index);
        }
        let mut row_scales = [R::splat(0); REGISTERS];
        unrolled!(for register in 0..REGISTERS {
            row_scales[register] = R::load(part_of(line, register));
        });
        row_scales
    }
}

/// Adds group number `index` to the sums of a tile's first tokens.
///
/// # Safety
/// There must be sums for so many tokens. Unless there are none, `group` and `scales` must be the tile's.
#[inline(always)]
unsafe fn add_group<R: Pairs, const REGISTERS: usize, const TOKENS: usize>(
    sums: *mut [R; REGISTERS],
    weights: &[[R; REGISTERS]; STEP_WORDS],
    group: *const Group,
    scales: *const Scales,
    index: usize,
) {
    // SAFETY: by the caller's promise.
    unsafe {
        unrolled!(for token in 0..TOKENS {
            // Each run cancels its own share of the weights' bias, so the block's offset is not needed.
            let mut runs = [R::splat((*scales).run_offsets[token][index % TILE_GROUPS]); REGISTERS];
            unrolled!(for word in 0..STEP_WORDS {
                let input = R::splat((*group)[token][word]);
                unrolled!(for register in 0..REGISTERS {
                    runs[register] = R::add_products(runs[register], weights[word][register], input);
                });
            });
            let sums = &mut *sums.add(token);
            unrolled!(for register in 0..REGISTERS {
                sums[register] = R::add_runs(sums[register], runs[register]);
            });
        });
    }
}

/// Scales each token's sums, and writes them to the output or adds them to it. It leaves the sums at zero.
///
/// # Safety
/// As for [`multiply`].
#[inline(always)]
unsafe fn take_sums<R: Pairs, const REGISTERS: usize>(
    tile: &Tile,
    first_panel: usize,
    sums: &mut [[R; REGISTERS]],
    row_scales: [R; REGISTERS],
) {
    let Tile { inputs, output, output_stride, is_first_block, .. } = *tile;
    let mut output = output.cast::<u32>().wrapping_add(first_panel * PANEL_ROWS);
    for (sums, scales) in sums.chunks_mut(TILE_TOKENS).zip(inputs.scales) {
        // SAFETY: by the caller's promise.
        unsafe {
            unrolled!(for token in 0..TILE_TOKENS {
                let Some(sums) = sums.get_mut(token) else { return };
                let factor = R::splat(scales.factors[token].to_bits());
                unrolled!(for register in 0..REGISTERS {
                    let sum = std::mem::replace(&mut sums[register], R::splat(0));
                    let mut result = sum.integers_to_floats().times(row_scales[register]).times(factor);
                    let place = output.add(register * R::LANES);
                    if !is_first_block {
                        result = result.plus(R::load(place));
                    }
                    result.store(place);
                });
                output = output.wrapping_add(output_stride);
            });
        }
    }
}
