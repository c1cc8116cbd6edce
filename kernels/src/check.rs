//! A self-test that runs at every start, since a user's CPU may be the first on which a kernel runs.

use std::sync::{Mutex, PoisonError};

use crate::encoding::{Encoding, Float, Line, PANEL_ROWS};
use crate::fp8;
use crate::inputs::Inputs;
use crate::instruction_set::InstructionSet;
use crate::packed::{Packed, Shape};
use crate::product::{Outputs, Sink, multiply_with};
use crate::tiles::{Kernel, TILE_TOKENS};

/// These sizes fill neither a strip nor a block evenly.
const HEIGHT: usize = 70;
const WIDTH: usize = 300;

struct Table {
    values: Mutex<Vec<f32>>,
    height: usize,
}

/// Packs and multiplies a small matrix in `set` and in the portable form, and describes the first difference.
pub fn compare_with_portable(set: InstructionSet, encoding: Encoding) -> Result<(), String> {
    let shape = Shape { height: HEIGHT, width: WIDTH, encoding };
    let values: Vec<f32> = (0..2 * TILE_TOKENS * WIDTH).map(|index| small_number(3 * index + 1)).collect();
    let own = small_weights(set, shape);
    let portable = small_weights(InstructionSet::PORTABLE, shape);
    // Each count of tokens in a tile is a loop of its own.
    for tokens in TILE_TOKENS + 1..=2 * TILE_TOKENS {
        let inputs = Inputs { values: &values, stride: WIDTH, tokens };
        let product = |set, lines| product(set, Kernel::of(set, encoding), inputs, Packed::new(shape, lines));
        let mut pairs =
            product(set, &own).into_iter().zip(product(InstructionSet::PORTABLE, &portable)).enumerate();
        if let Some((index, (got, wanted))) = pairs.find(|(_, (got, wanted))| got != wanted) {
            let (token, row) = (index / HEIGHT, index % HEIGHT);
            return Err(format!("output {row} of token {token} of {tokens} is {got}, not {wanted}"));
        }
    }
    Ok(())
}

/// Computes a whole product, with a row for each token.
pub(crate) fn product(set: InstructionSet, kernel: Kernel, inputs: Inputs, weights: Packed) -> Vec<f32> {
    let height = weights.shape().height;
    let table = Table { values: Mutex::new(vec![f32::NAN; inputs.tokens * height]), height };
    multiply_with(set, kernel, inputs, [weights], &table);
    table.values.into_inner().unwrap_or_else(PoisonError::into_inner)
}

impl Sink<1> for Table {
    fn take(&self, Outputs { tokens, columns, values: [values], stride }: Outputs<1>) {
        let mut all = self.values.lock().unwrap_or_else(PoisonError::into_inner);
        for (token, row) in tokens.zip(values.chunks_exact(stride)) {
            all[token * self.height..][columns.clone()].copy_from_slice(&row[..columns.len()]);
        }
    }
}

fn small_weights(set: InstructionSet, shape: Shape) -> Vec<Line> {
    let weights = (0..HEIGHT * WIDTH).map(small_number);
    let source = match shape.encoding {
        Encoding::Exact(float) => float,
        Encoding::Int16 | Encoding::Int8 => Float::F32,
        Encoding::Fp8 => {
            let codes = weights.map(fp8::encode).collect();
            let scales =
                (0..HEIGHT * WIDTH.div_ceil(fp8::BLOCK)).map(|index| (1 + index % 2) as f32).collect();
            return pack_fp8(shape, &fp8::Rows { width: WIDTH, codes, scales });
        }
    };
    pack(set, shape, source, &weights.flat_map(|weight| store(source, weight)).collect::<Vec<_>>())
}

pub(crate) fn pack_fp8(shape: Shape, rows: &fp8::Rows) -> Vec<Line> {
    let mut lines = vec![[0; PANEL_ROWS]; shape.panel_count() * shape.panel_lines()];
    shape.pack_fp8(rows, &mut lines);
    lines
}

/// Packs a whole matrix in memory.
pub(crate) fn pack(set: InstructionSet, shape: Shape, source: Float, rows: &[u8]) -> Vec<Line> {
    let mut lines = vec![[0; PANEL_ROWS]; shape.panel_count() * shape.panel_lines()];
    let panel_bytes = PANEL_ROWS * shape.width * source.bytes();
    for (panel, rows) in lines.chunks_exact_mut(shape.panel_lines()).zip(rows.chunks(panel_bytes)) {
        shape.pack_panel(set, source, rows, panel);
    }
    lines
}

/// Gives a whole number from -128 to 128, other than 0. Sums of their products are exact in f32, fused or
/// not.
fn small_number(index: usize) -> f32 {
    let hash = (index as u32).wrapping_mul(2_654_435_761).rotate_left(13).wrapping_mul(2_246_822_519) >> 24;
    let magnitude = (hash / 2 + 1) as f32;
    if hash.is_multiple_of(2) { magnitude } else { -magnitude }
}

/// The bytes of a [`small_number`], which every type holds exactly.
fn store(float: Float, value: f32) -> Vec<u8> {
    let bits = value.to_bits();
    let narrow = match float {
        Float::F32 => bits,
        Float::Bf16 => bits >> 16,
        Float::F16 => (bits >> 16 & 0x8000) | (((bits & 0x7fff_ffff) - (112 << 23)) >> 13),
    };
    narrow.to_le_bytes()[..float.bytes()].to_vec()
}
