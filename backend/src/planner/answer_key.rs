//! Turns what the engine read for a request into its result.

use gavel_protocol::count::Count;
use gavel_protocol::link::{Effort, Extras};
use gavel_protocol::{Error, Outcome};

use super::embedding::EmbeddingKey;
use super::prompts::PromptKey;
use crate::tree::Tree;

#[derive(Default)]
pub struct AnswerKey {
    pub(super) model: usize,
    pub(super) shape: Shape,
    pub(super) states: States,
    pub(super) row_tokens: usize,
    pub(super) tree_tokens: usize,
}

#[derive(Default)]
pub(super) enum Shape {
    #[default]
    OneState,
    /// By state: why it is not in the trees, if it is not.
    Batch(Vec<Option<Error>>),
    Count(Count),
}

/// What the reads mean for each state that is in the trees.
pub(super) enum States {
    Prompts(PromptKey),
    Embedding(Box<EmbeddingKey>),
}

/// What a finished draft gives.
pub(super) struct Drafted {
    /// By part.
    pub trees: Vec<Tree>,
    pub states: States,
    pub heap_bytes: u64,
}

impl AnswerKey {
    /// `reads` are by part, and then by read: logits, a hidden state or a pooled vector.
    pub fn outcome(&self, reads: Vec<Vec<Vec<f32>>>) -> (Outcome, Extras) {
        let mut extras = Extras { model: self.model, ..Extras::default() };
        let outcomes = match &self.states {
            States::Prompts(key) => key.outcomes(reads, &mut extras),
            States::Embedding(key) => key.outcomes(reads.into_iter().flatten(), &mut extras),
        };
        let input_tokens = outcomes.iter().map(|outcome| outcome.input_tokens).sum();
        let mut outcomes = outcomes.into_iter();
        let mut next = || outcomes.next().expect("each state that was planned has an outcome");
        let mut outcome = Outcome { distributions: Vec::new(), input_tokens };
        match &self.shape {
            Shape::OneState => outcome = next(),
            Shape::Batch(refusals) => {
                extras.batch =
                    refusals.iter().map(|refusal| refusal.clone().map_or_else(|| Ok(next()), Err)).collect();
            }
            Shape::Count(count) => extras.count = Some(*count),
        }
        (outcome, extras)
    }

    /// The counts of tokens, with no times. `cached_tokens` are those that the prefix cache supplied.
    pub fn effort(&self, cached_tokens: usize) -> Effort {
        let of_options = match &self.states {
            States::Prompts(_) => 0,
            States::Embedding(key) => key.cached_tokens(),
        };
        Effort {
            computed_tokens: self.tree_tokens - cached_tokens,
            saved_tokens: self.row_tokens - self.tree_tokens,
            cached_tokens: cached_tokens + of_options,
            ..Effort::default()
        }
    }
}

impl Default for States {
    fn default() -> Self {
        Self::Prompts(PromptKey::default())
    }
}
