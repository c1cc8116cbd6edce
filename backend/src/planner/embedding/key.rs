//! Turns the vectors of a request's texts into each state's answers.

use std::sync::Arc;

use gavel_protocol::link::{Extras, Owner};
use gavel_protocol::{Distribution, FittedAnswer, Outcome};
use indexmap::IndexSet;

use super::Shared;
use super::cache::OptionVector;
use crate::layout::Readout;
use crate::layout::embedding::{dot, normalize};
use crate::planner::heads::FeatureReaders;

/// The tree's reads are those of the options that were not cached, and then those of each state.
pub struct EmbeddingKey {
    pub(super) model: Arc<Shared>,
    pub(super) owner: Option<Owner>,
    pub(super) readers: FeatureReaders,
    /// By question.
    pub(super) questions: Vec<Scoring>,
    pub(super) readout: Readout,
    /// The distinct texts of the options that are scored by likeness.
    pub(super) option_texts: IndexSet<String>,
    /// One for each of those, once a state has been added.
    pub(super) options: Vec<Source>,
    pub(super) states: Vec<StateKey>,
}

/// Where a question's logits come from.
pub(super) enum Scoring {
    /// From the cosines with these of the option texts.
    Likeness(Vec<usize>),
    /// Its head reads the state's vector, or the caller does.
    Features,
}

pub(super) enum Source {
    Cached(OptionVector),
    Computed(Text),
}

/// A text whose rows are in the tree.
pub(super) struct Text {
    /// By row.
    pub weights: Vec<usize>,
    pub tokens: usize,
}

pub(super) struct StateKey {
    /// There is one, unless heads learned from the state's keys in different orders.
    pub spellings: Vec<Text>,
    /// By question: the spelling that it reads.
    pub spelling_of: Vec<usize>,
}

impl EmbeddingKey {
    pub fn outcomes(&self, mut reads: impl Iterator<Item = Vec<f32>>, extras: &mut Extras) -> Vec<Outcome> {
        let mut vector_of = |text: &Text| {
            self.model.embedder.vector(reads.by_ref().take(text.weights.len()).collect(), &text.weights)
        };
        let option = |(source, spelling): (&Source, &String)| match source {
            Source::Cached(vector) => vector.clone(),
            Source::Computed(text) => self.keep_option(spelling, vector_of(text), text.tokens),
        };
        let options: Vec<_> = self.options.iter().zip(&self.option_texts).map(option).collect();
        let option_tokens: usize = options.iter().map(|option| option.tokens).sum();

        let mut outcomes = Vec::new();
        for state in &self.states {
            let vectors: Vec<_> = state.spellings.iter().map(&mut vector_of).collect();
            let by_question = state.spelling_of.iter().map(|&spelling| &vectors[spelling]);
            let distributions = if matches!(self.readers, FeatureReaders::Caller) {
                extras.features = by_question.cloned().collect();
                Vec::new()
            } else {
                let (logits, fitted): (Vec<_>, Vec<_>) = by_question
                    .enumerate()
                    .map(|(index, vector)| self.logits(index, vector, &options))
                    .unzip();
                let distributions = self.readout.distributions(&logits).into_iter().zip(fitted);
                distributions.map(|(distribution, fitted)| Distribution { fitted, ..distribution }).collect()
            };
            let state_tokens: usize = state.spellings.iter().map(|text| text.tokens).sum();
            outcomes.push(Outcome { distributions, input_tokens: state_tokens + option_tokens });
        }
        outcomes
    }

    /// The tokens of the options that did not have to be computed.
    pub fn cached_tokens(&self) -> usize {
        let tokens = |source: &Source| if let Source::Cached(vector) = source { vector.tokens } else { 0 };
        self.options.iter().map(tokens).sum()
    }

    fn keep_option(&self, spelling: &str, mut vector: Vec<f32>, tokens: usize) -> OptionVector {
        normalize(&mut vector);
        let option = OptionVector { direction: vector.into(), tokens };
        if let Some(owner) = self.owner.filter(|_| option.direction.iter().all(|value| value.is_finite())) {
            self.model.cache.insert(owner, spelling, &option);
        }
        option
    }

    fn logits(
        &self,
        question: usize,
        state: &[f32],
        options: &[OptionVector],
    ) -> (Vec<f32>, Option<FittedAnswer>) {
        let Scoring::Likeness(indices) = &self.questions[question] else {
            let head = self.readers.heads()[question].as_ref().expect("a head reads these features");
            let (logits, answer) = head.read(state);
            return (logits, Some(answer));
        };
        let mut direction = state.to_vec();
        normalize(&mut direction);
        let logit = |&index: &usize| self.model.logit_scale * dot(&direction, &options[index].direction);
        (indices.iter().map(logit).collect(), None)
    }
}
