//! Weights in panels of sixteen rows, at the precision that the checkpoint stores them.
//!
//! A panel is a list of cache lines. Line `w` holds the `w`-th 32-bit word of each of the sixteen rows:
//! one f32, or two 16-bit neighbours. Widening those to f32 is exact, so the product is the f32 one.

use candle_core::{DType, Result, Tensor, bail};
use memmap2::MmapMut;
use rayon::prelude::*;

use super::buffer::by_rows;
use super::lanes::{LANES, Line};
use crate::weights::Stored;

pub type Words = [u32; LANES];

pub struct Packed {
    words: MmapMut,
    dtype: DType,
    pub height: usize,
    pub width: usize,
}

impl Packed {
    /// Reads through a small buffer, so that the file's pages never count as this process's memory.
    pub fn load(stack: &[Stored]) -> Result<Self> {
        let dtype = Stored::common_dtype(stack);
        let height = stack.iter().map(Stored::height).sum::<usize>();
        let width = stack[0].width();
        let row_words = (width * dtype.size_in_bytes()).div_ceil(4);
        let mut words = MmapMut::map_anon(height.div_ceil(LANES) * row_words * size_of::<Words>())?;
        // Page faults are most of a load's time. Where huge pages are refused, it is only slower.
        #[cfg(target_os = "linux")]
        let _ = words.advise(memmap2::Advice::HugePage);

        let panels = bytemuck::cast_slice_mut::<u8, Words>(&mut words).par_chunks_mut(row_words);
        panels.enumerate().with_min_len(32).try_for_each_init(
            || vec![0u32; LANES * row_words],
            |rows, (index, panel)| {
                read_rows(stack, index * LANES, dtype, row_words, rows)?;
                transpose(rows, panel);
                Ok::<_, candle_core::Error>(())
            },
        )?;
        Ok(Self { words, dtype, height, width })
    }

    pub fn panel_count(&self) -> usize {
        self.height.div_ceil(LANES)
    }

    /// The words of a panel for up to `count` columns from `first`, which is even.
    #[inline(always)]
    pub fn block(&self, panel: usize, first: usize, count: usize) -> &[Words] {
        let per_word = 4 / self.dtype.size_in_bytes();
        let row_words = self.width.div_ceil(per_word);
        let panel = &bytemuck::cast_slice::<u8, Words>(&self.words)[panel * row_words..][..row_words];
        &panel[first / per_word..row_words.min((first + count).div_ceil(per_word))]
    }

    /// Writes one line for each column of a block.
    #[inline(always)]
    pub fn widen(&self, block: &[Words], lines: &mut [Line]) {
        match self.dtype {
            DType::BF16 => widen_pairs(block, lines, bf16_pair),
            DType::F16 => widen_pairs(block, lines, f16_pair),
            _ => bytemuck::cast_slice_mut(&mut lines[..block.len()]).copy_from_slice(block),
        }
    }

    pub fn gather(&self, rows: &[u32]) -> Result<Tensor> {
        if let Some(row) = rows.iter().find(|&&row| row as usize >= self.height) {
            bail!("row {row} is outside a matrix of {} rows", self.height);
        }
        by_rows(rows.len(), self.width, |index, values| {
            let row = rows[index] as usize;
            let words = self.block(row / LANES, 0, self.width).iter().map(|words| words[row % LANES]);
            for (values, word) in values.chunks_mut(4 / self.dtype.size_in_bytes()).zip(words) {
                let pair = match self.dtype {
                    DType::BF16 => bf16_pair(word),
                    DType::F16 => f16_pair(word),
                    _ => [f32::from_bits(word); 2],
                };
                values.copy_from_slice(&pair[..values.len()]);
            }
        })
    }
}

/// Fills `rows` with the stacked stack' rows from `first` on, each padded to whole words.
fn read_rows(stack: &[Stored], first: usize, dtype: DType, row_words: usize, rows: &mut [u32]) -> Result<()> {
    let mut unfilled: &mut [u8] = bytemuck::cast_slice_mut(rows);
    let mut skip = first;
    let padded = 4 * row_words;
    for stored in stack {
        let count = stored.height().saturating_sub(skip).min(unfilled.len() / padded);
        if count > 0 {
            let (target, rest) = unfilled.split_at_mut(count * padded);
            let row_bytes = stored.width() * dtype.size_in_bytes();
            stored.rows(skip..skip + count).read_as(dtype, &mut target[..count * row_bytes])?;
            if row_bytes < padded {
                for row in (0..count).rev() {
                    target.copy_within(row * row_bytes..(row + 1) * row_bytes, row * padded);
                }
            }
            unfilled = rest;
        }
        skip = skip.saturating_sub(stored.height());
    }
    unfilled.fill(0);
    Ok(())
}

fn transpose(rows: &[u32], panel: &mut [Words]) {
    let row_words = panel.len();
    // Square blocks, because sixteen rows a power of two apart would evict each other from the cache.
    for (block, lines) in panel.chunks_mut(LANES).enumerate() {
        for (lane, row) in rows.chunks_exact(row_words).enumerate().take(LANES) {
            for (line, &word) in lines.iter_mut().zip(&row[block * LANES..]) {
                line[lane] = word;
            }
        }
    }
}

#[inline(always)]
fn widen_pairs(block: &[Words], lines: &mut [Line], pair: impl Fn(u32) -> [f32; 2]) {
    for (words, [even, odd]) in block.iter().zip(lines.as_chunks_mut().0) {
        // A copy, so that the compiler sees that writing the lines cannot change the words.
        let words = *words;
        for lane in 0..LANES {
            [even[lane], odd[lane]] = pair(words[lane]);
        }
        // Keeps the compiler vectorising across lanes; across lines it would need gathers.
        std::hint::black_box(());
    }
}

#[inline(always)]
fn bf16_pair(word: u32) -> [f32; 2] {
    [f32::from_bits(word << 16), f32::from_bits(word & 0xffff_0000)]
}

#[inline(always)]
fn f16_pair(word: u32) -> [f32; 2] {
    [f16_to_f32(word & 0xffff), f16_to_f32(word >> 16)]
}

/// `half` converts one value at a time behind a feature test; this form vectorises.
#[inline(always)]
fn f16_to_f32(bits: u32) -> f32 {
    let magnitude = bits & 0x7fff;
    let subnormal = (magnitude as i32 as f32 * (1.0 / 16_777_216.0)).to_bits();
    let rebias = if magnitude >= 0x7c00 { 224 << 23 } else { 112 << 23 };
    let wide = if magnitude < 0x400 { subnormal } else { (magnitude << 13) + rebias };
    f32::from_bits(wide | (bits & 0x8000) << 16)
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_f16_widens_exactly() {
        for bits in 0..=u16::MAX {
            let ours = super::f16_to_f32(bits.into());
            let reference = half::f16::from_bits(bits).to_f32();
            assert!(
                ours.to_bits() == reference.to_bits() || ours.is_nan() && reference.is_nan(),
                "{bits:#x}"
            );
        }
    }
}
