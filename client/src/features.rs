//! The features of states, which `fit` learns from and `pick` compares.

use anyhow::{Context, Result, anyhow};
use gavel_protocol::Content;
use gavel_protocol::fitted::{self, Basis, EMBEDDING_LAYOUT, FeaturesResponse};
use ndarray::{Array2, Axis};

use crate::answer::object;
use crate::server::Server;
use crate::source::Stamped;
use crate::terminal;

/// A question's id, and the question as it was written.
pub type Asked<'a> = (&'a str, &'a Content);

/// Asks about an empty state, so that a server that gives no features is known at once.
pub fn probe(server: &Server, question: Asked) -> Result<Stamped<FeaturesResponse>> {
    let no_bar = indicatif::ProgressBar::hidden();
    let probe =
        server.features(&body(server, &"".into(), &[question]), |cause| terminal::show_wait(&no_bar, cause));
    probe.map_err(|failure| anyhow!("{}", failure.message())).context("cannot get features")
}

/// Whether a state has one vector, whatever the question.
pub fn is_embedding(basis: &Basis) -> bool {
    basis.layout == EMBEDDING_LAYOUT
}

/// Makes a request for the features of a state, in the form in which a served head will get it.
pub fn body(server: &Server, state: &Content, questions: &[Asked]) -> String {
    let questions = questions.iter().map(|&(id, question)| (id.to_owned(), question.clone())).collect();
    server.body(object([("state", fitted::plain(state).clone()), ("questions", Content::Object(questions))]))
}

/// Standardises rows of features and gives each length 1, so that their products say how alike two texts are.
pub fn directions(mut rows: Array2<f32>) -> Array2<f32> {
    // A language model has a few features far larger than the rest, which would decide every comparison.
    let spreads = rows.std_axis(Axis(0), 0.0).mapv(|spread| spread.max(f32::EPSILON));
    rows -= &rows.mean_axis(Axis(0)).expect("there are rows");
    rows /= &spreads;
    normalise(&mut rows);
    rows
}

pub fn normalise(rows: &mut Array2<f32>) {
    for mut row in rows.rows_mut() {
        row /= row.dot(&row).sqrt().max(f32::EPSILON);
    }
}
