//! Counts rows and their tokens, keeping only the first.

use std::sync::Arc;

use crate::row::{Row, shared_length};

#[derive(Default)]
pub struct Tally {
    pub(super) first_row: Option<Row>,
    /// How many of the first row's tokens every row begins with.
    common_length: usize,
    pub rows: usize,
    pub row_tokens: usize,
    pub longest_row: usize,
    pub reads: usize,
}

impl Tally {
    pub fn add(&mut self, row: &Row) {
        self.rows += 1;
        self.row_tokens += row.token_count();
        self.longest_row = self.longest_row.max(row.token_count());
        self.reads += row.reads.len();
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

    /// What all rows begin with, once, and the rest of each.
    pub fn input_tokens(&self) -> usize {
        self.row_tokens - self.common_length * self.rows.saturating_sub(1)
    }
}
