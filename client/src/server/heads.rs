//! Whether a run uses the server's fitted heads, and what it means when one of them refuses a request.

use std::borrow::Borrow;

use gavel_protocol::Content;
use gavel_protocol::fitted::StateForms;

#[derive(Clone, Copy, PartialEq)]
pub enum Heads {
    Bypassed,
    /// A head that refuses one request may answer the next.
    Used,
    /// The other requests have the same questions and form of state, so a head that refuses one refuses all.
    UsedAlike,
}

/// Chooses for each state of a run.
pub struct HeadsOfRun {
    unfitted: bool,
    /// The form that all the sampled states have, if they have one and are asked the same questions.
    usual_form: Option<StateForms>,
}

impl HeadsOfRun {
    /// `sample` is some of the run's states, or none if they are not all asked the same questions.
    pub fn new(unfitted: bool, sample: impl Iterator<Item = impl Borrow<Content>>) -> Self {
        let mut forms = sample.map(|state| form_of(state.borrow()));
        let usual_form = forms.next().filter(|first| forms.all(|form| form == *first));
        Self { unfitted, usual_form }
    }

    pub fn for_state(&self, state: &Content) -> Heads {
        match &self.usual_form {
            _ if self.unfitted => Heads::Bypassed,
            Some(usual) if *usual == form_of(state) => Heads::UsedAlike,
            _ => Heads::Used,
        }
    }
}

fn form_of(state: &Content) -> StateForms {
    let mut form = StateForms::default();
    form.include(state);
    form
}

impl Heads {
    /// Gives what a kept response to this body is found by. A head's answer is never taken for the model's own.
    pub fn key(self, body: &str) -> String {
        if self == Self::Bypassed { format!("unfitted {body}") } else { body.into() }
    }
}
