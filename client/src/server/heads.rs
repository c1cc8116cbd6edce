//! Whether a run uses the server's fitted heads, and what it means when one of them refuses a request.

use gavel_protocol::Content;
use gavel_protocol::fitted::StateForms;

#[derive(Clone, Copy, PartialEq)]
pub enum Heads {
    Bypassed,
    /// A head that refuses one request may answer the next.
    Used,
    /// Every request has the same questions and form of state, so a head that refuses one refuses all.
    UsedAlike,
}

impl Heads {
    /// Chooses for a run. `states` are its states if they are all asked the same questions.
    pub fn of_run(unfitted: bool, states: Option<impl Iterator<Item = Content>>) -> Self {
        if unfitted {
            return Self::Bypassed;
        }
        let Some(states) = states else { return Self::Used };
        let mut forms = states.map(|state| {
            let mut form = StateForms::default();
            form.include(&state);
            form
        });
        let first = forms.next();
        if forms.all(|form| Some(&form) == first.as_ref()) { Self::UsedAlike } else { Self::Used }
    }

    /// Gives what a kept response to this body is found by. A head's answer is never taken for the model's own.
    pub fn key(self, body: &str) -> String {
        if self == Self::Bypassed { format!("unfitted {body}") } else { body.into() }
    }
}
