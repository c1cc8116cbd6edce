//! The short causal convolution ahead of the delta rule, following each token's own ancestors.

use candle_core::{Result, Tensor};
use gavel_kernels::InstructionSet;

use super::buffer::{Borrowed, borrow_rows, by_rows};
use super::lanes::{sigmoid, vectorize};
use crate::ops::Pass;

pub fn convolve(
    set: InstructionSet,
    pass: &Pass,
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

    by_rows(windows.len(), width, |row, sums| {
        sums.fill(0.0);
        vectorize!(set, |_| {
            for (tap, input) in inputs[windows[row]..][..kernel].iter().enumerate() {
                for ((sum, x), weight) in sums.iter_mut().zip(*input).zip(taps.row(tap)) {
                    *sum += x * weight;
                }
            }
            for sum in sums.iter_mut() {
                *sum *= sigmoid(*sum);
            }
        });
    })
}
