//! Counts rows and their tokens, without keeping any row but the first.

use std::sync::Arc;

use gavel_protocol::Error;

use crate::row::{Row, shared_length};

#[derive(Default)]
pub struct Tally {
    pub(super) first_row: Option<Row>,
    /// How many of the first row's tokens every row begins with.
    common_length: usize,
    pub rows: usize,
    pub row_tokens: usize,
    pub longest_row: usize,
    pub results: usize,
    /// The refusal of the first row that is longer than the model reads.
    pub excess: Option<Error>,
}

/// How a layout's makers count the tokens of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    /// The tokens that all rows begin with count once, and the rest of each row counts in full.
    CommonStartOnce,
    /// The rows' `prefix` counts once, and every `suffix` counts in full.
    PrefixOnce,
}

impl Tally {
    pub fn add(&mut self, row: &Row) {
        self.rows += 1;
        self.row_tokens += row.token_count();
        self.longest_row = self.longest_row.max(row.token_count());
        self.results += row.reads.iter().map(|read| read.logit_counts().len()).sum::<usize>();
        self.excess = self.excess.take().or_else(|| row.excess.clone());
        let Some(first) = &self.first_row else {
            self.common_length = row.token_count();
            self.first_row = Some(row.clone());
            return;
        };
        let common = if Arc::ptr_eq(&first.prefix, &row.prefix) {
            row.prefix.len() + shared_length(&first.suffix, &row.suffix)
        } else {
            shared_length(first.tokens(), row.tokens())
        };
        self.common_length = self.common_length.min(common);
    }

    pub fn input_tokens(&self, usage: Usage) -> usize {
        let Some(first) = &self.first_row else { return 0 };
        let counted_once = match usage {
            Usage::CommonStartOnce => self.common_length,
            Usage::PrefixOnce => self.common_length.min(first.prefix.len()),
        };
        self.row_tokens - counted_once * (self.rows - 1)
    }
}
