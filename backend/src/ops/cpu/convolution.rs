//! The short causal convolution ahead of the delta rule, following each token's own ancestors.

use candle_core::{Result, Tensor};
use gavel_kernels::InstructionSet;

use super::buffer::{Borrowed, Output, borrow_rows};
use super::lanes::{sigmoid, vectorize};
use super::rowwise::inverse_rms;
use crate::ops::{DeltaShape, Pass, UnitNorms};

pub fn convolve(
    set: InstructionSet,
    pass: &Pass,
    shape: &DeltaShape,
    x: &Tensor,
    taps: &Tensor,
    before: &[Option<Tensor>],
) -> Result<Tensor> {
    let (kernel, width) = taps.dims2()?;
    borrow_rows!(x = x, taps = taps);
    let before = Borrowed::each(before.iter().map(Option::as_ref))?;
    let before = Borrowed::rows_of_each(&before)?;
    let zeros = vec![0.0; width];

    // Each piece's inputs, led by the `kernel - 1` that precede it, and where each token's window starts.
    let mut inputs: Vec<&[f32]> = Vec::new();
    let mut windows: Vec<usize> = Vec::new();
    for (piece, before) in pass.pieces().iter().zip(before) {
        windows.extend((inputs.len()..).take(piece.span.len()));
        match piece.parent.map(|parent| windows[pass.pieces()[parent].span.end - 1]) {
            Some(last_window) => inputs.extend_from_within(last_window + 1..last_window + kernel),
            None => {
                inputs.extend((0..kernel - 1).map(|row| before.map_or(&zeros[..], |before| before.row(row))))
            }
        }
        inputs.extend(piece.span.clone().map(|row| x.row(row)));
    }

    let [key_width, ..] = shape.widths();
    let UnitNorms { query_weight, key_weight, epsilon } = shape.unit_norms();
    Output::padded(windows.len(), width).by_rows(|row, sums| {
        vectorize!(set, |_| {
            for (tap, input) in inputs[windows[row]..][..kernel].iter().enumerate() {
                for ((sum, x), weight) in sums.iter_mut().zip(*input).zip(taps.row(tap)) {
                    *sum += x * weight;
                }
            }
            for sum in sums.iter_mut() {
                *sum *= sigmoid(*sum);
            }
            for (heads, weight) in sums.chunks_mut(key_width).zip([query_weight, key_weight]) {
                for head in heads.chunks_exact_mut(shape.key_size) {
                    let scale = inverse_rms(head, epsilon);
                    for x in head {
                        *x = *x * scale * weight;
                    }
                }
            }
        });
    })
}
