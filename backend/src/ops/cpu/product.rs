//! The inner kernel of attention: a few rows of scalars times one or two columns of lines.

use pulp::Simd;

use super::lanes::{Lanes, Line};

/// A matrix whose element `(row, k)` is `values[row · row_stride + k · depth_stride]`.
#[derive(Clone, Copy)]
pub struct Factors<'a> {
    pub values: &'a [f32],
    pub row_stride: usize,
    pub depth_stride: usize,
}

/// `sums[row] += Σₖ factors(row, k) · lines[k]` in each column, each a single chain in the order of `k`.
#[inline(always)]
pub fn accumulate<S: Simd, const N: usize, const COLUMNS: usize>(
    lanes: Lanes<S, N>,
    factors: Factors,
    lines: [&[Line]; COLUMNS],
    mut sums: [&mut [Line]; COLUMNS],
) {
    let height = sums[0].len();
    let sums = &mut sums;
    let mut row = 0;
    while row < height {
        row += match height - row {
            12.. if lanes.tile_rows() == 12 => tile::<S, N, 12, COLUMNS>(lanes, factors, lines, sums, row),
            6.. => tile::<S, N, 6, COLUMNS>(lanes, factors, lines, sums, row),
            5 => tile::<S, N, 5, COLUMNS>(lanes, factors, lines, sums, row),
            4 => tile::<S, N, 4, COLUMNS>(lanes, factors, lines, sums, row),
            3 => tile::<S, N, 3, COLUMNS>(lanes, factors, lines, sums, row),
            2 => tile::<S, N, 2, COLUMNS>(lanes, factors, lines, sums, row),
            _ => tile::<S, N, 1, COLUMNS>(lanes, factors, lines, sums, row),
        };
    }
}

/// Does `ROWS` sums of each column in registers, and returns `ROWS`.
#[allow(clippy::needless_range_loop)]
#[inline(always)]
fn tile<S: Simd, const N: usize, const ROWS: usize, const COLUMNS: usize>(
    lanes: Lanes<S, N>,
    Factors { values, row_stride, depth_stride }: Factors,
    lines: [&[Line]; COLUMNS],
    sums: &mut [&mut [Line]; COLUMNS],
    first_row: usize,
) -> usize {
    let depth = lines[0].len();
    let Some(last) = depth.checked_sub(1) else { return ROWS };
    let values = &values[first_row * row_stride..];
    assert!((ROWS - 1) * row_stride + last * depth_stride < values.len());
    assert!(lines.iter().all(|column| column.len() == depth));
    let zeros = [lanes.load(&Line::ZERO); COLUMNS];
    let mut registers = [zeros; ROWS];
    for column in 0..COLUMNS {
        let sums = &sums[column][first_row..][..ROWS];
        for row in 0..ROWS {
            registers[row][column] = lanes.load(&sums[row]);
        }
    }
    for k in 0..depth {
        let mut terms = zeros;
        for column in 0..COLUMNS {
            terms[column] = lanes.load(&lines[column][k]);
        }
        for row in 0..ROWS {
            // SAFETY: the largest index is checked above; a check here would halve the speed.
            let factor = unsafe { *values.get_unchecked(row * row_stride + k * depth_stride) };
            for column in 0..COLUMNS {
                registers[row][column] = lanes.mul_add(factor, terms[column], registers[row][column]);
            }
        }
    }
    for column in 0..COLUMNS {
        let sums = &mut sums[column][first_row..][..ROWS];
        for row in 0..ROWS {
            sums[row] = lanes.store(registers[row][column]);
        }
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
        accumulate(lanes, Factors { values: &values, row_stride: 3, depth_stride: 1 }, [&lines], [&mut sums]);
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
