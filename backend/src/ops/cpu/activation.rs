//! The functions between the two halves of an MLP, and on gates.

use gavel_kernels::InstructionSet;
use pulp::Simd;

use super::lanes::{LANES, Lanes, ROUND, sigmoid, vectorize};
use crate::ops::Activation;

/// Lines that go through the exact GELU side by side. One alone would keep waiting for its last step.
const LINES_AT_ONCE: usize = 2;

/// The registers of so many lines.
type Registers<S, const N: usize> = [[<S as Simd>::f32s; N]; LINES_AT_ONCE];

pub fn activate_in_place(set: InstructionSet, values: &mut [f32], activation: Activation) {
    macro_rules! for_each_value {
        (|$x:ident| $result:expr) => {
            vectorize!(set, |_| for value in values {
                let $x = *value;
                *value = $result;
            })
        };
    }
    match activation {
        Activation::Silu => for_each_value!(|x| x * sigmoid(x)),
        Activation::Sigmoid => for_each_value!(|x| sigmoid(x)),
        Activation::Gelu => for_each_value!(|x| gelu(x)),
        // `max` would drop a NaN.
        Activation::Relu => for_each_value!(|x| if x < 0.0 { 0.0 } else { x }),
        Activation::ExactGelu => vectorize!(set, |lanes| exact_gelu_in_place(lanes, values)),
    }
}

#[inline(always)]
fn gelu(x: f32) -> f32 {
    // 2 · √(2/π), since ½ · (1 + tanh z) is the sigmoid of 2z.
    const SCALE: f32 = std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2;
    x * sigmoid(SCALE * (x + 0.044715 * x * x * x))
}

#[inline(always)]
fn exact_gelu_in_place<S: Simd, const N: usize>(lanes: Lanes<S, N>, values: &mut [f32]) {
    const VALUES_AT_ONCE: usize = LINES_AT_ONCE * LANES;
    let (whole, rest) = values.as_chunks_mut::<VALUES_AT_ONCE>();
    for values in whole {
        *values = bytemuck::cast(exact_gelu(lanes, bytemuck::cast(*values)));
    }
    if !rest.is_empty() {
        let mut padded = [0.0; VALUES_AT_ONCE];
        padded[..rest.len()].copy_from_slice(rest);
        padded = bytemuck::cast(exact_gelu(lanes, bytemuck::cast(padded)));
        rest.copy_from_slice(&padded[..rest.len()]);
    }
}

/// Takes one step in every register. `$x` and the others stand for one register of each operand.
macro_rules! each {
    (|$first:ident $(, $other:ident)*| $step:expr) => {{
        let mut results = $first;
        for line in 0..LINES_AT_ONCE {
            for register in 0..N {
                let $first = $first[line][register];
                $(let $other = $other[line][register];)*
                results[line][register] = $step;
            }
        }
        results
    }};
}

/// Multiplies `x` by the standard normal distribution's share below it, which is found to within 3e-7. It keeps NaN.
///
/// The tail beyond `|x|` is a power of two whose exponent is a polynomial, so there is no division. Both polynomials
/// are minimax fits.
#[inline(always)]
fn exact_gelu<S: Simd, const N: usize>(Lanes(simd): Lanes<S, N>, x: Registers<S, N>) -> Registers<S, N> {
    const LOG2_OF_TAIL: [f32; 7] =
        [-1.0, -1.151_121_9, -0.459_041_48, -0.053_027_764, 7.823_591e-3, -6.893_741e-4, 2.386_595_6e-5];
    #[expect(clippy::approx_constant, reason = "the fit lies near ln 2, and is better than it")]
    const POWER_OF_TWO: [f32; 6] =
        [1.0, 0.693_147, 0.240_222_42, 0.055_507_336, 9.671_509e-3, 1.326_476_1e-3];
    // Here the tail is under 1e-14, and the polynomial still falls.
    const FURTHEST: f32 = 8.0;
    let round = simd.splat_f32s(ROUND);
    let distance = each!(|x| simd.min_f32s(simd.abs_f32s(x), simd.splat_f32s(FURTHEST)));
    let exponent = polynomial(simd, &LOG2_OF_TAIL, distance);
    let rounded = each!(|exponent| simd.add_f32s(exponent, round));
    let fraction = each!(|exponent, rounded| simd.sub_f32s(exponent, simd.sub_f32s(rounded, round)));
    let power = polynomial(simd, &POWER_OF_TWO, fraction);
    each!(|x, rounded, power| {
        // Adding to a float's exponent multiplies it by a power of two.
        let whole = simd.wrapping_dyn_shl_u32s(simd.transmute_u32s_f32s(rounded), simd.splat_u32s(23));
        let tail = simd.transmute_f32s_u32s(simd.add_u32s(simd.transmute_u32s_f32s(power), whole));
        let is_negative = simd.less_than_f32s(x, simd.splat_f32s(0.0));
        simd.mul_f32s(x, simd.select_f32s(is_negative, tail, simd.sub_f32s(simd.splat_f32s(1.0), tail)))
    })
}

/// The coefficients begin with the constant.
#[inline(always)]
fn polynomial<S: Simd, const N: usize, const TERMS: usize>(
    simd: S,
    coefficients: &[f32; TERMS],
    x: Registers<S, N>,
) -> Registers<S, N> {
    let mut sum = [[simd.splat_f32s(coefficients[TERMS - 1]); N]; LINES_AT_ONCE];
    // If it could unroll this loop, the compiler would put the registers one after another again.
    for &coefficient in std::hint::black_box(&coefficients[..TERMS - 1]).iter().rev() {
        sum = each!(|sum, x| simd.mul_add_e_f32s(sum, x, simd.splat_f32s(coefficient)));
    }
    sum
}

#[cfg(test)]
mod tests {
    use candle_core::{Device, Tensor};

    use super::*;

    #[test]
    fn the_exact_gelu_is_accurate_and_keeps_nan_in_every_instruction_set() {
        // The count is odd, so the last values do not fill a line.
        let inputs: Vec<_> = (-1200..=1200).map(|step| step as f32 / 100.0).collect();
        let wide = Tensor::from_iter(inputs.iter().map(|&x| f64::from(x)), &Device::Cpu).unwrap();
        let expected: Vec<f64> = wide.gelu_erf().unwrap().to_vec1().unwrap();
        for set in InstructionSet::available() {
            let mut values = [&inputs[..], &[f32::NAN, 1e30]].concat();
            activate_in_place(set, &mut values, Activation::ExactGelu);
            for ((&x, &got), expected) in inputs.iter().zip(&values).zip(&expected) {
                assert!(
                    (f64::from(got) - expected).abs() <= 4e-7 * f64::from(x.abs()),
                    "{set:?} at {x}: {got}"
                );
            }
            assert!(matches!(values[inputs.len()..], [nan, 1e30] if nan.is_nan()), "{set:?}");
        }
    }
}
