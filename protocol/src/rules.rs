//! The rules for requests that an operator can change.

use crate::MAX_QUESTIONS;

/// The highest `--max-questions`.
pub const MOST_QUESTIONS: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rules {
    pub max_proxy_tokens: usize,
    pub max_questions: usize,
    /// Whether to behave as TypeSafe's service does, where that differs.
    pub hosted: bool,
}

impl Rules {
    /// The defaults, with this limit on the size proxy.
    pub fn new(max_proxy_tokens: usize) -> Self {
        Self { max_proxy_tokens, max_questions: MAX_QUESTIONS, hosted: false }
    }

    /// The fewest options of a choice, or levels of a score.
    pub fn fewest_options(&self) -> usize {
        if self.hosted { 1 } else { 2 }
    }
}
