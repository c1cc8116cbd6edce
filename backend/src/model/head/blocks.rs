//! The modules of `torch.nn` that heads are made of. Each takes any float type and gives f32.

use std::rc::Rc;

use anyhow::ensure;
use candle_core::{DType, Result, Tensor};

use crate::model::layer::{normalize, split};
use crate::model::linear::Linear;
use crate::ops::{
    Activation, AttentionShape, History, KeysAndValues, Loading, Mixers, Norm, Ops, Origin, Pass,
};
use crate::weights::{Stored, Weights};

const EPSILON: f32 = 1e-5;

/// Finds the tensors of one module, and of those inside it.
pub struct Tensors<'a> {
    ops: &'a dyn Loading,
    weights: &'a Weights,
    prefix: String,
}

/// Two linear modules with an activation between them.
pub struct FeedForward {
    first: Activated,
    second: Linear,
}

/// The same, where the second has one output.
pub struct Scorer {
    first: Activated,
    weight: Tensor,
    bias: Tensor,
}

struct Activated {
    linear: Linear,
    activation: Activation,
}

/// `MultiheadAttention`, with no mask and no positions.
pub struct MultiHead {
    queries: Linear,
    keys_and_values: Linear,
    output: Linear,
    shape: AttentionShape,
}

/// Consecutive groups of rows. In attention a row sees the whole of its own group and no other.
pub struct Groups {
    mixers: Box<dyn Mixers>,
    count: usize,
}

impl<'a> Tensors<'a> {
    pub fn new(ops: &'a dyn Loading, weights: &'a Weights) -> Self {
        Self { ops, weights, prefix: String::new() }
    }

    /// Loads each of `count` numbered modules. One more in the weights means that the settings are not theirs.
    pub fn list<T>(
        &self,
        name: &str,
        count: usize,
        load: impl Fn(&Self) -> anyhow::Result<T>,
    ) -> anyhow::Result<Vec<T>> {
        let item = |index: usize| Self { prefix: format!("{}{name}.{index}.", self.prefix), ..*self };
        let beyond = item(count).prefix;
        let has_more = self.weights.names().any(|name| name.starts_with(&beyond));
        ensure!(!has_more, "the weights have more `{name}` than the {count} in the head's settings");
        (0..count).map(|index| load(&item(index))).collect()
    }

    /// In f32, with this shape.
    pub fn floats(&self, name: &str, shape: &[usize]) -> anyhow::Result<Tensor> {
        Ok(self.stored(name, shape)?.load(self.ops.device())?.to_dtype(DType::F32)?.reshape(shape)?)
    }

    pub fn layer_norm(&self, module: &str, width: usize) -> anyhow::Result<Norm> {
        let weight = self.floats(&format!("{module}.weight"), &[width])?;
        let bias = Some(self.floats(&format!("{module}.bias"), &[width])?);
        Ok(Norm { weight, bias, epsilon: EPSILON, centered: true })
    }

    pub fn linear(&self, module: &str, inputs: usize, outputs: usize) -> anyhow::Result<Linear> {
        let bias = Some(self.floats(&format!("{module}.bias"), &[outputs])?);
        Ok(Linear { bias, ..self.linear_without_bias(module, inputs, outputs)? })
    }

    pub fn linear_without_bias(&self, module: &str, inputs: usize, outputs: usize) -> anyhow::Result<Linear> {
        let matrix = self.ops.matrix(&[self.stored(&format!("{module}.weight"), &[outputs, inputs])?])?;
        Ok(Linear { matrix, bias: None })
    }

    pub fn feed_forward(
        &self,
        [first, second]: [&str; 2],
        width: usize,
        inner: usize,
        activation: Activation,
    ) -> anyhow::Result<FeedForward> {
        let first = self.activated(first, width, inner, activation)?;
        Ok(FeedForward { first, second: self.linear(second, inner, width)? })
    }

    pub fn scorer(&self, [first, second]: [&str; 2], inputs: usize, inner: usize) -> anyhow::Result<Scorer> {
        Ok(Scorer {
            first: self.activated(first, inputs, inner, Activation::ExactGelu)?,
            weight: self.floats(&format!("{second}.weight"), &[1, inner])?,
            bias: self.floats(&format!("{second}.bias"), &[1])?,
        })
    }

    pub fn multi_head(&self, module: &str, width: usize, heads: usize) -> anyhow::Result<MultiHead> {
        ensure!(width.is_multiple_of(heads), "a width of {width} cannot be divided among {heads} heads");
        let weight = self.stored(&format!("{module}.in_proj_weight"), &[3 * width, width])?;
        let bias = self.floats(&format!("{module}.in_proj_bias"), &[3 * width])?;
        let part = |first: usize, count: usize| {
            let matrix = self.ops.matrix(&[weight.rows(first..first + count)])?;
            anyhow::Ok(Linear { matrix, bias: Some(bias.narrow(0, first, count)?) })
        };
        let head_size = width / heads;
        let scale = (head_size as f32).sqrt().recip();
        Ok(MultiHead {
            queries: part(0, width)?,
            keys_and_values: part(width, 2 * width)?,
            output: self.linear(&format!("{module}.out_proj"), width, width)?,
            shape: AttentionShape { heads, kv_heads: heads, head_size, scale, window: None },
        })
    }

    fn activated(
        &self,
        module: &str,
        inputs: usize,
        outputs: usize,
        activation: Activation,
    ) -> anyhow::Result<Activated> {
        Ok(Activated { linear: self.linear(module, inputs, outputs)?, activation })
    }

    fn stored(&self, name: &str, shape: &[usize]) -> anyhow::Result<Stored> {
        self.weights.get(&format!("{}{name}", self.prefix), shape)
    }
}

impl Activated {
    fn apply(&self, ops: &dyn Ops, x: &Tensor) -> Result<Tensor> {
        self.linear.activated(ops, &ops.as_activations(x)?, self.activation)
    }
}

impl FeedForward {
    /// `x` plus what it makes of the norm of `x`.
    pub fn add_to(&self, ops: &dyn Ops, x: &Tensor, norm: &Norm) -> Result<Tensor> {
        let inner = self.first.apply(ops, &normalize(ops, x, norm)?)?;
        self.second.add_to(ops, x.clone(), &inner)
    }
}

impl Scorer {
    /// One number for each row.
    pub fn apply(&self, ops: &dyn Ops, x: &Tensor) -> Result<Tensor> {
        dot(&self.first.apply(ops, x)?.to_dtype(DType::F32)?, &self.weight)?.broadcast_add(&self.bias)
    }
}

impl MultiHead {
    /// What goes into the output projection. `groups` are those of `memory`, and a row of `x` counts as in the
    /// group of the row of `memory` with the same number. So `x` must not be the taller.
    pub fn attend(&self, ops: &dyn Ops, x: &Tensor, memory: &Tensor, groups: &Groups) -> Result<Tensor> {
        let queries = ops.as_activations(&project(ops, &self.queries, x)?)?;
        let both = ops.as_activations(&project(ops, &self.keys_and_values, memory)?)?;
        let [keys, values] = split(&both, [queries.dim(1)?; 2])?;
        let history = History { present: KeysAndValues { keys, values }, past: vec![None; groups.count] };
        groups.mixers.attention(&self.shape, &queries, &history, 0..x.dim(0)?)
    }

    /// `x` plus the output for what has been attended.
    pub fn add_to(&self, ops: &dyn Ops, x: &Tensor, attended: &Tensor) -> Result<Tensor> {
        self.output.add_to(ops, x.clone(), &ops.as_activations(attended)?)
    }
}

impl Groups {
    pub fn new(ops: &dyn Ops, heights: impl IntoIterator<Item = usize>) -> Result<Self> {
        let mut pass = Pass::default();
        for (job, height) in heights.into_iter().enumerate() {
            pass.push(Origin::Root { job, position: 0 }, std::iter::repeat_n(0, height), true);
        }
        Ok(Self { count: pass.pieces().len(), mixers: ops.prepare(Rc::new(pass))? })
    }
}

/// Takes `x`, of any float type, through a linear module.
pub fn project(ops: &dyn Ops, linear: &Linear, x: &Tensor) -> Result<Tensor> {
    linear.wide(ops, &ops.as_activations(x)?)
}

/// Adds one vector to each row.
pub fn add_to_each(ops: &dyn Ops, x: &Tensor, vector: &Tensor) -> Result<Tensor> {
    ops.add(x, &vector.broadcast_as(x.shape())?, 1.0)
}

/// The product of each row of `left` with that of `right`, which may have only one.
///
/// A matrix product would sum in an order that depends on the number of rows.
pub fn dot(left: &Tensor, right: &Tensor) -> Result<Tensor> {
    left.broadcast_mul(right)?.sum(1)
}

pub fn select(x: &Tensor, rows: impl IntoIterator<Item = usize>) -> Result<Tensor> {
    let rows = Tensor::from_iter(rows.into_iter().map(|row| row as u32), x.device())?;
    x.contiguous()?.index_select(&rows, 0)
}
