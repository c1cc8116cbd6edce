//! Turns what the engine read for a request into its result.

use std::sync::Arc;

use gavel_protocol::Outcome;
use gavel_protocol::link::{Effort, Extras};

use super::heads::Head;
use crate::layout::{self, Readout};

#[derive(Default)]
pub struct AnswerKey {
    /// By part.
    pub(super) readouts: Vec<Readout>,
    pub(super) bare: BareReads,
    pub(super) input_tokens: usize,
    pub(super) row_tokens: usize,
    pub(super) tree_tokens: usize,
}

/// What becomes of the hidden states of bare prompts. They are the last reads of a model that has one part.
#[derive(Default)]
pub(super) enum BareReads {
    #[default]
    None,
    /// By question: the head that answers it, if one does.
    ToHeads(Vec<Option<Arc<Head>>>),
    /// Every question is bare, and the states are the result.
    ToCaller,
}

impl AnswerKey {
    /// `reads` are by part, and then by read: logits, or for a bare prompt a hidden state.
    pub fn outcome(&self, mut reads: Vec<Vec<Vec<f32>>>) -> (Outcome, Extras) {
        let mut extras = Extras::default();
        match &self.bare {
            BareReads::None => {}
            BareReads::ToCaller => extras.features = reads.pop().unwrap_or_default(),
            BareReads::ToHeads(heads) => {
                for (read, head) in reads[0].iter_mut().rev().zip(heads.iter().flatten().rev()) {
                    *read = head.fitted.logits(read);
                }
                extras.fitted =
                    heads.iter().map(|head| head.as_ref().map(|head| head.file.clone())).collect();
            }
        }
        let parts = self.readouts.iter().zip(&reads).map(|(readout, logits)| readout.distributions(logits));
        (Outcome { distributions: layout::average(parts.collect()), input_tokens: self.input_tokens }, extras)
    }

    /// The counts of tokens, with no times.
    pub fn effort(&self, cached_tokens: usize) -> Effort {
        Effort {
            computed_tokens: self.tree_tokens - cached_tokens,
            saved_tokens: self.row_tokens - self.tree_tokens,
            cached_tokens,
            ..Effort::default()
        }
    }
}

impl BareReads {
    /// By question. It is empty if none is bare.
    pub fn which(&self, questions: usize) -> Vec<bool> {
        match self {
            Self::None => Vec::new(),
            Self::ToHeads(heads) => heads.iter().map(Option::is_some).collect(),
            Self::ToCaller => vec![true; questions],
        }
    }
}
