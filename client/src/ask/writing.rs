//! Writes a run's records as their outcomes arrive, and counts what became of them.

use std::time::Duration;

use anyhow::Result;
use gavel_protocol::excerpt;
use indexmap::IndexSet;

use super::output::Output;
use super::review::Review;
use crate::destination::Destination;
use crate::input::EMPTY;
use crate::journal::Receiver;
use crate::query::Place;
use crate::rows::{Asking, RowQuery};
use crate::server::{Body, Reply};
use crate::sheet::{Form, Sink};
use crate::sweep::Sweep;
use crate::terminal::{counted, note};

pub struct Writing<'a> {
    asking: &'a Asking<'a>,
    sweep: &'a Sweep,
    review: Option<&'a Review<'a>>,
    /// `None` for standard output.
    destination: Option<&'a Destination>,
    form: Form,
    /// The input's columns, as far as the records have shown them.
    columns: IndexSet<String>,
    /// Whether a record has a column that the table's header lacks, so that the table must be written again.
    pub has_outgrown_header: bool,
    output: Option<Output<'a>>,
    tally: Tally,
}

#[derive(Default)]
pub struct Tally {
    pub answered: usize,
    pub failed: usize,
    pub cells_left_out: usize,
    empty: usize,
    /// `None` without a threshold.
    for_review: Option<usize>,
}

impl<'a> Writing<'a> {
    pub fn new(
        asking: &'a Asking,
        sweep: &'a Sweep,
        review: Option<&'a Review>,
        destination: Option<&'a Destination>,
        form: Form,
    ) -> Self {
        let columns = asking.input.columns.clone();
        Self {
            asking,
            sweep,
            review,
            destination,
            form,
            columns,
            has_outgrown_header: false,
            output: None,
            tally: Tally::default(),
        }
    }

    pub fn finish(self) -> Result<(Sink, Tally)> {
        Ok((self.output.expect("it has begun").finish()?, self.tally))
    }

    /// Takes note of a record's new columns, and gives a message for each that is lost because it comes too late.
    fn admit_columns(&mut self, query: &RowQuery) -> Vec<String> {
        let is_new = |column: &&String| self.form != Form::JsonLines && !self.columns.contains(*column);
        let new = Vec::from_iter(query.record.columns().filter(is_new).cloned());
        if self.destination.is_none() {
            return new
                .iter()
                .map(|column| format!("`{}` is not in the header; give --output", excerpt(column)))
                .collect();
        }
        self.has_outgrown_header |= !new.is_empty();
        self.columns.extend(new);
        Vec::new()
    }
}

impl Receiver<RowQuery<'_>> for Writing<'_> {
    fn begin(&mut self) -> Result<()> {
        self.output = None;
        let sink = match self.destination {
            Some(destination) => destination.sink()?,
            None => Sink::standard_output(),
        };
        self.output = Some(Output::new(sink, self.form, self.asking, &self.columns, self.review)?);
        self.tally = Tally { for_review: self.review.map(|_| 0), ..Tally::default() };
        self.has_outgrown_header = false;
        Ok(())
    }

    fn take(&mut self, query: RowQuery, outcome: Result<Body, String>) -> Result<()> {
        let mut problems = self.admit_columns(&query);
        if self.has_outgrown_header {
            return Ok(());
        }
        let outcome = outcome.map(|body| Reply { body, latency: Duration::ZERO });
        match &outcome {
            Ok(_) => self.tally.answered += 1,
            Err(error) if error == EMPTY => self.tally.empty += 1,
            Err(_) => self.tally.failed += 1,
        }
        if let Some((review, count)) = self.review.zip(self.tally.for_review.as_mut()) {
            *count += usize::from(review.is_needed(outcome.as_ref().ok()));
        }
        let place = Place { file: &self.asking.input.name, line: query.record.line };
        problems.extend(self.output.as_mut().expect("it has begun").write(query.record, outcome)?);
        for problem in problems {
            self.sweep.report(place, &problem);
            self.tally.cells_left_out += 1;
        }
        Ok(())
    }
}

impl Tally {
    pub fn report(&self) {
        let rows = counted(self.answered + self.failed + self.empty, "row");
        let empty =
            if self.empty > 0 { format!("; {} had no text to ask about", self.empty) } else { String::new() };
        note(format!("{} of {rows} answered{empty}.", self.answered));
        if let Some(count) = self.for_review {
            note(format!("{} marked for review.", counted(count, "row")));
        }
        if self.cells_left_out > 0 {
            note(format!("{} did not fit in the output.", counted(self.cells_left_out, "cell")));
        }
    }
}
