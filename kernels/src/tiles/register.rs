//! A tile, written once over any kind of register and any multiplying instruction.

use super::{Group, STEP_WORDS, TILE_TOKENS, Tile, TileInputs, Words, prefetch_near};
use crate::encoding::{Line, PANEL_ROWS};

/// How far ahead inputs are prefetched, in groups. At a tile's end this reaches into the next tile.
const GROUPS_AHEAD: usize = 8;
/// How many groups of a row of floats fill a cache line.
const LINE_GROUPS: usize = size_of::<Line>() / size_of::<[u32; STEP_WORDS]>();

/// A loop of at most six rounds, written out. The compiler does not always unroll one by itself, and then it keeps
/// the arrays that the loop indexes in memory.
macro_rules! unrolled {
    (for $index:ident in 0..$count:ident $body:block) => {
        const { assert!($count <= 6) };
        unrolled!($index, $count, $body, 0 1 2 3 4 5);
    };
    ($index:ident, $count:ident, $body:block, $($value:literal)*) => {$(
        if const { $value < $count } {
            let $index = const { if $value < $count { $value } else { 0 } };
            $body
        }
    )*};
}
#[cfg(target_arch = "x86_64")]
pub(super) use unrolled;

/// Lanes of 32 bits, which each operation takes as floats or integers.
///
/// Every method needs the register's instruction set, and a pointer must be valid for all the lanes.
pub trait Register: Copy {
    const LANES: usize;
    unsafe fn load(from: *const u32) -> Self;
    unsafe fn store(self, to: *mut u32);
    unsafe fn splat(word: u32) -> Self;
    unsafe fn integers_to_floats(self) -> Self;
    unsafe fn times(self, other: Self) -> Self;
    unsafe fn plus(self, other: Self) -> Self;
}

/// One way to multiply words and add up their products. Every method needs its instruction set.
pub trait Dot {
    const IS_INTEGER: bool;
    type Register: Register;
    type Sum: Copy;
    unsafe fn start(value: Self::Register) -> Self::Sum;
    unsafe fn add_products(sum: Self::Sum, weights: Self::Register, inputs: Self::Register) -> Self::Sum;
    unsafe fn finish(sum: Self::Sum) -> Self::Register;
}

/// Makes a vector of floats a [`Register`], given its intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! register {
    (
        $type:ty, $lanes:literal, $load:ident, $store:ident, $splat:ident,
        $cast:ident, $convert:ident, $times:ident, $plus:ident
    ) => {
        impl $crate::tiles::register::Register for $type {
            const LANES: usize = $lanes;

            #[inline(always)]
            unsafe fn load(from: *const u32) -> Self {
                // SAFETY: by the trait's contract.
                unsafe { $load(from.cast()) }
            }

            #[inline(always)]
            unsafe fn store(self, to: *mut u32) {
                // SAFETY: by the trait's contract.
                unsafe { $store(to.cast(), self) }
            }

            #[inline(always)]
            unsafe fn splat(word: u32) -> Self {
                // SAFETY: by the trait's contract.
                unsafe { $splat(f32::from_bits(word)) }
            }

            #[inline(always)]
            unsafe fn integers_to_floats(self) -> Self {
                // SAFETY: by the trait's contract.
                unsafe { $convert($cast(self)) }
            }

            #[inline(always)]
            unsafe fn times(self, other: Self) -> Self {
                // SAFETY: by the trait's contract.
                unsafe { $times(self, other) }
            }

            #[inline(always)]
            unsafe fn plus(self, other: Self) -> Self {
                // SAFETY: by the trait's contract.
                unsafe { $plus(self, other) }
            }
        }
    };
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) use register;

/// Defines a [`Dot`] whose sum is one register, and a tile function that uses it over `$registers` registers.
macro_rules! tile_function {
    (
        $(#[$features:meta])?
        fn $name:ident: [$register:ty; $registers:literal], integer: $is_integer:literal,
        |$sum:ident, $weights:ident, $inputs:ident| $step:expr
    ) => {
        $(#[$features])?
        unsafe fn $name(tile: &$crate::tiles::Tile) {
            struct Step;
            impl $crate::tiles::register::Dot for Step {
                const IS_INTEGER: bool = $is_integer;
                type Register = $register;
                type Sum = $register;

                #[inline(always)]
                unsafe fn start(value: $register) -> $register {
                    value
                }

                #[inline]
                $(#[$features])?
                unsafe fn add_products($sum: $register, $weights: $register, $inputs: $register) -> $register {
                    $step
                }

                #[inline(always)]
                unsafe fn finish(sum: $register) -> $register {
                    sum
                }
            }
            // SAFETY: this function's caller makes the same promises.
            unsafe { $crate::tiles::register::multiply::<Step, $registers>(tile, 0) }
        }
    };
}
pub(super) use tile_function;

/// Multiplies `REGISTERS` registers' worth of the strip's rows, from `first_row` on.
///
/// # Safety
/// As for `Kernel::run`, which also checks the lengths. The CPU must have `D`'s instructions.
#[inline(always)]
pub unsafe fn multiply<D: Dot, const REGISTERS: usize>(tile: &Tile, first_row: usize) {
    // SAFETY: the caller makes the same promises.
    unsafe {
        match tile.tokens {
            1 => multiply_tokens::<D, REGISTERS, 1>(tile, first_row),
            2 => multiply_tokens::<D, REGISTERS, 2>(tile, first_row),
            3 => multiply_tokens::<D, REGISTERS, 3>(tile, first_row),
            4 => multiply_tokens::<D, REGISTERS, 4>(tile, first_row),
            5 => multiply_tokens::<D, REGISTERS, 5>(tile, first_row),
            6 => multiply_tokens::<D, REGISTERS, 6>(tile, first_row),
            tokens => unreachable!("a tile of {tokens} tokens"),
        }
    }
}

/// Each block is summed by itself and then added, which rounds less than one long chain. An integer sum is scaled first.
#[inline(always)]
unsafe fn multiply_tokens<D: Dot, const REGISTERS: usize, const TOKENS: usize>(
    tile: &Tile,
    first_row: usize,
) {
    let Tile { panel_stride, inputs, groups, output, output_stride, is_first_block, trickle, .. } = *tile;
    let scales = &inputs.scales[0];
    let first_word = tile.weights.as_ptr().cast::<u32>();
    let row = |register: usize| first_row.wrapping_add(register * D::Register::LANES);
    let output_at = |token: usize, register| {
        output.cast::<u32>().wrapping_add(token.wrapping_mul(output_stride)).wrapping_add(row(register))
    };
    let mut lines: [*const u32; REGISTERS] = std::array::from_fn(|register| {
        let panel = row(register) / PANEL_ROWS;
        first_word.wrapping_add(panel * panel_stride * PANEL_ROWS + row(register) % PANEL_ROWS)
    });

    // Left to itself the compiler works each of these out again for every group.
    let rows: [*const u32; TOKENS] = std::array::from_fn(|token| {
        let row = inputs.words.as_ptr().wrapping_add(token * inputs.token_stride);
        if D::IS_INTEGER { row } else { std::hint::black_box(row) }
    });

    // SAFETY: `lines` stay inside the block and its line of scales, and the other addresses inside the tile's own.
    unsafe {
        let mut sums = [[D::start(D::Register::splat(0)); REGISTERS]; TOKENS];
        if D::IS_INTEGER {
            unrolled!(for token in 0..TOKENS {
                sums[token] = [D::start(D::Register::splat(scales.offsets[token] as u32)); REGISTERS];
            });
        }

        let mut add_group = std::convert::identity(
            #[inline(always)]
            |index: usize, group: Words<TOKENS>| {
                trickle.prefetch(index, (REGISTERS * D::Register::LANES).div_ceil(PANEL_ROWS));
                add_words::<D, REGISTERS, TOKENS>(&mut sums, lines, group);
                for line in &mut lines {
                    *line = line.add(STEP_WORDS * PANEL_ROWS);
                }
            },
        );
        if D::IS_INTEGER {
            for index in 0..groups {
                add_group(index, read_group(inputs, index));
            }
        } else if trickle.lines_of_each_panel > 0 {
            for index in 0..groups {
                if index.is_multiple_of(LINE_GROUPS) {
                    prefetch_rows(inputs, rows, index, groups);
                }
                add_group(index, read_rows(rows, index));
            }
        } else {
            // A long pass spends nearly all its time here, so this form has no branch within a line of inputs. Rows
            // are padded to whole lines.
            for line in 0..groups / LINE_GROUPS {
                prefetch_rows(inputs, rows, line * LINE_GROUPS, groups);
                unrolled!(for in_line in 0..LINE_GROUPS {
                    let index = line * LINE_GROUPS + in_line;
                    add_group(index, read_rows(rows, index));
                });
            }
        }

        unrolled!(for token in 0..TOKENS {
            unrolled!(for register in 0..REGISTERS {
                let mut result = D::finish(sums[token][register]);
                if D::IS_INTEGER {
                    let factor = D::Register::splat(scales.factors[token].to_bits());
                    result =
                        result.integers_to_floats().times(D::Register::load(lines[register])).times(factor);
                }
                if !is_first_block {
                    result = result.plus(D::Register::load(output_at(token, register)));
                }
                result.store(output_at(token, register));
            });
        });
    }
}

/// Gives a group of integer inputs. It also prefetches later ones, since the weights keep the processor's own
/// prefetcher busy.
///
/// # Safety
/// `inputs` must have this group.
#[inline(always)]
unsafe fn read_group<const TOKENS: usize>(inputs: TileInputs, index: usize) -> Words<TOKENS> {
    let group = inputs.words.as_ptr().cast::<Group>().wrapping_add(index);
    let ahead = group.wrapping_add(GROUPS_AHEAD).cast::<Line>();
    prefetch_near(ahead);
    prefetch_near(ahead.wrapping_add(1));
    // SAFETY: by the caller's promise.
    std::array::from_fn(|token| unsafe { &(*group)[token] })
}

/// Prefetches the line of each row that is some way beyond this group, in this tile or the next.
#[inline(always)]
fn prefetch_rows<const TOKENS: usize>(
    inputs: TileInputs,
    rows: [*const u32; TOKENS],
    index: usize,
    groups: usize,
) {
    let mut ahead = (index + GROUPS_AHEAD).wrapping_mul(STEP_WORDS);
    if index + GROUPS_AHEAD >= groups {
        ahead = ahead.wrapping_add(TILE_TOKENS * inputs.token_stride).wrapping_sub(groups * STEP_WORDS);
    }
    unrolled!(for token in 0..TOKENS {
        prefetch_near(rows[token].wrapping_add(ahead));
    });
}

/// Gives a group of float inputs.
///
/// # Safety
/// `rows` must have this group, for as long as the result is used.
#[inline(always)]
unsafe fn read_rows<'a, const TOKENS: usize>(rows: [*const u32; TOKENS], index: usize) -> Words<'a, TOKENS> {
    // SAFETY: by the caller's promise.
    std::array::from_fn(|token| unsafe { &*rows[token].add(index.wrapping_mul(STEP_WORDS)).cast() })
}

/// # Safety
/// `lines` must point at a whole group's weights, and the CPU must have `D`'s instructions.
#[inline(always)]
unsafe fn add_words<D: Dot, const REGISTERS: usize, const TOKENS: usize>(
    sums: &mut [[D::Sum; REGISTERS]; TOKENS],
    lines: [*const u32; REGISTERS],
    inputs: Words<TOKENS>,
) {
    // SAFETY: by the caller's promise.
    unsafe {
        unrolled!(for word in 0..STEP_WORDS {
            let mut weights = [D::Register::splat(0); REGISTERS];
            unrolled!(for register in 0..REGISTERS {
                weights[register] = D::Register::load(lines[register].add(word * PANEL_ROWS));
            });
            unrolled!(for token in 0..TOKENS {
                let input = D::Register::splat(inputs[token][word]);
                unrolled!(for register in 0..REGISTERS {
                    sums[token][register] = D::add_products(sums[token][register], weights[register], input);
                });
            });
        });
    }
}
