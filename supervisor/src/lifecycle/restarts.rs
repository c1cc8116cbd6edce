//! Operators' restarts, taken one at a time. Every ticket gets exactly one answer.
//!
//! A restart tries its own settings once. If that start fails, the previous settings are started, and the
//! operator hears of the failure when it is known whether they came back.

use std::collections::VecDeque;

use gavel_protocol::link::Settings;

use super::Action;

#[derive(Default)]
pub(super) struct Restarts {
    pending: VecDeque<Pending>,
    attempt: Option<Attempt>,
}

struct Pending {
    tickets: Vec<u64>,
    models: Vec<String>,
}

struct Attempt {
    tickets: Vec<u64>,
    /// What to start, or why that failed.
    settings: Result<Settings, String>,
}

impl Restarts {
    pub fn request(&mut self, ticket: u64, models: Vec<String>) {
        match self.pending.back_mut() {
            // A burst of signals is one restart.
            Some(last) if last.models == models => last.tickets.push(ticket),
            _ => self.pending.push_back(Pending { tickets: vec![ticket], models }),
        }
    }

    pub fn is_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    pub fn is_under_way(&self) -> bool {
        self.attempt.is_some()
    }

    /// Begins the next restart, if one waits and none is under way.
    pub fn begin(&mut self, current: &Settings) -> bool {
        if self.attempt.is_some() {
            return false;
        }
        let Some(Pending { tickets, models }) = self.pending.pop_front() else { return false };
        let settings = if models.is_empty() {
            Settings { accept_changes: true, ..current.clone() }
        } else {
            Settings { models, pin: None, ..current.clone() }
        };
        self.attempt = Some(Attempt { tickets, settings: Ok(settings) });
        true
    }

    /// The operator's settings, while they are the ones being tried.
    pub fn settings(&self) -> Option<&Settings> {
        self.attempt.as_ref()?.settings.as_ref().ok()
    }

    pub fn start_succeeded(&mut self, model: &str, out: &mut Vec<Action>) {
        let Some(Attempt { tickets, settings }) = self.attempt.take() else { return };
        let result = match settings {
            Ok(_) => Ok(model.to_owned()),
            Err(failure) => Err(format!("{failure}\nThe previous model, {model}, is serving again.")),
        };
        answer(tickets, &result, out);
    }

    pub fn start_failed(&mut self, failure: &str, out: &mut Vec<Action>) {
        match self.attempt.take() {
            Some(Attempt { tickets, settings: Ok(_) }) => {
                self.attempt = Some(Attempt { tickets, settings: Err(failure.into()) });
            }
            Some(Attempt { tickets, settings: Err(first) }) => {
                let again = if first == failure { String::new() } else { format!(": {failure}") };
                answer(tickets, &Err(format!("{first}\nThe previous model did not come back{again}")), out);
            }
            None => {}
        }
    }

    pub fn fail_pending(&mut self, why: &str, out: &mut Vec<Action>) {
        answer(self.pending.drain(..).flat_map(|pending| pending.tickets), &Err(why.into()), out);
    }

    pub fn fail_all(&mut self, why: &str, out: &mut Vec<Action>) {
        self.fail_pending(why, out);
        if let Some(attempt) = self.attempt.take() {
            answer(attempt.tickets, &Err(why.into()), out);
        }
    }
}

fn answer(tickets: impl IntoIterator<Item = u64>, result: &Result<String, String>, out: &mut Vec<Action>) {
    for ticket in tickets {
        out.push(Action::AnswerRestart(ticket, result.clone()));
    }
}
