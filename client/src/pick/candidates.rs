//! Keeps the closest calls among any number of rows, in bounded memory.

use std::collections::BTreeMap;

use gavel_protocol::{Content, Style, fitted};

use crate::answer::Question;
use crate::input::Record;
use crate::server::Reply;
use crate::short_hash;

/// This many candidates are gathered for each row that is wanted. From five to ten did equally well on BANKING77.
const CANDIDATES_PER_ROW: usize = 8;
/// A text with a lower familiarity looks like a close call only because its answer is flattened.
const STRANGE_BELOW: f64 = 0.01;
/// Most such texts are junk, and a few are a new topic. So they get one in this many of the places.
const PLACES_PER_STRANGE: usize = 20;

pub struct Candidate {
    pub record: Record,
    pub state: Content,
    /// The index of the question whose answer is the closest call.
    pub question: usize,
}

/// Each is ordered by its margin and then by its text's hash. The same text has the same key, so it is kept once.
type Ranking = BTreeMap<(u64, String), Candidate>;

pub struct Candidates {
    places: usize,
    familiar: Ranking,
    strange: Ranking,
}

impl Candidates {
    pub fn new(wanted: usize) -> Self {
        Self { places: wanted * CANDIDATES_PER_ROW, familiar: Ranking::new(), strange: Ranking::new() }
    }

    pub fn consider(&mut self, record: Record, state: Content, questions: &[Question], reply: &Reply) {
        let answers = questions.iter().flat_map(|question| question.answer_in(reply)).enumerate();
        let margins = answers.map(|(index, answer)| {
            (answer.top_probability() - answer.probabilities[answer.runner_up()], index, answer.familiarity)
        });
        let Some((margin, question, familiarity)) = margins.min_by(|a, b| a.0.total_cmp(&b.0)) else {
            return;
        };
        let ranking = if familiarity.is_some_and(|share| share < STRANGE_BELOW) {
            &mut self.strange
        } else {
            &mut self.familiar
        };
        // The bits of floats that are not negative sort as the floats do.
        ranking.entry((margin.to_bits(), hash_of(&state))).or_insert(Candidate { record, state, question });
        if ranking.len() > self.places {
            ranking.pop_last();
        }
    }

    /// Gives the candidates, the closest call first.
    pub fn into_closest(mut self) -> Vec<Candidate> {
        let strange_places =
            (self.places / PLACES_PER_STRANGE).max(self.places.saturating_sub(self.familiar.len()));
        self.familiar.extend(self.strange.into_iter().take(strange_places));
        // On a GPU the same text can get slightly different margins.
        let mut seen = std::collections::HashSet::new();
        let distinct = self.familiar.into_iter().filter(|((_, hash), _)| seen.insert(hash.clone()));
        distinct.map(|(_, candidate)| candidate).take(self.places).collect()
    }
}

/// Texts that differ only in case or in white space count as the same.
pub fn hash_of(state: &Content) -> String {
    let text = match fitted::plain(state) {
        Content::String(text) => text.clone(),
        other => other.to_json(Style::Compact),
    };
    short_hash(&Vec::from_iter(text.to_lowercase().split_whitespace()).join(" "))
}
