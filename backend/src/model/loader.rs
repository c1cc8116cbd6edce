//! Finds a block's tensors by the names that the checkpoint gives them.

use anyhow::{Context, Result, bail};
use candle_core::{DType, Device, Tensor};

use super::blueprint::{Blueprint, EMBEDDING, NormKind};
use super::linear::Linear;
use crate::ops::{Loading, Matrix, Norm};
use crate::weights::{Stored, Weights};

/// The modules that have a bias, in an architecture whose attention alone has any.
pub const BIASED: [&str; 3] = ["q_proj", "k_proj", "v_proj"];

pub struct Loader<'a> {
    pub ops: &'a dyn Loading,
    pub blueprint: &'a Blueprint,
    weights: &'a Weights,
    prefix: String,
}

/// Loads no matrix, for a check of names and shapes alone.
pub struct Skipping;

impl Loading for Skipping {
    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn matrix(&self, _: &[Stored]) -> candle_core::Result<Matrix> {
        Tensor::zeros((0, 0), DType::F32, &Device::Cpu).map(Matrix::Dense)
    }
}

impl<'a> Loader<'a> {
    pub fn new(ops: &'a dyn Loading, blueprint: &'a Blueprint, weights: &'a Weights) -> Result<Self> {
        let is_read = |name: &str| {
            let is_of_attention = BIASED.iter().any(|module| name.ends_with(&format!(".{module}.bias")));
            blueprint.is_biased_throughout || (blueprint.has_attention_biases() && is_of_attention)
        };
        if let Some(bias) = weights.names().find(|name| name.ends_with(".bias") && !is_read(name)) {
            bail!(
                "the weights have `{bias}`, and that bias is not supported in a {}",
                blueprint.architecture
            );
        }
        let embedding = blueprint.embedding_name();
        let prefix = weights.names().find_map(|name| name.strip_suffix(&embedding));
        let prefix = prefix.with_context(|| format!("the weights have no `{embedding}`"))?.to_owned();
        Ok(Self { ops, blueprint, weights, prefix })
    }

    pub fn inside(&self, module: &str) -> Self {
        Self { prefix: format!("{}{module}.", self.prefix), ..*self }
    }

    pub fn stored(&self, name: &str, shape: &[usize]) -> Result<Stored> {
        let name = format!("{}{name}", self.prefix);
        let (module, tensor) = name.rsplit_once('.').unwrap_or(("", &name));
        for alias in self.blueprint.aliases {
            if let Some(start) = module.strip_suffix(alias.usual)
                && (start.is_empty() || start.ends_with('.'))
            {
                let height = shape[0];
                let whole_shape = [&[alias.parts * height], &shape[1..]].concat();
                let whole = self.weights.get(&format!("{start}{}.{tensor}", alias.stored), &whole_shape)?;
                return Ok(whole.rows(alias.part * height..(alias.part + 1) * height));
            }
        }
        self.weights.get(&name, shape)
    }

    pub fn embedding(&self) -> Result<Matrix> {
        let shape = [self.blueprint.vocabulary, self.blueprint.hidden];
        Ok(self.ops.table(&self.stored(&format!("{EMBEDDING}.weight"), &shape)?)?)
    }

    /// The weight of a module that maps the hidden state to `outputs` values.
    pub fn projection(&self, module: &str, outputs: usize) -> Result<Stored> {
        self.stored(&format!("{module}.weight"), &[outputs, self.blueprint.hidden])
    }

    /// A module that maps `inputs` values to `outputs`.
    pub fn linear(&self, module: &str, inputs: usize, outputs: usize) -> Result<Linear> {
        let matrix = self.ops.matrix(&[self.stored(&format!("{module}.weight"), &[outputs, inputs])?])?;
        Ok(Linear { matrix, bias: self.bias(module, outputs)? })
    }

    /// A small tensor in f32, as `[first dimension, the rest]`.
    pub fn floats(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        Ok(self.stored(name, shape)?.load(self.ops.device())?.to_dtype(DType::F32)?)
    }

    pub fn vector(&self, name: &str, size: usize) -> Result<Tensor> {
        Ok(self.floats(name, &[size])?.flatten_all()?)
    }

    pub fn norm(&self, module: &str, size: usize) -> Result<Norm> {
        let weight =
            (self.vector(&format!("{module}.weight"), size)? + f64::from(self.blueprint.norm_offset))?;
        let centered = self.blueprint.norm_kind == NormKind::Layer;
        Ok(Norm { weight, bias: self.bias(module, size)?, epsilon: self.blueprint.epsilon, centered })
    }

    fn bias(&self, module: &str, size: usize) -> Result<Option<Tensor>> {
        self.blueprint.is_biased_throughout.then(|| self.vector(&format!("{module}.bias"), size)).transpose()
    }

    /// An RMS norm that has no weights of its own.
    pub fn bare_norm(&self, size: usize) -> Result<Norm> {
        Ok(Norm::rms(Tensor::from_vec(vec![1f32; size], size, self.ops.device())?, self.blueprint.epsilon))
    }
}
