//! How weights are held, and the sizes that every instruction set shares.

pub const PANEL_ROWS: usize = 16;
pub const BLOCK_COLUMNS: usize = 256;
/// A width of 384 or 1,152 ends with a block of this many columns.
pub const HALF_BLOCK: usize = BLOCK_COLUMNS / 2;

/// The same word of each row of a panel.
pub type Line = [u32; PANEL_ROWS];

/// A type that checkpoints store weights in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Float {
    Bf16,
    F16,
    F32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// The checkpoint's own values. Widening them is exact, so the product is the f32 one.
    Exact(Float),
    /// Codes and scales. They are widened to f32 too, so the product is that of the dequantised weights.
    Fp8,
    Int16,
    Int8,
}

impl Encoding {
    pub(crate) fn columns_per_word(self) -> usize {
        match self {
            Self::Exact(float) => 4 / float.bytes(),
            Self::Int16 => 2,
            Self::Fp8 | Self::Int8 => 4,
        }
    }

    /// How many lines of scales end a block.
    pub(crate) fn scale_lines(self) -> usize {
        match self {
            Self::Exact(_) => 0,
            Self::Fp8 => BLOCK_COLUMNS / crate::fp8::BLOCK,
            Self::Int16 | Self::Int8 => 1,
        }
    }

    /// Whether it is widened to f32 before it is multiplied.
    pub(crate) fn is_narrow_float(self) -> bool {
        matches!(self, Self::Exact(Float::Bf16 | Float::F16) | Self::Fp8)
    }

    pub(crate) fn is_integer(self) -> bool {
        matches!(self, Self::Int16 | Self::Int8)
    }
}

impl Float {
    pub fn bytes(self) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        }
    }

    /// Converts little-endian bytes of this type to `values`.
    #[inline(always)]
    pub(crate) fn decode(self, bytes: &[u8], values: &mut [f32]) {
        let halves = bytes.as_chunks().0.iter().map(|&half| u32::from(u16::from_le_bytes(half)));
        match self {
            Self::Bf16 => {
                for (value, bits) in values.iter_mut().zip(halves) {
                    *value = bf16_to_f32(bits);
                }
            }
            Self::F16 => {
                for (value, bits) in values.iter_mut().zip(halves) {
                    *value = f16_to_f32(bits);
                }
            }
            Self::F32 => bytemuck::cast_slice_mut(values).copy_from_slice(bytes),
        }
    }
}

#[inline(always)]
pub fn bf16_to_f32(bits: u32) -> f32 {
    f32::from_bits(bits << 16)
}

/// Converts f16 to f32 in a form that vectorises. The `half` crate tests a CPU feature for every value.
#[inline(always)]
pub fn f16_to_f32(bits: u32) -> f32 {
    let magnitude = bits & 0x7fff;
    let subnormal = (magnitude as i32 as f32 * (1.0 / 16_777_216.0)).to_bits();
    let rebias = if magnitude >= 0x7c00 { 224 << 23 } else { 112 << 23 };
    let wide = if magnitude < 0x400 { subnormal } else { (magnitude << 13) + rebias };
    f32::from_bits(wide | (bits & 0x8000) << 16)
}
