//! The few fused operations that every model is written in.
//!
//! [`Plain`] defines each in ordinary candle; the other forms are tested against it. Activations are
//! `[tokens, width]` and may be column ranges of a wider tensor. The residual stream is f32, and so
//! is everything else on the CPU.

#[allow(unsafe_code)]
pub mod cpu;
#[cfg(any(feature = "cuda", test))]
#[allow(unsafe_code)]
pub mod cuda;
mod fault;
mod history;
#[cfg(any(feature = "cuda", test))]
mod noise;
mod pass;
mod plain;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::rc::Rc;

use candle_core::{Device, Result, Tensor};

pub use fault::Fault;
pub use history::{History, KeysAndValues, gather};
pub use pass::{Later, Origin, Pass, Piece, Place, Run};
pub use plain::Plain;

use crate::weights::Stored;

/// What loading a model needs.
pub trait Loading {
    fn device(&self) -> &Device;

    /// Loads `[rows, width]` weights, stacked in order, so that one product does the work of several.
    fn matrix(&self, stack: &[Stored]) -> Result<Matrix>;

    /// Loads weights whose rows are only looked up: embeddings and heads.
    fn table(&self, stored: &Stored) -> Result<Matrix> {
        self.matrix(std::slice::from_ref(stored))
    }
}

pub trait Ops: Loading {
    /// The given rows of a matrix, in f32.
    fn rows(&self, matrix: &Matrix, rows: &[u32]) -> Result<Tensor>;

    /// `x · matrixᵀ`.
    fn linear(&self, x: &Tensor, matrix: &Matrix) -> Result<Tensor>;

    /// The same, in f32 whatever type activations have. What joins the residual stream can be very large.
    fn wide_linear(&self, x: &Tensor, matrix: &Matrix) -> Result<Tensor> {
        self.linear(x, matrix)
    }

    /// `(residual + update) · scale`, in f32.
    fn add(&self, residual: &Tensor, update: &Tensor, scale: f32) -> Result<Tensor>;

    /// `activation(gate) · value`.
    fn gate(&self, gate: &Tensor, value: &Tensor, activation: Activation) -> Result<Tensor>;

    /// Takes each run of `head_size` columns through an RMS norm and then a rotation, where given.
    fn heads(
        &self,
        x: &Tensor,
        head_size: usize,
        norm: Option<&Norm>,
        angles: Option<&Angles>,
    ) -> Result<Tensor>;

    /// Does what all layers of a pass share, such as uploading its trees, once.
    fn prepare(&self, pass: Rc<Pass>) -> Result<Box<dyn Mixers>>;
}

/// The ops in which tokens see each other, for the one pass that they were prepared for.
pub trait Mixers {
    /// Attention of the tokens in `span` over their pieces' ancestors. `queries` are of the whole pass.
    fn attention(
        &self,
        shape: &AttentionShape,
        queries: &Tensor,
        history: &History,
        span: Range<usize>,
    ) -> Result<Tensor>;

    /// SiLU of a causal convolution of each column with `taps`, f32 `[kernel, width]`, oldest first.
    ///
    /// `before` is by piece: the `kernel - 1` inputs ahead of a piece that resumes an earlier pass.
    fn convolve(&self, x: &Tensor, taps: &Tensor, before: &[Option<Tensor>]) -> Result<Tensor>;

    /// The gated delta rule, each piece starting from the state at its parent's end.
    ///
    /// States are f32 `[value heads, key size, value size]`, by piece: `before` for those that resume an
    /// earlier pass, and the result for those marked [`Later::Resume`].
    fn delta_rule(
        &self,
        rule: &DeltaRule,
        inputs: &DeltaInputs,
        before: &[Option<Tensor>],
    ) -> Result<(Tensor, Vec<Option<Tensor>>)>;
}

/// Weights in the form that the ops which loaded them multiply best.
pub enum Matrix {
    Dense(Tensor),
    /// One matrix, or several if it is FP8 only in part.
    Packed(Vec<cpu::Packed>),
    #[cfg(any(feature = "cuda", test))]
    Compressed(cuda::Compressed),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Silu,
    /// The tanh approximation.
    Gelu,
    Sigmoid,
}

#[derive(Clone, Debug)]
pub struct Norm {
    /// f32 `[head size]`.
    pub weight: Tensor,
    pub epsilon: f32,
}

/// f32 `[tokens, pairs]`. Column `i` of a head turns with column `pairs + i`; later columns stay.
#[derive(Clone, Debug)]
pub struct Angles {
    pub cos: Tensor,
    pub sin: Tensor,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AttentionShape {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub scale: f32,
    /// How many positions back a token sees, its own included.
    pub window: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaShape {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_size: usize,
    pub value_size: usize,
}

/// A head's state decays by `exp(-rate · softplus(a + bias))` a token. Both are f32 `[value heads]`.
#[derive(Clone, Debug)]
pub struct DeltaRule {
    pub shape: DeltaShape,
    pub rate: Tensor,
    pub bias: Tensor,
}

#[derive(Clone, Debug)]
pub struct DeltaInputs {
    /// Already normalised and scaled, as are the keys.
    pub queries: Tensor,
    pub keys: Tensor,
    pub values: Tensor,
    /// `[tokens, value heads]`; see [`DeltaRule`].
    pub a: Tensor,
    /// `[tokens, value heads]`; its sigmoid is how strongly a token writes.
    pub b: Tensor,
}

impl AttentionShape {
    /// The positions that the token at `position` of `piece` sees.
    pub fn visible(&self, piece: &Piece, position: usize) -> Range<usize> {
        let end = if piece.bidirectional { piece.end() } else { position + 1 };
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))..end
    }
}
