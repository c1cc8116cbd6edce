//! Planning for embedding models. A state is read once, whatever the number of questions.
//!
//! A choice with no head is answered by how like the state each option is. Options' vectors are kept between
//! requests, so usually only the state is computed.

mod cache;
mod draft;
mod key;
mod spread;

use std::sync::Arc;

use gavel_protocol::link::Owner;
use gavel_protocol::{Error, Request};

pub use key::EmbeddingKey;

use super::heads::FeatureReaders;
use super::model::Budget;
use crate::layout::embedding::Embedder;
use crate::tree::Tree;
use cache::OptionCache;
use draft::EmbeddingDraft;

pub struct EmbeddingPlanner(Arc<Shared>);

/// What planners and answer keys both use.
struct Shared {
    embedder: Embedder,
    /// The most tokens in all the windows of one text.
    max_tokens: usize,
    /// What a cosine is multiplied by to give a logit.
    logit_scale: f32,
    cache: OptionCache,
}

impl EmbeddingPlanner {
    /// `run` computes a tree on the model.
    pub fn new(
        embedder: Embedder,
        max_tokens: usize,
        cache_bytes: u64,
        run: impl FnOnce(Tree) -> anyhow::Result<Vec<Vec<f32>>>,
    ) -> anyhow::Result<Self> {
        let logit_scale = spread::logit_scale(&embedder, run)?;
        Ok(Self(Arc::new(Shared { embedder, max_tokens, logit_scale, cache: OptionCache::new(cache_bytes) })))
    }

    pub(super) fn draft<'a>(
        &self,
        request: &Request,
        readers: FeatureReaders,
        owner: Option<Owner>,
        budget: Budget<'a>,
    ) -> Result<EmbeddingDraft<'a>, Error> {
        EmbeddingDraft::new(self.0.clone(), request, readers, owner, budget)
    }
}
