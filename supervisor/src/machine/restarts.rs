//! Operators' restarts, taken one at a time. Every ticket gets exactly one answer, unless it is called off.
//!
//! ```text
//! Checking ──▶ Checked ──swap──▶ Starting ──failure──▶ Returning
//! ```
//!
//! The check runs in a process of its own while the old backend serves, so until the swap a restart can fail
//! or be called off at no cost. After it, the new settings are tried once. If that start fails, the previous
//! ones are started, and the operator hears of the failure when it is known whether they came back.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use gavel_protocol::link::{CheckOnly, Pin, Settings};

use super::Action;

/// How long a swap waits for the jobs that were running when its check ended. Most are done by then, and a
/// replay costs the others no more than their time so far.
pub(super) const GRACE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Restarts {
    pending: VecDeque<Pending>,
    attempt: Option<Attempt>,
}

/// What a restart replaces in the settings.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Changes {
    /// The main model's sources, if the operator names others.
    pub models: Vec<String>,
    /// What the flags and the files say now.
    pub settings: Box<Settings>,
}

struct Pending {
    tickets: Vec<u64>,
    changes: Changes,
}

struct Attempt {
    tickets: Vec<u64>,
    settings: Settings,
    stage: Stage,
}

enum Stage {
    Checking,
    Checked { at: Instant },
    Starting,
    Returning { failure: String },
}

impl Restarts {
    pub fn request(&mut self, ticket: u64, changes: Changes) {
        match self.pending.back_mut() {
            // A burst of signals is one restart.
            Some(last) if last.changes == changes => last.tickets.push(ticket),
            _ => self.pending.push_back(Pending { tickets: vec![ticket], changes }),
        }
    }

    /// A restart that nobody waits for any more is dropped, unless the old backend has already gone.
    pub fn call_off(&mut self, ticket: u64, out: &mut Vec<Action>) {
        self.pending.retain_mut(|pending| {
            pending.tickets.retain(|&other| other != ticket);
            !pending.tickets.is_empty()
        });
        if let Some(attempt) = &mut self.attempt {
            attempt.tickets.retain(|&other| other != ticket);
            if attempt.tickets.is_empty() {
                self.drop_before_swap("", out);
            }
        }
    }

    /// Whether an operator is waiting for a swap that has yet to happen.
    pub fn is_coming(&self) -> bool {
        let is_before_swap = |attempt: &Attempt| !attempt.has_swapped() && !attempt.tickets.is_empty();
        !self.pending.is_empty() || self.attempt.as_ref().is_some_and(is_before_swap)
    }

    pub fn has_swapped(&self) -> bool {
        self.attempt.as_ref().is_some_and(Attempt::has_swapped)
    }

    /// When the check passed, if the swap is all that is left to do.
    pub fn checked_at(&self) -> Option<Instant> {
        match self.attempt.as_ref()?.stage {
            Stage::Checked { at } => Some(at),
            _ => None,
        }
    }

    /// The operator's settings, while they are the ones being started.
    pub fn settings(&self) -> Option<&Settings> {
        let attempt = self.attempt.as_ref().filter(|attempt| matches!(attempt.stage, Stage::Starting))?;
        Some(&attempt.settings)
    }

    /// Begins the next restart's check, if one waits and none is under way.
    pub fn begin(&mut self, current: &Settings, check: CheckOnly, out: &mut Vec<Action>) {
        if self.attempt.is_some() {
            return;
        }
        let Some(Pending { tickets, changes }) = self.pending.pop_front() else { return };
        let Changes { models, settings } = changes;
        let is_swapped = current.is_swapped || !models.is_empty();
        let mut settings =
            Settings { is_swapped, device: current.device, pin: current.pin.clone(), ..*settings };
        if !models.is_empty() {
            settings.models[0].sources.clone_from(&models);
        } else if is_swapped {
            settings.models[0].sources.clone_from(&current.models[0].sources);
        }
        let to_check =
            Settings { unpinned: models, accept_changes: true, check_only: Some(check), ..settings.clone() };
        self.attempt = Some(Attempt { tickets, settings, stage: Stage::Checking });
        out.push(Action::Check(Box::new(to_check)));
    }

    /// Takes in a check's result. `serving` names the model that is unaffected if it failed.
    pub fn end_check(
        &mut self,
        result: Result<Pin, String>,
        serving: Option<&str>,
        now: Instant,
        out: &mut Vec<Action>,
    ) {
        let Attempt { tickets, settings, .. } = self.attempt.take().expect("a check was under way");
        match result {
            Ok(_) if tickets.is_empty() => {}
            Ok(pin) => {
                let settings = Settings { pin: Some(pin), ..settings };
                self.attempt = Some(Attempt { tickets, settings, stage: Stage::Checked { at: now } });
            }
            Err(failure) => {
                let still = serving.map(|model| format!("; {model} is still serving")).unwrap_or_default();
                answer(tickets, &Err(format!("{failure}\nThe backend was not touched{still}.")), out);
            }
        }
    }

    /// Call when the old backend is ended for the checked settings, or is found gone.
    pub fn swap(&mut self) {
        debug_assert!(self.checked_at().is_some(), "only checked settings are swapped in");
        if let Some(attempt) = &mut self.attempt {
            attempt.stage = Stage::Starting;
        }
    }

    pub fn start_succeeded(&mut self, model: &str, out: &mut Vec<Action>) {
        let Some(Attempt { tickets, stage, .. }) = self.attempt.take_if(|attempt| attempt.has_swapped())
        else {
            return;
        };
        let result = match stage {
            Stage::Returning { failure } => {
                Err(format!("{failure}\nThe previous model, {model}, is serving again."))
            }
            _ => Ok(model.to_owned()),
        };
        answer(tickets, &result, out);
    }

    pub fn start_failed(&mut self, failure: &str, out: &mut Vec<Action>) {
        let Some(mut attempt) = self.attempt.take_if(|attempt| attempt.has_swapped()) else { return };
        if let Stage::Returning { failure: first } = attempt.stage {
            let again = if first == failure { String::new() } else { format!(": {failure}") };
            let failure = format!("{first}\nThe previous model did not come back{again}");
            return answer(attempt.tickets, &Err(failure), out);
        }
        attempt.stage = Stage::Returning { failure: failure.into() };
        self.attempt = Some(attempt);
    }

    /// Fails every restart that has not swapped yet.
    pub fn fail_coming(&mut self, why: &str, out: &mut Vec<Action>) {
        answer(self.pending.drain(..).flat_map(|pending| pending.tickets), &Err(why.into()), out);
        self.drop_before_swap(why, out);
    }

    pub fn fail_all(&mut self, why: &str, out: &mut Vec<Action>) {
        self.fail_coming(why, out);
        if let Some(attempt) = self.attempt.take() {
            answer(attempt.tickets, &Err(why.into()), out);
        }
    }

    fn drop_before_swap(&mut self, why: &str, out: &mut Vec<Action>) {
        let Some(attempt) = self.attempt.as_mut().filter(|attempt| !attempt.has_swapped()) else { return };
        answer(attempt.tickets.drain(..), &Err(why.into()), out);
        match attempt.stage {
            // The attempt stays until its check has ended, so that there is never a second one.
            Stage::Checking => out.push(Action::CancelCheck),
            _ => self.attempt = None,
        }
    }
}

impl Attempt {
    fn has_swapped(&self) -> bool {
        matches!(self.stage, Stage::Starting | Stage::Returning { .. })
    }
}

fn answer(tickets: impl IntoIterator<Item = u64>, result: &Result<String, String>, out: &mut Vec<Action>) {
    for ticket in tickets {
        out.push(Action::AnswerRestart(ticket, result.clone()));
    }
}
