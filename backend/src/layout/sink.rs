//! Receives a layout's rows. It passes each on, and records which question and options its results belong to.

use gavel_protocol::Request;

use super::PromptError;
use super::orderings::ShownQuestion;
use super::readout::{Meaning, Readout};
use super::temperature::Temperatures;
use crate::row::{Read, Row};

pub struct RowSink<'a> {
    request: &'a Request,
    /// For each question, whether it gets a bare prompt. The list may be empty if none does.
    is_bare: &'a [bool],
    temperatures: &'a Temperatures,
    pass_on: &'a mut dyn FnMut(Row) -> Result<(), PromptError>,
    readout: Readout,
}

impl<'a> RowSink<'a> {
    pub fn new(
        request: &'a Request,
        is_bare: &'a [bool],
        temperatures: &'a Temperatures,
        pass_on: &'a mut dyn FnMut(Row) -> Result<(), PromptError>,
    ) -> Self {
        Self { request, is_bare, temperatures, pass_on, readout: Readout::of(request) }
    }

    /// Tells whether a question needs a row. One with a bare prompt does not, though other questions' rows
    /// may show it.
    pub fn wants(&self, shown: &ShownQuestion) -> bool {
        shown.is_read && self.is_bare.get(shown.index) != Some(&true)
    }

    /// Adds a row, with a meaning for each result of its reads.
    pub fn add(&mut self, row: Row, meanings: Vec<Meaning>) -> Result<(), PromptError> {
        let logit_counts: Vec<_> = row.reads.iter().flat_map(Read::logit_counts).collect();
        debug_assert_eq!(logit_counts.len(), meanings.len());
        debug_assert!(row.reads.iter().all(|read| read.position < row.token_count()));
        let questions = &self.request.questions;
        for (logits, meaning) in logit_counts.into_iter().zip(meanings) {
            let (Meaning::Options { question, .. } | Meaning::Level { question }) = meaning;
            let kind = questions[question].criteria.question_type();
            self.readout.add_read(meaning, self.temperatures.of(kind, logits, questions.len()));
        }
        (self.pass_on)(row)
    }

    pub fn finish(self) -> Readout {
        self.readout
    }
}
