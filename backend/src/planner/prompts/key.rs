//! Turns the logits of a request's prompts into each state's answers.

use gavel_protocol::Outcome;
use gavel_protocol::link::Extras;

use crate::layout::{self, Readout};
use crate::planner::heads::FeatureReaders;

#[derive(Default)]
pub struct PromptKey {
    /// Of the states that are in the trees, in their order.
    pub(super) states: Vec<StateKey>,
    /// Their features are the hidden states of bare prompts. Those are a state's last reads, in a model of one part.
    pub(super) readers: FeatureReaders,
}

#[derive(Default)]
pub(super) struct StateKey {
    /// These two are by part.
    pub readouts: Vec<Readout>,
    pub result_counts: Vec<usize>,
    pub input_tokens: usize,
}

impl PromptKey {
    /// `reads` are by part, and then by read.
    pub fn outcomes(&self, reads: Vec<Vec<Vec<f32>>>, extras: &mut Extras) -> Vec<Outcome> {
        let mut unused: Vec<_> = reads.into_iter().map(Vec::into_iter).collect();
        let outcomes = self.states.iter().map(|state| {
            let mut own = vec![Vec::new(); state.readouts.len()];
            for ((own, unused), &count) in own.iter_mut().zip(&mut unused).zip(&state.result_counts) {
                own.extend(unused.take(count));
            }
            self.outcome_of(state, own, &mut extras.features)
        });
        outcomes.collect()
    }

    fn outcome_of(
        &self,
        state: &StateKey,
        mut reads: Vec<Vec<Vec<f32>>>,
        features: &mut Vec<Vec<f32>>,
    ) -> Outcome {
        let mut fitted = Vec::new();
        match &self.readers {
            FeatureReaders::None => {}
            FeatureReaders::Caller => *features = reads.pop().unwrap_or_default(),
            FeatureReaders::Heads(heads) => {
                let heads =
                    heads.iter().enumerate().filter_map(|(question, head)| Some((question, head.as_ref()?)));
                for (read, (question, head)) in reads[0].iter_mut().rev().zip(heads.rev()) {
                    let (logits, answer) = head.read(read);
                    *read = logits;
                    fitted.push((question, answer));
                }
            }
        }
        let parts = state.readouts.iter().zip(&reads).map(|(readout, logits)| readout.distributions(logits));
        let mut distributions = layout::average(parts.collect());
        for (question, answer) in fitted {
            distributions[question].fitted = Some(answer);
        }
        Outcome { distributions, input_tokens: state.input_tokens }
    }
}
