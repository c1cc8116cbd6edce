//! The stack of layers that every supported architecture is an instance of.
//!
//! An architecture's file turns its `config.json` into a [`Blueprint`]. Loading and the forward pass are
//! written once, over [`Ops`]. A pass gives hidden states, and a [`Head`] turns those into logits.

mod attention;
mod bert;
mod blueprint;
mod config;
mod delta_net;
mod embedding;
mod forward;
mod gemma4;
mod head;
mod layer;
mod linear;
mod llama;
mod loader;
mod modernbert;
mod past;
mod quantization;
mod qwen3_5;
mod rotary;

use std::rc::Rc;

use anyhow::Result;

pub use blueprint::{AttentionSpec, Blueprint, CONFIG, KeySource, MixerSpec};
pub use embedding::POSITIONS;
pub use forward::Forward;
pub use head::{FormQuery, FormSpec, Head, HeadSpec, LOGITS_AT_ONCE, PoolingSpec, Query};
pub use past::{Past, Point, Positions, Sliding, TENSOR_OVERHEAD_BYTES};

use crate::ops::{self, Norm, Ops};
use crate::weights::Weights;
use blueprint::NormPlace;
use embedding::Embedding;
use layer::Layer;
use loader::{Loader, Skipping};
use rotary::Rotary;

pub struct Model {
    ops: Rc<dyn Ops>,
    embedding: Embedding,
    layers: Vec<Layer>,
    rotaries: Vec<Rotary>,
    /// There is none if the last layer ends with one.
    norm: Option<Norm>,
}

impl Model {
    pub fn load(ops: Rc<dyn Ops>, blueprint: &Blueprint, weights: &Weights) -> Result<Self> {
        let (layers, embedding, norm) = load_weights(&Loader::new(&*ops, blueprint, weights)?)?;
        let rotaries = blueprint.rotaries.iter().map(|rates| Rotary::new(rates, ops.device()));
        Ok(Self { layers, embedding, rotaries: rotaries.collect::<candle_core::Result<_>>()?, norm, ops })
    }

    /// Finds every fault that [`Self::load`] would find in the tensors' names, shapes and types. It reads no matrix.
    pub fn check(blueprint: &Blueprint, weights: &Weights) -> Result<()> {
        load_weights(&Loader::new(&Skipping, blueprint, weights)?).map(drop)
    }

    /// Waits until the device has finished all that it was given.
    pub fn synchronize(&self) -> candle_core::Result<()> {
        ops::synchronize(self.ops.device())
    }
}

fn load_weights(loader: &Loader) -> Result<(Vec<Layer>, Embedding, Option<Norm>)> {
    let blueprint = loader.blueprint;
    let layers =
        (0..blueprint.layers.len()).map(|index| Layer::load(loader, index)).collect::<Result<_>>()?;
    let norm = (blueprint.norm_place != NormPlace::After).then(|| loader.norm("norm", blueprint.hidden));
    Ok((layers, Embedding::load(loader)?, norm.transpose()?))
}
