//! The ceiling that benchmarks measure the engine against.

use std::hint::black_box;
use std::time::Instant;

use gavel_kernels::InstructionSet;

use super::lanes::{LANES, Line, vectorize};

/// Floating-point operations a second when every thread does nothing but independent FMAs in registers.
pub fn fma_peak(set: InstructionSet) -> f64 {
    const ROUNDS: usize = 20_000_000;
    let rates = rayon::broadcast(|_| {
        let started = Instant::now();
        let operations = vectorize!(set, |lanes| {
            let factor = black_box(1e-9);
            let x = lanes.load(&black_box(Line([1.0; LANES])));
            let mut sums = black_box([x; 12]);
            for _ in 0..ROUNDS {
                for sum in &mut sums[..lanes.tile_rows()] {
                    *sum = lanes.mul_add(factor, x, *sum);
                }
            }
            black_box(sums);
            2 * LANES * lanes.tile_rows() * ROUNDS
        });
        operations as f64 / started.elapsed().as_secs_f64()
    });
    rates.iter().sum()
}
