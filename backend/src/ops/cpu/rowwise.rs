//! Ops that treat each token alone: residual sums, gates, norms and rotations.

use candle_core::{Result, Tensor, bail};
use gavel_kernels::InstructionSet;

use super::buffer::{Borrowed, borrow_rows, by_rows};
use super::lanes::{LANES, sigmoid, vectorize};
use crate::ops::{Activation, Angles, Norm};

pub fn add(set: InstructionSet, residual: &Tensor, update: &Tensor, scale: f32) -> Result<Tensor> {
    combine(set, residual, update, move |residual, update| (residual + update) * scale)
}

pub fn gate(set: InstructionSet, gate: &Tensor, value: &Tensor, activation: Activation) -> Result<Tensor> {
    // 2 · √(2/π), since ½ · (1 + tanh z) is the sigmoid of 2z.
    const GELU: f32 = std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2;
    match activation {
        Activation::Silu => combine(
            set,
            gate,
            value,
            #[inline(always)]
            |x, value| x * sigmoid(x) * value,
        ),
        Activation::Sigmoid => combine(
            set,
            gate,
            value,
            #[inline(always)]
            |x, value| sigmoid(x) * value,
        ),
        Activation::Gelu => combine(
            set,
            gate,
            value,
            #[inline(always)]
            |x, value| x * sigmoid(GELU * (x + 0.044715 * x * x * x)) * value,
        ),
    }
}

pub fn heads(
    set: InstructionSet,
    x: &Tensor,
    head_size: usize,
    norm: Option<&Norm>,
    angles: Option<&Angles>,
) -> Result<Tensor> {
    let (height, width) = x.dims2()?;
    borrow_rows!(x = x);
    let given = Borrowed::each([norm.map(|n| &n.weight), angles.map(|a| &a.cos), angles.map(|a| &a.sin)])?;
    let given = Borrowed::rows_of_each(&given)?;
    let norm = given[0].zip(norm.map(|norm| norm.epsilon));
    let angles = given[1].zip(given[2]);
    by_rows(height, width, |row, values| {
        values.copy_from_slice(x.row(row));
        vectorize!(set, |_| {
            for head in values.chunks_exact_mut(head_size) {
                if let Some((weight, epsilon)) = norm {
                    normalize(head, weight.row(0), epsilon);
                }
                if let Some((cos, sin)) = angles {
                    rotate(head, cos.row(row), sin.row(row));
                }
            }
        });
    })
}

fn combine(
    set: InstructionSet,
    left: &Tensor,
    right: &Tensor,
    f: impl Fn(f32, f32) -> f32 + Sync,
) -> Result<Tensor> {
    let (height, width) = left.dims2()?;
    if left.shape() != right.shape() {
        bail!("cannot combine {:?} with {:?}", left.shape(), right.shape());
    }
    borrow_rows!(left = left, right = right);
    by_rows(height, width, |row, values| {
        vectorize!(set, |_| {
            for ((value, &left), &right) in values.iter_mut().zip(left.row(row)).zip(right.row(row)) {
                *value = f(left, right);
            }
        });
    })
}

#[inline(always)]
fn normalize(head: &mut [f32], weight: &[f32], epsilon: f32) {
    let (lines, rest) = head.as_chunks::<LANES>();
    let mut squares = [0.0; LANES];
    for line in lines {
        for lane in 0..LANES {
            squares[lane] += line[lane] * line[lane];
        }
    }
    let total = squares.iter().sum::<f32>() + rest.iter().map(|x| x * x).sum::<f32>();
    let scale = (total / head.len() as f32 + epsilon).sqrt().recip();
    for (x, weight) in head.iter_mut().zip(weight) {
        *x = *x * scale * weight;
    }
}

#[inline(always)]
fn rotate(head: &mut [f32], cos: &[f32], sin: &[f32]) {
    let (first, second) = head.split_at_mut(cos.len());
    for ((x, y), (cos, sin)) in first.iter_mut().zip(second).zip(cos.iter().zip(sin)) {
        let turned = *x * cos - *y * sin;
        *y = *y * cos + *x * sin;
        *x = turned;
    }
}
