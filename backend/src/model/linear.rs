//! A matrix and, if it has one, its bias.

use candle_core::{Result, Tensor};

use crate::ops::{Activation, Matrix, Ops, Then};

/// Its inputs must be in the type of activations.
pub struct Linear {
    pub matrix: Matrix,
    /// f32, with a value for each row of the matrix.
    pub bias: Option<Tensor>,
}

impl Linear {
    /// Gives its outputs in f32 if it has a bias, and otherwise in the type of activations.
    pub fn apply(&self, ops: &dyn Ops, x: &Tensor) -> Result<Tensor> {
        match &self.bias {
            Some(bias) => ops.affine(x, &self.matrix, bias, Then::Keep),
            None => ops.linear(x, &self.matrix),
        }
    }

    /// Gives its outputs in f32.
    pub fn wide(&self, ops: &dyn Ops, x: &Tensor) -> Result<Tensor> {
        match &self.bias {
            Some(bias) => ops.affine(x, &self.matrix, bias, Then::Keep),
            None => ops.wide_linear(x, &self.matrix),
        }
    }

    pub fn activated(&self, ops: &dyn Ops, x: &Tensor, activation: Activation) -> Result<Tensor> {
        match &self.bias {
            Some(bias) => ops.affine(x, &self.matrix, bias, Then::Activate(activation)),
            None => ops.activate(&ops.linear(x, &self.matrix)?, activation),
        }
    }

    /// Gives `residual` plus its outputs, in f32. It may overwrite the memory of `residual`.
    pub fn add_to(&self, ops: &dyn Ops, residual: Tensor, x: &Tensor) -> Result<Tensor> {
        match &self.bias {
            Some(bias) => ops.affine(x, &self.matrix, bias, Then::AddTo(&residual)),
            None => ops.add_linear(residual, x, &self.matrix),
        }
    }
}
