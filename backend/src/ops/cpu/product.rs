//! The inner kernel of attention: a few rows of scalars times a column of lines.

use pulp::Simd;

use super::lanes::{Lanes, Line};

/// A matrix whose element `(row, k)` is `values[row · row_stride + k · depth_stride]`.
#[derive(Clone, Copy)]
pub struct Factors<'a> {
    pub values: &'a [f32],
    pub row_stride: usize,
    pub depth_stride: usize,
}

/// `sums[row] += Σₖ factors(row, k) · lines[k]`, each a single chain in the order of `k`.
#[inline(always)]
pub fn accumulate<S: Simd, const N: usize>(
    lanes: Lanes<S, N>,
    factors: Factors,
    lines: &[Line],
    sums: &mut [Line],
) {
    let mut row = 0;
    while row < sums.len() {
        let factors = Factors { values: &factors.values[row * factors.row_stride..], ..factors };
        let sums = &mut sums[row..];
        row += match sums.len() {
            12.. if lanes.tile_rows() == 12 => tile::<S, N, 12>(lanes, factors, lines, sums),
            6.. => tile::<S, N, 6>(lanes, factors, lines, sums),
            5 => tile::<S, N, 5>(lanes, factors, lines, sums),
            4 => tile::<S, N, 4>(lanes, factors, lines, sums),
            3 => tile::<S, N, 3>(lanes, factors, lines, sums),
            2 => tile::<S, N, 2>(lanes, factors, lines, sums),
            _ => tile::<S, N, 1>(lanes, factors, lines, sums),
        };
    }
}

/// Does the first `ROWS` sums in registers, and returns `ROWS`.
#[inline(always)]
fn tile<S: Simd, const N: usize, const ROWS: usize>(
    lanes: Lanes<S, N>,
    Factors { values, row_stride, depth_stride }: Factors,
    lines: &[Line],
    sums: &mut [Line],
) -> usize {
    let Some(last) = lines.len().checked_sub(1) else { return ROWS };
    assert!((ROWS - 1) * row_stride + last * depth_stride < values.len());
    let mut registers = [lanes.load(&Line::ZERO); ROWS];
    for (register, sum) in registers.iter_mut().zip(&sums[..ROWS]) {
        *register = lanes.load(sum);
    }
    for (k, line) in lines.iter().enumerate() {
        let line = lanes.load(line);
        for (row, register) in registers.iter_mut().enumerate() {
            // SAFETY: the largest index is checked above; a check here would halve the speed.
            let factor = unsafe { *values.get_unchecked(row * row_stride + k * depth_stride) };
            *register = lanes.mul_add(factor, line, *register);
        }
    }
    for (sum, register) in sums[..ROWS].iter_mut().zip(registers) {
        *sum = lanes.store(register);
    }
    ROWS
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sums_with<S: Simd, const N: usize>(lanes: Lanes<S, N>, rows: usize) -> Vec<[f32; 16]> {
        let values: Vec<_> = (0..3 * rows).map(|value| value as f32).collect();
        let lines = [1.0, 10.0, 100.0].map(|scale| Line(std::array::from_fn(|lane| scale * lane as f32)));
        let mut sums = vec![Line([0.5; 16]); rows];
        accumulate(lanes, Factors { values: &values, row_stride: 3, depth_stride: 1 }, &lines, &mut sums);
        sums.iter().map(|line| line.0).collect()
    }

    /// A test machine has one instruction set, so the others' register widths are emulated.
    #[test]
    fn every_register_width_gives_the_same_sums() {
        for rows in 1..30 {
            let row = |row: usize| std::array::from_fn(|lane| 0.5 + (lane * (333 * row + 210)) as f32);
            let expected: Vec<[f32; 16]> = (0..rows).map(row).collect();
            assert_eq!(sums_with(Lanes::<_, 1>(pulp::Scalar512b), rows), expected);
            assert_eq!(sums_with(Lanes::<_, 4>(pulp::Scalar128b), rows), expected);
            assert_eq!(sums_with(Lanes::<_, 16>(pulp::Scalar), rows), expected);
        }
    }
}
