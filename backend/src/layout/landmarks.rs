//! Finds the fixed text that a layout writes before and after the state, by comparing the prompts of two
//! different requests.
//!
//! The result only decides where the prefix cache saves. A wrong landmark costs time, and changes no answer.

use std::sync::Arc;

use gavel_protocol::Call;

use super::{Allowance, Prompter};
use crate::row::{Landmarks, Row, shared_length};

const PROBES: [&str; 2] = [
    r#"{"state": "Late", "questions": {"a": {"type": "noul", "instructions": "Is it?"}}}"#,
    r#"{"state": {"paid": 7}, "questions": {"b": {"type": "noul", "instructions": "Was it?"}}}"#,
];

/// The tokens that a layout puts in the prefix of every row.
#[derive(Default)]
pub struct FixedText {
    opening: Vec<u32>,
    /// How many tokens follow the state.
    closing: usize,
}

impl FixedText {
    /// Finds the fixed text. A layout that refuses the probes has none.
    pub fn of(prompter: &Prompter) -> Self {
        let [Some(one), Some(other)] = PROBES.map(|body| prefix_of(prompter, body)) else {
            return Self::default();
        };
        let opening = shared_length(one.iter(), other.iter());
        let closing = shared_length(one[opening..].iter().rev(), other[opening..].iter().rev());
        Self { opening: one[..opening].to_vec(), closing }
    }

    /// Sets the row's landmarks.
    pub fn mark(&self, row: Row) -> Row {
        let landmarks = Landmarks {
            opening_end: if row.prefix.starts_with(&self.opening) { self.opening.len() } else { 0 },
            state_end: row.prefix.len().saturating_sub(self.closing),
        };
        Row { landmarks, ..row }
    }
}

fn prefix_of(prompter: &Prompter, body: &str) -> Option<Arc<[u32]>> {
    let request = Call::unlimited(body).ok()?.request;
    let allowance = Allowance::UNLIMITED;
    let mut prefix = None;
    let written = prompter.write(&request, &[], &allowance, &mut |row| {
        prefix = Some(row.prefix);
        Ok(())
    });
    written.ok().and(prefix)
}
