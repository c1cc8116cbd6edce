//! Turns a block of 16-bit floats into f32. The result fits the first-level cache, and every token then uses it.

use crate::encoding::{Float, Line, PANEL_ROWS, bf16_to_f32, f16_to_f32};

/// Each line of a 16-bit type becomes two.
#[inline(always)]
pub fn widen(float: Float, block: &[Line], wide: &mut [Line]) {
    match float {
        Float::Bf16 => split(block, wide, bf16_to_f32),
        Float::F16 => split(block, wide, f16_to_f32),
        Float::F32 => wide[..block.len()].copy_from_slice(block),
    }
}

#[inline(always)]
fn split(block: &[Line], wide: &mut [Line], convert: impl Fn(u32) -> f32) {
    for (line, [low, high]) in block.iter().zip(wide.as_chunks_mut().0) {
        // A copy, so that the compiler sees that writing cannot change it.
        let line = *line;
        for lane in 0..PANEL_ROWS {
            low[lane] = convert(line[lane] & 0xffff).to_bits();
            high[lane] = convert(line[lane] >> 16).to_bits();
        }
        // This keeps the compiler vectorising across lanes; across lines it would need gathers.
        std::hint::black_box(());
    }
}
