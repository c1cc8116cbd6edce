//! Turns a block of narrow floats into f32. The result fits the first-level cache, and every token then uses it.

use crate::encoding::{Encoding, Float, Line, PANEL_ROWS, bf16_to_f32, f16_to_f32};
use crate::fp8;

/// Each line of a 16-bit type becomes two, and each line of codes four.
#[inline(always)]
pub fn widen(encoding: Encoding, block: &[Line], wide: &mut [Line]) {
    match encoding {
        Encoding::Exact(Float::Bf16) => split(block, wide, bf16_to_f32),
        Encoding::Exact(Float::F16) => split(block, wide, f16_to_f32),
        Encoding::Fp8 => dequantize(block, wide),
        Encoding::Exact(Float::F32) | Encoding::Int16 | Encoding::Int8 => {
            unreachable!("these are multiplied as they are")
        }
    }
}

#[inline(always)]
fn dequantize(block: &[Line], wide: &mut [Line]) {
    let (codes, scales) = block.split_at(block.len() - Encoding::Fp8.scale_lines());
    for (index, (line, columns)) in codes.iter().zip(wide.as_chunks_mut::<4>().0).enumerate() {
        let line = *line;
        let scales = scales[4 * index / fp8::BLOCK];
        for (byte, column) in columns.iter_mut().enumerate() {
            for lane in 0..PANEL_ROWS {
                column[lane] =
                    (fp8::decode(line[lane] >> (8 * byte)) * f32::from_bits(scales[lane])).to_bits();
            }
            // As in `split`, this keeps the compiler vectorising across lanes.
            std::hint::black_box(());
        }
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
