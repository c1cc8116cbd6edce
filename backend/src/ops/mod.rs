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
mod profile;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::rc::Rc;

use candle_core::{DType, Device, Result, Tensor};

pub use fault::{Fault, Shortage, synchronize};
pub use history::{History, KeysAndValues, gather};
pub use pass::{Later, Origin, Pass, Piece, Place, Run};
pub use plain::Plain;
pub use profile::{Clock, HostClock, Profiler};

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

    /// Loads the two halves of a matrix for [`Ops::gated_linear`].
    fn gated_matrix(&self, gate: &Stored, value: &Stored) -> Result<Matrix> {
        self.matrix(&[gate.clone(), value.clone()])
    }

    /// Prepares the matrix that multiplies the result of [`Ops::gated_linear`].
    fn after_gate(&self, matrix: Matrix) -> Matrix {
        matrix
    }
}

/// An op with a body here is defined by it. A device may do the same in fewer sweeps of memory.
pub trait Ops: Loading {
    /// The given rows of a matrix, in f32.
    fn rows(&self, matrix: &Matrix, rows: &[u32]) -> Result<Tensor>;

    /// `x` in the type of activations, which is what products and attention take.
    fn as_activations(&self, x: &Tensor) -> Result<Tensor> {
        Ok(x.clone())
    }

    /// `x · matrixᵀ`.
    fn linear(&self, x: &Tensor, matrix: &Matrix) -> Result<Tensor>;

    /// The same, in f32 whatever type activations have. What joins the residual stream can be very large.
    fn wide_linear(&self, x: &Tensor, matrix: &Matrix) -> Result<Tensor> {
        self.linear(x, matrix)
    }

    /// `residual + x · matrixᵀ`, in f32. It may overwrite the memory of `residual`.
    fn add_linear(&self, residual: Tensor, x: &Tensor, matrix: &Matrix) -> Result<Tensor> {
        self.add(&residual, &self.wide_linear(x, matrix)?, 1.0)
    }

    /// The [gate](Self::gate) of the two halves of `x · matrixᵀ`. A device may scale it to stay in range, so only a
    /// matrix from [`Loading::after_gate`] may multiply it.
    fn gated_linear(&self, x: &Tensor, matrix: &Matrix, activation: Activation) -> Result<Tensor> {
        let both = self.linear(x, matrix)?;
        let width = both.dim(1)? / 2;
        self.gate(&both.narrow(1, 0, width)?, &both.narrow(1, width, width)?, activation)
    }

    /// `x · matrixᵀ + bias`, and then one more step. `bias` is f32 `[outputs]`.
    fn affine(&self, x: &Tensor, matrix: &Matrix, bias: &Tensor, then: Then) -> Result<Tensor> {
        affine_in_steps(self, x, matrix, bias, then)
    }

    /// `(residual + update) · scale`, in f32.
    fn add(&self, residual: &Tensor, update: &Tensor, scale: f32) -> Result<Tensor>;

    /// `activation(x)`.
    fn activate(&self, x: &Tensor, activation: Activation) -> Result<Tensor>;

    /// `activation(gate) · value`.
    fn gate(&self, gate: &Tensor, value: &Tensor, activation: Activation) -> Result<Tensor>;

    /// Takes each run of `head_size` columns through a norm and then a rotation, where given.
    fn heads(
        &self,
        x: &Tensor,
        head_size: usize,
        norm: Option<&Norm>,
        angles: Option<&Angles>,
    ) -> Result<Tensor>;

    /// `silu(gate)` times the norm of each head of `x`.
    fn gated_norm(&self, x: &Tensor, norm: &Norm, gate: &Tensor) -> Result<Tensor> {
        self.gate(gate, &self.heads(x, norm.weight.elem_count(), Some(norm), None)?, Activation::Silu)
    }

    /// The sum of each span of the rows of `x`, as f32 `[spans, width]`. No span is empty.
    fn sum_rows(&self, x: &Tensor, spans: &[Range<usize>]) -> Result<Tensor> {
        let x = x.to_dtype(DType::F32)?;
        let sum = |span: &Range<usize>| x.narrow(0, span.start, span.len())?.sum_keepdim(0);
        Tensor::cat(&spans.iter().map(sum).collect::<Result<Vec<_>>>()?, 0)
    }

    /// Does what all layers of a pass share, such as uploading its trees, once.
    fn prepare(&self, pass: Rc<Pass>) -> Result<Box<dyn Mixers>>;
}

/// Defines [`Ops::affine`].
fn affine_in_steps(
    ops: &(impl Ops + ?Sized),
    x: &Tensor,
    matrix: &Matrix,
    bias: &Tensor,
    then: Then,
) -> Result<Tensor> {
    let product = ops.wide_linear(x, matrix)?;
    let biased = ops.add(&product, &bias.broadcast_as(product.shape())?, 1.0)?;
    match then {
        Then::Keep => Ok(biased),
        Then::Activate(activation) => ops.activate(&biased, activation),
        Then::AddTo(residual) => ops.add(residual, &biased, 1.0),
    }
}

/// The ops in which tokens see each other, for the one pass that they were prepared for.
pub trait Mixers {
    /// Attention of the tokens in `span` over their pieces' ancestors. `queries` begin with the pass's first token.
    fn attention(
        &self,
        shape: &AttentionShape,
        queries: &Tensor,
        history: &History,
        span: Range<usize>,
    ) -> Result<Tensor>;

    /// The delta rule's queries, keys and values, side by side. They are the SiLU of a causal convolution of each
    /// column with `taps`, f32 `[kernel, width]` and oldest first, and then [`DeltaShape::unit_norms`].
    ///
    /// `before` is by piece: the `kernel - 1` inputs ahead of a piece that resumes an earlier pass.
    fn convolve(
        &self,
        shape: &DeltaShape,
        x: &Tensor,
        taps: &Tensor,
        before: &[Option<Tensor>],
    ) -> Result<Tensor>;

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
    /// One matrix, the two halves of a gated one, or several if it is FP8 only in part.
    Packed(Vec<cpu::Packed>),
    #[cfg(any(feature = "cuda", test))]
    Compressed(cuda::Compressed),
    /// Its products undo the scale that the CUDA ops give a gate's output.
    #[cfg(any(feature = "cuda", test))]
    AfterGate(Box<Matrix>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Silu,
    /// The tanh approximation.
    Gelu,
    Sigmoid,
    /// With the error function.
    ExactGelu,
    Relu,
}

/// What becomes of the result of [`Ops::affine`].
#[derive(Clone, Copy)]
pub enum Then<'a> {
    /// It is given as it is, in f32.
    Keep,
    /// It is activated, and given in the type of activations.
    Activate(Activation),
    /// It is added to this, in f32.
    AddTo(&'a Tensor),
}

/// An RMS norm, or a layer norm if it is `centered`.
#[derive(Clone, Debug)]
pub struct Norm {
    /// f32 `[head size]`, as is the bias.
    pub weight: Tensor,
    pub bias: Option<Tensor>,
    pub epsilon: f32,
    /// Whether the mean is taken away first.
    pub centered: bool,
}

/// The RMS norms of the delta rule's queries and keys. Each has one weight for all its columns.
#[derive(Clone, Copy, Debug)]
pub struct UnitNorms {
    pub query_weight: f32,
    pub key_weight: f32,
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
    /// A token sees only the positions that are less than this far from its own, on either side.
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

impl Activation {
    pub const ALL: [Self; 5] = [Self::Silu, Self::Gelu, Self::Sigmoid, Self::ExactGelu, Self::Relu];
}

impl Norm {
    pub fn rms(weight: Tensor, epsilon: f32) -> Self {
        Self { weight, bias: None, epsilon, centered: false }
    }
}

impl AttentionShape {
    /// The positions that the token at `position` of `piece` sees.
    pub fn visible(&self, piece: &Piece, position: usize) -> Range<usize> {
        let end = if piece.bidirectional { piece.end() } else { position + 1 };
        let window = self.window.unwrap_or(usize::MAX);
        (position + 1).saturating_sub(window)..end.min(position.saturating_add(window))
    }
}

impl DeltaShape {
    /// Of a token's queries, its keys and its values.
    pub fn widths(&self) -> [usize; 3] {
        let keys = self.key_heads * self.key_size;
        [keys, keys, self.value_heads * self.value_size]
    }

    /// A unit vector is an RMS norm's result over √size, and queries are divided by √size once more.
    pub fn unit_norms(&self) -> UnitNorms {
        // As in transformers' `l2norm`.
        const L2_EPSILON: f32 = 1e-6;
        let size = self.key_size as f32;
        UnitNorms { query_weight: size.recip(), key_weight: size.sqrt().recip(), epsilon: L2_EPSILON / size }
    }
}
