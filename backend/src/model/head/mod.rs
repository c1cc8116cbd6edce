//! Turns the hidden states that were read into logits.
//!
//! Most checkpoints score labels, each by a product with one row of a matrix. The others bring a small network
//! that scores forms. Each such network is a module here, built from [`blocks`]. An embedding model has no logits:
//! its head pools the states into a vector.

mod blocks;
mod clef;
mod kev;
mod laya;
mod pooling;

use std::ops::Range;
use std::rc::Rc;

use anyhow::Context;
use candle_core::{DType, Device, Result, Tensor, bail};

use super::Model;
use super::loader::Skipping;
use crate::ops::{Loading, Matrix, Ops};
use crate::row::Field;
use crate::weights::{Stored, Weights};
use blocks::Tensors;
use pooling::Pooler;
pub use pooling::PoolingSpec;

/// How many logits are computed at once, which bounds the head's own memory.
pub const LOGITS_AT_ONCE: usize = 512;

pub struct Head {
    ops: Rc<dyn Ops>,
    /// It has a row for each label. Only the rows that a read names are multiplied.
    matrix: Rc<Matrix>,
    round_to_bf16: bool,
    softcap: Option<f32>,
    forms: Option<Box<dyn FormHead>>,
    pooler: Option<Pooler>,
}

/// A head, before it is loaded.
pub struct HeadSpec {
    /// `None` when it is the embedding.
    pub weight: Option<Stored>,
    /// Its makers hold it in bf16, whatever the file has.
    pub round_to_bf16: bool,
    pub softcap: Option<f32>,
    pub forms: Option<FormSpec>,
    pub pooling: Option<PoolingSpec>,
}

/// A network that scores forms, before it is loaded.
pub struct FormSpec {
    pub weights: Weights,
    /// The most floats that it holds for each hidden state that it sees.
    pub floats_per_state: usize,
    /// The most states that it sees of one form, unless it sees every token.
    pub most_states: Option<usize>,
    /// Where the weights are, for errors.
    file: &'static str,
    shape: Box<dyn FormShape>,
}

/// What a network's settings say of it.
trait FormShape: Send + Sync {
    fn load(&self, tensors: &Tensors) -> anyhow::Result<Box<dyn FormHead>>;
}

trait FormHead {
    /// The logits of each field of each form. A form's are the same whatever others are given with it.
    fn logits(&self, ops: &dyn Ops, labels: &Matrix, forms: &[FormQuery]) -> Result<Vec<Vec<f32>>>;

    fn needs_tokens(&self) -> bool {
        false
    }
}

pub struct FormQuery<'a> {
    pub fields: &'a [Field],
    /// Those that the form sees, in the order of their positions and in any number of pieces.
    pub states: Vec<Tensor>,
    /// The whole prompt, if [`Head::needs_tokens`].
    pub tokens: Vec<u32>,
}

/// One of the hidden states, and the labels to give logits for. With none, it asks for the state itself.
#[derive(Clone, Copy, Debug)]
pub struct Query<'a> {
    pub state: usize,
    pub labels: &'a [u32],
}

impl FormSpec {
    /// Finds every fault that loading would find in the tensors' names, shapes and types.
    pub fn check(&self) -> anyhow::Result<()> {
        self.load(&Skipping).map(drop)
    }

    fn load(&self, ops: &dyn Loading) -> anyhow::Result<Box<dyn FormHead>> {
        self.shape.load(&Tensors::new(ops, &self.weights)).context(self.file)
    }
}

impl FormQuery<'_> {
    fn state_count(&self) -> usize {
        self.states.iter().map(|piece| piece.dims()[0]).sum()
    }
}

impl Head {
    pub fn load(spec: &HeadSpec, model: &Model) -> anyhow::Result<Self> {
        let matrix = match &spec.weight {
            Some(weight) => Rc::new(model.ops.table(weight)?),
            None => model.embedding.table.clone(),
        };
        let forms = spec.forms.as_ref().map(|forms| forms.load(&*model.ops)).transpose()?;
        Ok(Self {
            ops: model.ops.clone(),
            matrix,
            round_to_bf16: spec.round_to_bf16,
            softcap: spec.softcap,
            forms,
            pooler: spec.pooling.as_ref().map(|pooling| pooling.load(&*model.ops)).transpose()?,
        })
    }

    /// Gives a vector for each span of the rows of `states`.
    pub fn pooled(&self, states: &Tensor, spans: &[Range<usize>]) -> Result<Vec<Vec<f32>>> {
        let Some(pooler) = &self.pooler else { bail!("this model does not pool") };
        pooler.vectors(&*self.ops, states, spans)
    }

    pub fn reads_forms(&self) -> bool {
        self.forms.is_some()
    }

    pub fn needs_tokens(&self) -> bool {
        self.forms.as_ref().is_some_and(|forms| forms.needs_tokens())
    }

    /// By field. Forms are scored together for as long as they see no more than `most_states`, which bounds memory.
    pub fn form_logits(&self, mut forms: &[FormQuery], most_states: usize) -> Result<Vec<Vec<f32>>> {
        let mut logits = Vec::new();
        while !forms.is_empty() {
            let Some(network) = &self.forms else { bail!("this model has no head for forms") };
            let mut states = 0;
            let fitting = forms.iter().take_while(|form| {
                states += form.state_count();
                states <= most_states
            });
            let (now, later) = forms.split_at(fitting.count().max(1));
            logits.extend(network.logits(&*self.ops, &self.matrix, now)?);
            forms = later;
        }
        Ok(logits)
    }

    pub fn logits(&self, states: &Tensor, queries: &[Query]) -> Result<Vec<Vec<f32>>> {
        let states = states.to_dtype(DType::F32)?;
        let precision = if self.round_to_bf16 { DType::BF16 } else { DType::F32 };
        let mut pairs =
            queries.iter().flat_map(|query| query.labels.iter().map(|&label| (query.state as u32, label)));
        let mut products = Vec::new();
        loop {
            let (numbers, labels): (Vec<u32>, Vec<u32>) = pairs.by_ref().take(LOGITS_AT_ONCE).unzip();
            if labels.is_empty() {
                break;
            }
            let states = states.index_select(&Tensor::new(numbers, self.ops.device())?, 0)?;
            let weights = self.ops.rows(&self.matrix, &labels)?.to_dtype(precision)?.to_dtype(DType::F32)?;
            products.push((states * weights)?.sum(1)?);
        }
        let logits =
            if products.is_empty() { Vec::new() } else { Tensor::cat(&products, 0)?.to_vec1::<f32>()? };
        let mut capped =
            logits.into_iter().map(|logit| self.softcap.map_or(logit, |cap| (logit / cap).tanh() * cap));
        // Reading one row of a tensor on a GPU copies all of it, so that is done once.
        let wants_states = queries.iter().any(|query| query.labels.is_empty());
        let states = if wants_states { states.to_device(&Device::Cpu)? } else { states };
        let answer = |query: &Query| match query.labels.len() {
            0 => states.get(query.state)?.to_vec1(),
            count => Ok(capped.by_ref().take(count).collect()),
        };
        queries.iter().map(answer).collect()
    }
}

/// Cuts the logits of all options, in one tensor, into a list for each field.
fn by_field<'a>(logits: &Tensor, fields: impl IntoIterator<Item = &'a Field>) -> Result<Vec<Vec<f32>>> {
    let mut logits = logits.to_vec1::<f32>()?.into_iter();
    Ok(fields.into_iter().map(|field| logits.by_ref().take(field.options.len()).collect()).collect())
}
