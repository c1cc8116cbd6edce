//! Turns what the engine read for a request into its result.

use std::sync::Arc;

use gavel_protocol::count::Count;
use gavel_protocol::fitted::StateForms;
use gavel_protocol::link::{Effort, Extras};
use gavel_protocol::{Error, Outcome, Question, Request};

use super::heads::Head;
use crate::layout::{self, Allowance, PromptError, Prompter, Readout};
use crate::row::Row;

#[derive(Default)]
pub struct AnswerKey {
    pub(super) model: usize,
    pub(super) shape: Shape,
    /// Of the states that are in the trees, in their order.
    pub(super) states: Vec<StateKey>,
    pub(super) bare: BareReads,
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

#[derive(Default)]
pub(super) struct StateKey {
    /// These two are by part.
    pub readouts: Vec<Readout>,
    pub result_counts: Vec<usize>,
    pub input_tokens: usize,
}

/// What becomes of the hidden states of bare prompts. They are a state's last reads, in a model of one part.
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
    pub fn outcome(&self, reads: Vec<Vec<Vec<f32>>>) -> (Outcome, Extras) {
        let mut extras = Extras { model: self.model, ..Extras::default() };
        if let BareReads::ToHeads(heads) = &self.bare {
            extras.fitted =
                heads.iter().map(|head| head.as_ref().map(|head| head.expects.file().into())).collect();
        }
        let mut unused: Vec<_> = reads.into_iter().map(Vec::into_iter).collect();
        let mut outcomes = self.states.iter().map(|state| {
            let mut own = vec![Vec::new(); state.readouts.len()];
            for ((own, unused), &count) in own.iter_mut().zip(&mut unused).zip(&state.result_counts) {
                own.extend(unused.take(count));
            }
            self.outcome_of(state, own, &mut extras.features)
        });
        let mut next = || outcomes.next().expect("each state that was planned has a key");
        let input_tokens = self.states.iter().map(|state| state.input_tokens).sum();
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

    fn outcome_of(
        &self,
        state: &StateKey,
        mut reads: Vec<Vec<Vec<f32>>>,
        features: &mut Vec<Vec<f32>>,
    ) -> Outcome {
        match &self.bare {
            BareReads::None => {}
            BareReads::ToCaller => *features = reads.pop().unwrap_or_default(),
            BareReads::ToHeads(heads) => {
                for (read, head) in reads[0].iter_mut().rev().zip(heads.iter().flatten().rev()) {
                    *read = head.fitted.logits(read);
                }
            }
        }
        let parts = state.readouts.iter().zip(&reads).map(|(readout, logits)| readout.distributions(logits));
        Outcome { distributions: layout::average(parts.collect()), input_tokens: state.input_tokens }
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

    /// Hands `sink` the bare prompts of a request, in the order of their questions.
    pub fn write(
        &self,
        prompter: &Prompter,
        request: &Request,
        allowance: &Allowance,
        sink: &mut dyn FnMut(Row) -> Result<(), PromptError>,
    ) -> Result<(), PromptError> {
        match self {
            Self::None => Ok(()),
            Self::ToCaller => {
                let instructions: Vec<_> =
                    request.questions.iter().map(Question::filled_instructions).collect();
                prompter.write_bare(&request.state, &instructions, allowance, sink)
            }
            Self::ToHeads(heads) => {
                let heads: Vec<_> = heads.iter().flatten().map(|head| &head.expects).collect();
                // Heads that read the state alike share the work of tokenizing it.
                for alike in heads.chunk_by(|a, b| a.states() == b.states()) {
                    let state = alike[0].read_state(&request.state)?;
                    let instructions: Vec<_> = alike.iter().map(|head| head.instructions()).collect();
                    prompter.write_bare(&state, &instructions, allowance, sink)?;
                }
                Ok(())
            }
        }
    }

    /// How many copies of the parsed state there may be while its prompts are written.
    pub fn state_copies(&self) -> u64 {
        let Self::ToHeads(heads) = self else { return 1 };
        let mut forms = heads.iter().flatten().filter_map(|head| head.expects.states());
        1 + u64::from(forms.any(StateForms::reorders_keys))
    }
}
