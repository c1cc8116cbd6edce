//! Planning for the models that read a state and a question in one prompt.

mod draft;
mod key;

use gavel_protocol::Request;

pub use key::PromptKey;

use super::heads::FeatureReaders;
use super::model::Budget;
use crate::layout::Prompter;
use draft::PromptDraft;

#[derive(Default)]
pub struct PromptPlanner {
    parts: Vec<Part>,
}

/// One checkpoint.
struct Part {
    prompter: Prompter,
    max_tokens: usize,
    /// Of a hidden state.
    width: usize,
}

impl PromptPlanner {
    pub fn add_part(&mut self, prompter: Prompter, max_tokens: usize, width: usize) {
        self.parts.push(Part { prompter, max_tokens, width });
    }

    pub(super) fn draft<'a>(
        &'a self,
        request: &Request,
        readers: FeatureReaders,
        budget: Budget<'a>,
    ) -> PromptDraft<'a> {
        PromptDraft::new(&self.parts, request, readers, budget)
    }
}
