//! Quantises one row of one block to integers and a scale. Weights and inputs are treated alike.
//!
//! This is plain arithmetic in a fixed order, so its results are the same in every instruction set.

/// Lengths are multiples of this, and sums are split this many ways so that they vectorise.
pub const COLUMN_STEP: usize = 16;

/// By Cauchy-Schwarz, the products of two rows of this norm add up to less than 2³¹, whatever their outliers.
/// Rounding adds at most 8 to a norm, and the limit is 46,340.
const INT16_NORM: f32 = 46_300.0;

/// A block below this is taken as zeros, since dividing by less could overflow.
const NEGLIGIBLE: f32 = 1e-30;

/// Adding 1.5 · 2²³ rounds to the nearest integer and leaves it in the low bits.
pub const ROUNDER: f32 = 12_582_912.0;

/// Quantises a row and gives its scale. The scale is NaN if any value is not finite, so that the fault shows
/// in the answer.
#[inline(always)]
pub fn to_int16(values: &[f32], integers: &mut [i16]) -> f32 {
    let largest = largest_magnitude(values);
    if let Some(scale) = degenerate_scale(largest) {
        integers.fill(0);
        return scale;
    }
    // The norm is taken of values that are at most 1, so that no square overflows.
    let shrink = largest.recip();
    let mut squares = [0.0; COLUMN_STEP];
    for chunk in values.as_chunks::<COLUMN_STEP>().0 {
        for lane in 0..COLUMN_STEP {
            let value = chunk[lane] * shrink;
            squares[lane] += value * value;
        }
    }
    let norm = squares.iter().sum::<f32>().sqrt();
    let factor = (INT16_NORM / norm).min(f32::from(i16::MAX)) * shrink;
    for (integer, value) in integers.iter_mut().zip(values) {
        *integer = round(value * factor) as i16;
    }
    factor.recip()
}

/// Finds the largest magnitude. It compares bits, since NaN then counts as largest and `f32::max` would drop
/// it.
#[inline(always)]
pub fn largest_magnitude(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |largest, value| largest.max(value.abs().to_bits())))
}

#[inline(always)]
pub fn degenerate_scale(largest: f32) -> Option<f32> {
    if !largest.is_finite() {
        Some(f32::NAN)
    } else if largest < NEGLIGIBLE {
        Some(0.0)
    } else {
        None
    }
}

/// Gives the nearest integer in the low bits. Unlike `as`, this vectorises.
#[inline(always)]
pub fn round(value: f32) -> u32 {
    (value + ROUNDER).to_bits()
}
