//! Floats of 8 bits, in the format e4m3: a sign, four bits of exponent and three of fraction, and no infinity.
//!
//! A weight is its *code*'s value times a scale. The float8 crate converts one value at a time, through f64; these
//! forms vectorise, which a load of billions of weights needs.

/// A row has one scale for each run of this many columns. Quantising also gives this many rows the same scales.
pub const BLOCK: usize = 128;
pub const LARGEST: f32 = 448.0;

/// The difference between the exponent biases of f32 and e4m3, shifted to where f32 keeps its exponent.
const REBIAS: u32 = 120 << 23;
const SMALLEST_NORMAL: f32 = 1.0 / 64.0;
const SUBNORMAL_STEP: f32 = 1.0 / 512.0;

/// Some rows of a matrix.
#[derive(Clone, Debug, Default)]
pub struct Rows {
    pub width: usize,
    pub codes: Vec<u8>,
    /// One scale for each block of columns, row by row.
    pub scales: Vec<f32>,
}

impl Rows {
    /// Each row's codes and scales.
    pub fn iter(&self) -> impl Iterator<Item = (&[u8], &[f32])> {
        self.codes.chunks(self.width).zip(self.scales.chunks(self.width.div_ceil(BLOCK)))
    }

    pub fn weights(&self) -> Vec<f32> {
        let mut weights = Vec::with_capacity(self.codes.len());
        for (codes, scales) in self.iter() {
            for (codes, scale) in codes.chunks(BLOCK).zip(scales) {
                weights.extend(codes.iter().map(|&code| decode(code.into()) * scale));
            }
        }
        weights
    }
}

pub fn is_nan(code: u8) -> bool {
    code & 0x7f == 0x7f
}

/// Decodes the code in the lowest byte.
#[inline(always)]
pub fn decode(code: u32) -> f32 {
    let magnitude = code & 0x7f;
    let subnormal = (magnitude as i32 as f32 * SUBNORMAL_STEP).to_bits();
    let normal = if magnitude == 0x7f { f32::NAN.to_bits() } else { (magnitude << 20) + REBIAS };
    f32::from_bits(if magnitude < 8 { subnormal } else { normal } | (code & 0x80) << 24)
}

/// Gives the nearest code, and at a tie the even one. A value that is too large, or NaN, gets the largest
/// code.
#[inline(always)]
pub fn encode(value: f32) -> u8 {
    // Adding this rounds a value to a whole number of subnormal steps, and leaves that number in the low
    // bits.
    const ROUNDER: f32 = SUBNORMAL_STEP * (1 << 23) as f32;
    let magnitude = value.abs().min(LARGEST);
    let bits = magnitude.to_bits();
    let subnormal = (magnitude + ROUNDER).to_bits();
    let normal = (bits + 0x7_ffff + (bits >> 20 & 1)).wrapping_sub(REBIAS) >> 20;
    let code = if magnitude < SMALLEST_NORMAL { subnormal } else { normal };
    (code | value.to_bits() >> 24 & 0x80) as u8
}
