//! What a layout asks a model to read.

use std::sync::Arc;

/// One prompt: `prefix`, then `suffix`. Positions count from the start of the prefix.
///
/// Reads are answered in the order that rows are given, each with one logit a label or with a hidden state.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Row {
    /// Rows with the same opening hold one allocation, which the tree recognises by its address.
    pub prefix: Arc<[u32]>,
    pub suffix: Vec<u32>,
    pub reads: Vec<Read>,
    /// Empty for a causal prompt. Otherwise the rising ends of its blocks, the last being the prompt's
    /// length: in attention layers a token sees earlier blocks and the whole of its own.
    pub block_ends: Vec<usize>,
    pub landmarks: Landmarks,
}

/// Where a later request's prompt is likely to part from this one. Each is 0 if it is not known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Landmarks {
    /// The end of what the layout writes before every state.
    pub opening_end: usize,
    pub state_end: usize,
}

/// A position whose logits or hidden state are wanted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Read {
    pub position: usize,
    /// What to score: token ids, or positions in a separate readout head. With none, the read gives the
    /// hidden state itself.
    pub labels: Vec<u32>,
}

impl Row {
    /// A causal prompt, read at its last token.
    pub fn read_at_end(prefix: Arc<[u32]>, suffix: Vec<u32>, labels: Vec<u32>) -> Self {
        let position = (prefix.len() + suffix.len()).saturating_sub(1);
        Self { prefix, suffix, reads: vec![Read { position, labels }], ..Self::default() }
    }

    pub fn token_count(&self) -> usize {
        self.prefix.len() + self.suffix.len()
    }

    pub fn tokens(&self) -> impl Iterator<Item = u32> {
        self.prefix.iter().chain(&self.suffix).copied()
    }
}

/// How many items both begin with.
pub fn shared_length<T: PartialEq>(
    left: impl IntoIterator<Item = T>,
    right: impl IntoIterator<Item = T>,
) -> usize {
    left.into_iter().zip(right).take_while(|(left, right)| left == right).count()
}
