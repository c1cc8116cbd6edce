//! The innermost loop, and which form of it each instruction set uses.
//!
//! A step multiplies a register of words, one for each row of weights, by one word of a token's inputs, and adds each
//! row's one, two or four products to that row's sum. One loop serves every precision, except int8 on x86 without VNNI.

#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(target_arch = "x86_64")]
mod pairs;
mod portable;
mod register;
#[cfg(target_arch = "x86_64")]
mod x86;

use crate::encoding::{BLOCK_COLUMNS, Encoding, Line};
use crate::instruction_set::{InstructionSet, Kind};
use crate::quantize::COLUMN_STEP;
use crate::widen::widen;

/// A token's sums take two AVX2 registers, or four of AVX-512. More tokens would leave no registers for the
/// operands.
pub const TILE_TOKENS: usize = 6;
/// The loop is unrolled this many times.
pub const STEP_WORDS: usize = 4;

/// The groups of integers that a tile has in a whole block of int8.
const TILE_GROUPS: usize = BLOCK_COLUMNS / COLUMN_STEP;

/// The tiles of a call, where it takes several. A block of their int8 inputs and results fits the first-level cache.
#[cfg(target_arch = "x86_64")]
const CALL_TILES: usize = 4;

/// The next few words of each token of a tile.
pub type Group = [[u32; STEP_WORDS]; TILE_TOKENS];
/// A [`Group`] whose tokens' words need not be adjacent in memory.
type Words<'a, const TOKENS: usize> = [&'a [u32; STEP_WORDS]; TOKENS];

/// The scales and offsets that go with each token's integers in a block.
#[derive(Clone, Copy, Default)]
pub struct Scales {
    pub factors: [f32; TILE_TOKENS],
    /// What cancels the bias of int8 weights over the whole block.
    pub offsets: [i32; TILE_TOKENS],
    /// The same for each group: two 16-bit halves, one for each of its runs.
    pub run_offsets: [[u32; TILE_GROUPS]; TILE_TOKENS],
}

/// One block of a few tokens.
#[derive(Clone, Copy)]
pub struct TileInputs<'a> {
    /// Integers are in [`Group`]s, and floats in rows. The next tile's follow.
    pub words: &'a [u32],
    pub token_stride: usize,
    /// By tile, from this one on.
    pub scales: &'a [Scales],
}

/// What one call multiplies. Where a [`Kernel`] takes several tiles a call, it stands for all of them.
#[derive(Clone, Copy)]
pub struct Tile<'a> {
    /// Begins with the block of the strip's first panel. The other panels' follow, `panel_stride` lines apart.
    pub weights: &'a [Line],
    /// Where the next strip or block begins. It is only prefetched.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    pub next_weights: *const Line,
    pub panel_stride: usize,
    pub inputs: TileInputs<'a>,
    pub groups: usize,
    pub tokens: usize,
    pub output: *mut f32,
    pub output_stride: usize,
    /// The first block writes the output, and the others add to it.
    pub is_first_block: bool,
    pub trickle: Trickle,
}

/// Memory that a tile prefetches for later tiles. It fetches a little with each group, since a burst would
/// stall it.
#[derive(Clone, Copy)]
pub struct Trickle {
    pub first: *const u8,
    pub bytes_per_group: usize,
    /// If there are few tiles, each group prefetches this many lines of every panel of a strip.
    pub lines_of_each_panel: usize,
    pub panel_stride: usize,
}

impl Trickle {
    /// Prefetches the share of one group, for a strip of so many panels.
    #[inline(always)]
    fn prefetch(&self, group: usize, panels: usize) {
        let wanted = self.first.wrapping_add(group * self.bytes_per_group).cast::<Line>();
        if self.lines_of_each_panel == 0 {
            return prefetch(wanted);
        }
        // This covers a block while half a block is multiplied, and a constant bound spares the loop its counting.
        for line in 0..2 * STEP_WORDS + 1 {
            for panel in 0..panels {
                prefetch(wanted.wrapping_add(panel * self.panel_stride + line));
            }
            if line + 1 == self.lines_of_each_panel {
                break;
            }
        }
    }
}

type TileFunction = unsafe fn(&Tile);

/// The kernels of one instruction set.
struct Tiles {
    f32: Kernel,
    int16: Kernel,
    int8: Kernel,
}

/// How one instruction set multiplies one encoding.
#[derive(Clone, Copy)]
pub struct Kernel {
    pub strip_panels: usize,
    /// The most tiles that one call takes.
    pub call_tiles: usize,
    is_integer: bool,
    function: TileFunction,
}

impl Tiles {
    /// Makes kernels that take one tile a call.
    const fn new(strip_panels: usize, f32: TileFunction, int16: TileFunction, int8: TileFunction) -> Self {
        let floats = Kernel { strip_panels, call_tiles: 1, is_integer: false, function: f32 };
        let shorts = Kernel { is_integer: true, function: int16, ..floats };
        Self { f32: floats, int16: shorts, int8: Kernel { function: int8, ..shorts } }
    }
}

impl Kernel {
    pub fn of(set: InstructionSet, encoding: Encoding) -> Self {
        let tiles = match set.kind() {
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512Vnni => x86::AVX512_VNNI,
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 => x86::AVX512,
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 => x86::AVX2,
            #[cfg(target_arch = "aarch64")]
            Kind::NeonDot => neon::NEON_DOT,
            #[cfg(target_arch = "aarch64")]
            Kind::Neon => neon::NEON,
            Kind::Portable => portable::PORTABLE,
        };
        Self::among(tiles, encoding)
    }

    /// The portable arithmetic in the shape that AVX-512 has, so that any machine can test that shape.
    #[cfg(test)]
    pub fn widest_portable(encoding: Encoding) -> Self {
        Self::among(portable::WIDEST, encoding)
    }

    fn among(tiles: Tiles, encoding: Encoding) -> Self {
        match encoding {
            Encoding::Exact(_) | Encoding::Fp8 => tiles.f32,
            Encoding::Int16 => tiles.int16,
            Encoding::Int8 => tiles.int8,
        }
    }

    /// # Safety
    /// The tile's tokens by the strip's rows must be writable at `output`, and by this thread alone.
    #[inline(always)]
    pub unsafe fn run(&self, tile: &Tile) {
        let words = tile.groups * STEP_WORDS;
        let TileInputs { words: inputs, token_stride, scales } = tile.inputs;
        let tiles = tile.tokens.div_ceil(TILE_TOKENS);
        assert!(tiles <= self.call_tiles && tiles <= scales.len());
        let span = if self.is_integer {
            TILE_TOKENS * ((tiles - 1) * TILE_GROUPS * STEP_WORDS + words)
        } else {
            (tile.tokens - 1) * token_stride + words
        };
        assert!(span <= inputs.len());
        let block_lines = words + usize::from(self.is_integer);
        assert!((self.strip_panels - 1) * tile.panel_stride + block_lines <= tile.weights.len());
        // SAFETY: the CPU has this kernel's instructions, since an `InstructionSet` chose it. The inputs and
        // weights are checked above, and the output is the caller's promise.
        unsafe { (self.function)(tile) }
    }
}

/// Widens a block as [`widen`] does, with the set's own instruction where that is faster.
pub fn widen_with(set: InstructionSet, encoding: Encoding, block: &[Line], wide: &mut [Line]) {
    match (set.kind(), encoding) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the CPU has these instructions, since an `InstructionSet` says so.
        (Kind::Avx512Vnni | Kind::Avx512, Encoding::Exact(crate::Float::F16)) => unsafe {
            x86::avx512_widen_f16(block, wide)
        },
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the same.
        (Kind::Avx2, Encoding::Exact(crate::Float::F16)) => unsafe { x86::avx2_widen_f16(block, wide) },
        _ => set.run(
            #[inline(always)]
            || widen(encoding, block, wide),
        ),
    }
}

/// Prefetches a line into the second-level cache.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch of any address has no effect on the program, and SSE is part of x86-64.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch of any address has no effect on the program.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// Prefetches a line that is about to be written, so that another core gives up its copy in time.
#[inline(always)]
pub fn prefetch_to_write<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as in `prefetch`. An x86-64 processor that lacks the instruction ignores it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(target_arch = "x86_64"))]
    prefetch(address);
}

/// Prefetches a line into the first-level cache. That is known to help only on x86-64.
#[inline(always)]
fn prefetch_near<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as in `prefetch`.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
