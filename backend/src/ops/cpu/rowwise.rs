//! Ops that treat each token alone: residual sums, gates, norms and rotations.

use std::ops::Range;

use candle_core::{Result, Tensor, bail};
use gavel_kernels::InstructionSet;

use super::activation::activate_in_place;
use super::buffer::{Borrowed, Output, borrow_rows};
use super::lanes::{LANES, sigmoid, vectorize};
use crate::ops::{Activation, Angles, Norm};

/// Keeps a norm's tensors borrowed while its [`NormRows`] are in use.
struct BorrowedNorm<'a> {
    norm: &'a Norm,
    weight: Borrowed<'a>,
    bias: Option<Borrowed<'a>>,
}

#[derive(Clone, Copy)]
struct NormRows<'a> {
    weight: &'a [f32],
    bias: Option<&'a [f32]>,
    epsilon: f32,
    centered: bool,
}

pub fn add(set: InstructionSet, residual: &Tensor, terms: &Tensor, scale: f32) -> Result<Tensor> {
    combine(Output::new, residual, terms, |sums, terms| {
        vectorize!(set, |_| update(sums, terms, move |sum, term| (sum + term) * scale));
    })
}

pub fn gate(set: InstructionSet, gate: &Tensor, value: &Tensor, activation: Activation) -> Result<Tensor> {
    combine(Output::padded, gate, value, |gate, value| gate_in_place(set, gate, value, activation))
}

pub fn activate(set: InstructionSet, x: &Tensor, activation: Activation) -> Result<Tensor> {
    borrow_rows!(x = x);
    Output::padded(x.height, x.width).changed_copy(x, |_, row| activate_in_place(set, row, activation))
}

pub fn gate_in_place(set: InstructionSet, gates: &mut [f32], values: &[f32], activation: Activation) {
    activate_in_place(set, gates, activation);
    vectorize!(set, |_| update(gates, values, |open, value| open * value));
}

pub fn sum_rows(set: InstructionSet, x: &Tensor, spans: &[Range<usize>]) -> Result<Tensor> {
    borrow_rows!(x = x);
    Output::new(spans.len(), x.width).by_rows(|index, sums| {
        vectorize!(set, |_| {
            for row in spans[index].clone() {
                update(sums, x.row(row), |sum, term| sum + term);
            }
        });
    })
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
    let norm = norm.map(BorrowedNorm::new).transpose()?;
    let norm = norm.as_ref().map(BorrowedNorm::rows).transpose()?;
    let angles = Borrowed::each(angles.iter().flat_map(|angles| [Some(&angles.cos), Some(&angles.sin)]))?;
    let angles = Borrowed::rows_of_each(&angles)?;
    Output::padded(height, width).changed_copy(x, |row, values| {
        vectorize!(set, |_| {
            for head in values.chunks_exact_mut(head_size) {
                if let Some(norm) = norm {
                    norm.apply(head);
                }
                if let [Some(cos), Some(sin)] = angles[..] {
                    rotate(head, cos.row(row), sin.row(row));
                }
            }
        });
    })
}

pub fn gated_norm(set: InstructionSet, x: &Tensor, norm: &Norm, gate: &Tensor) -> Result<Tensor> {
    let norm = BorrowedNorm::new(norm)?;
    let norm = norm.rows()?;
    combine(Output::padded, x, gate, |values, gates| {
        vectorize!(set, |_| {
            for head in values.chunks_exact_mut(norm.weight.len()) {
                norm.apply(head);
            }
            update(
                values,
                gates,
                #[inline(always)]
                |value, x| x * sigmoid(x) * value,
            );
        });
    })
}

/// `change` gets a copy of each row of `left`, and that row of `right`.
fn combine(
    output: fn(usize, usize) -> Output,
    left: &Tensor,
    right: &Tensor,
    change: impl Fn(&mut [f32], &[f32]) + Sync,
) -> Result<Tensor> {
    let (height, width) = left.dims2()?;
    if left.shape() != right.shape() {
        bail!("cannot combine {:?} with {:?}", left.shape(), right.shape());
    }
    borrow_rows!(left = left, right = right);
    output(height, width).changed_copy(left, |row, values| change(values, right.row(row)))
}

/// It goes a line at a time, since a product hands over as little as one line.
#[inline(always)]
pub fn update(values: &mut [f32], others: &[f32], f: impl Fn(f32, f32) -> f32) {
    let (other_lines, other_rest) = others[..values.len()].as_chunks::<LANES>();
    let (lines, rest) = values.as_chunks_mut::<LANES>();
    for (line, other) in lines.iter_mut().zip(other_lines) {
        let (mut own, other) = (*line, *other);
        for lane in 0..LANES {
            own[lane] = f(own[lane], other[lane]);
        }
        *line = own;
        // This keeps the compiler vectorising across lanes; across lines it would need gathers.
        std::hint::black_box(());
    }
    for (value, &other) in rest.iter_mut().zip(other_rest) {
        *value = f(*value, other);
    }
}

impl<'a> BorrowedNorm<'a> {
    fn new(norm: &'a Norm) -> Result<Self> {
        let bias = norm.bias.as_ref().map(Borrowed::new).transpose()?;
        Ok(Self { norm, weight: Borrowed::new(&norm.weight)?, bias })
    }

    fn rows(&self) -> Result<NormRows<'_>> {
        let Norm { epsilon, centered, .. } = *self.norm;
        let bias = self.bias.as_ref().map(Borrowed::rows).transpose()?.map(|bias| bias.row(0));
        Ok(NormRows { weight: self.weight.rows()?.row(0), bias, epsilon, centered })
    }
}

impl NormRows<'_> {
    #[inline(always)]
    fn apply(self, head: &mut [f32]) {
        if self.centered {
            let mean = sum_of(head, |x| x) / head.len() as f32;
            for x in head.iter_mut() {
                *x -= mean;
            }
        }
        let scale = inverse_rms(head, self.epsilon);
        for (x, weight) in head.iter_mut().zip(self.weight) {
            *x = *x * scale * weight;
        }
        for (x, bias) in head.iter_mut().zip(self.bias.unwrap_or_default()) {
            *x += bias;
        }
    }
}

#[inline(always)]
pub fn inverse_rms(head: &[f32], epsilon: f32) -> f32 {
    (sum_of(head, |x| x * x) / head.len() as f32 + epsilon).sqrt().recip()
}

#[inline(always)]
fn sum_of(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    let (lines, rest) = values.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for line in lines {
        for lane in 0..LANES {
            sums[lane] += term(line[lane]);
        }
    }
    sums.iter().sum::<f32>() + rest.iter().map(|&x| term(x)).sum::<f32>()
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
