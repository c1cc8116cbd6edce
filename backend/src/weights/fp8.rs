//! Reads rows as FP8, from a tensor that is stored so or from floats.
//!
//! Every form comes out with one scale for each row and block of columns, so rows can be sliced and stacked freely.

use std::ops::Range;
use std::sync::OnceLock;

use candle_core::{Result, bail};
use gavel_kernels::fp8::{self, BLOCK, Rows};
use gavel_kernels::largest_magnitude;

use super::raw::Raw;

/// Where a tensor's scales come from.
#[derive(Debug)]
pub enum Scales {
    /// The scales are a stored tensor, each row of which serves `rows_each` rows. If it has one column, that
    /// serves all blocks.
    Stored { tensor: Raw, rows_each: usize },
    /// The tensor holds floats, and is quantised as it is read. For each band of [`BLOCK`] rows, this caches
    /// the factors that turn its blocks into codes.
    AtLoad(Vec<OnceLock<Vec<f32>>>),
}

impl Scales {
    /// Describes a stored tensor of scales. It gives `None` if the tensor's `shape` fits no published format
    /// for a matrix of this height and width.
    pub fn stored(tensor: Raw, shape: &[usize], [height, width]: [usize; 2]) -> Option<Self> {
        let rows_each = match *shape {
            [] | [1] | [1, 1] => height,
            [rows, 1] if rows == height => 1,
            [rows, columns] if rows == height.div_ceil(BLOCK) && columns == width.div_ceil(BLOCK) => BLOCK,
            _ => return None,
        };
        Some(Self::Stored { tensor, rows_each })
    }

    pub fn at_load(height: usize) -> Self {
        Self::AtLoad(vec![OnceLock::new(); height.div_ceil(BLOCK)])
    }

    pub fn read(&self, weights: &Raw, rows: Range<usize>) -> Result<Rows> {
        match self {
            Self::Stored { tensor, rows_each } => read_stored(weights, rows, tensor, *rows_each),
            Self::AtLoad(bands) => quantize(weights, rows, bands),
        }
    }
}

fn read_stored(weights: &Raw, rows: Range<usize>, tensor: &Raw, rows_each: usize) -> Result<Rows> {
    let codes = weights.bytes(rows.clone())?;
    // Unlike `any`, a count has no early exit and so vectorises.
    if codes.iter().filter(|&&code| fp8::is_nan(code)).count() > 0 {
        bail!(
            "`{}` holds an FP8 code that is not a number; copy or download the checkpoint again",
            weights.name
        );
    }
    let first = rows.start / rows_each;
    let stored = tensor.floats(first..rows.end.div_ceil(rows_each))?;
    let mut scales = Vec::new();
    for row in rows {
        let of_row = &stored[(row / rows_each - first) * tensor.width..][..tensor.width];
        scales.extend(of_row.iter().cycle().take(weights.width.div_ceil(BLOCK)));
    }
    Ok(Rows { width: weights.width, codes, scales })
}

/// This follows `Fp8Quantize` in transformers' finegrained_fp8.py, which has no smaller blocks at a matrix's edges.
fn quantize(weights: &Raw, rows: Range<usize>, bands: &[OnceLock<Vec<f32>>]) -> Result<Rows> {
    let width = weights.width;
    let values = weights.floats(rows.clone())?;
    let mut quantized = Rows { width, codes: Vec::with_capacity(values.len()), scales: Vec::new() };
    for (row, values) in rows.zip(values.chunks(width)) {
        let band = &bands[row / BLOCK];
        let factors = match band.get() {
            Some(factors) => factors,
            None => {
                let found = factors_of_band(weights, row / BLOCK)?;
                band.get_or_init(|| found)
            }
        };
        for (values, factor) in values.chunks(BLOCK).zip(factors) {
            quantized.codes.extend(values.iter().map(|value| fp8::encode(value * factor)));
            quantized.scales.push(factor.recip());
        }
    }
    Ok(quantized)
}

/// Computes the factor of each block in a band. A weight that is not finite makes its block's scale so too,
/// so that the warm-up notices the fault.
fn factors_of_band(weights: &Raw, band: usize) -> Result<Vec<f32>> {
    let mut largest = vec![0.0; weights.width.div_ceil(BLOCK)];
    for row in weights.floats(band * BLOCK..weights.height.min((band + 1) * BLOCK))?.chunks(weights.width) {
        for (largest, values) in largest.iter_mut().zip(row.chunks(BLOCK)) {
            *largest = largest_magnitude(&[*largest, largest_magnitude(values)]);
        }
    }
    // torch divides a number by a tensor in these two steps, and the last bit decides ties.
    let factor = |largest: f32| if largest == 0.0 { 1.0 } else { largest.recip() * fp8::LARGEST };
    Ok(largest.into_iter().map(factor).collect())
}
