//! The option orders of `orderings`: as given, reversed, then evenly spaced rotations and their reverses.
//!
//! Wave `w` is the whole request with every choice in its `w`-th order, so it reads exactly as a request
//! sent in that order would. A question that has no such order is shown as given, and not read again.

use std::borrow::Cow;

use gavel_protocol::{Criteria, Question, Request};

use super::readout::Meaning;

/// A question as one wave shows it.
pub struct Shown<'a> {
    pub question: Cow<'a, Question>,
    /// Whether this wave reads it.
    pub is_read: bool,
    index: usize,
    /// For each position, the option of the request that stands there.
    order: Vec<usize>,
}

/// In how many distinct orders a question is read.
pub fn count(request: &Request, question: &Question) -> usize {
    let distinct = match &question.criteria {
        Criteria::Choice(options) if options.len() == 2 => 2,
        Criteria::Choice(options) => 2 * options.len(),
        Criteria::Noul { .. } | Criteria::Score(_) => 1,
    };
    request.orderings.unwrap_or(1).min(distinct)
}

/// How many waves read any of `questions`.
pub fn count_waves(request: &Request, questions: &[Question]) -> usize {
    questions.iter().map(|question| count(request, question)).max().unwrap_or(0)
}

pub fn waves(request: &Request) -> impl Iterator<Item = Vec<Shown<'_>>> {
    (0..count_waves(request, &request.questions))
        .map(|wave| (0..request.questions.len()).map(|index| Shown::new(request, index, wave)).collect())
}

impl<'a> Shown<'a> {
    fn new(request: &'a Request, index: usize, wave: usize) -> Self {
        let given = &request.questions[index];
        let orders = count(request, given);
        let is_read = wave < orders;
        let order = order(given.criteria.option_count(), orders, if is_read { wave } else { 0 });
        let question = match &given.criteria {
            Criteria::Choice(options) if is_read && wave > 0 => Cow::Owned(Question {
                id: given.id.clone(),
                instructions: given.instructions.clone(),
                criteria: Criteria::Choice(order.iter().map(|&option| options[option].clone()).collect()),
            }),
            _ => Cow::Borrowed(given),
        };
        Self { question, is_read, index, order }
    }

    /// A read with one label for each option, in the order shown; false before true for a noul.
    pub fn options(&self) -> Meaning {
        Meaning::Options { question: self.index, order: self.order.clone() }
    }

    /// A read with one label for each option, last first.
    pub fn options_reversed(&self) -> Meaning {
        Meaning::Options { question: self.index, order: self.order.iter().rev().copied().collect() }
    }

    /// A no-or-yes read of whether a score's next level fits.
    pub fn level(&self) -> Meaning {
        Meaning::Level { question: self.index }
    }
}

fn order(options: usize, orders: usize, wave: usize) -> Vec<usize> {
    let shift = wave / 2 * options / orders.div_ceil(2);
    let rotated = (0..options).map(|position| (position + shift) % options);
    if wave.is_multiple_of(2) { rotated.collect() } else { rotated.rev().collect() }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn orders_are_given_then_reversed_then_evenly_rotated() {
        let orders: Vec<_> = (0..4).map(|wave| order(4, 4, wave)).collect();
        assert_eq!(orders, [[0, 1, 2, 3], [3, 2, 1, 0], [2, 3, 0, 1], [1, 0, 3, 2]]);
    }

    #[test]
    fn no_order_is_read_twice() {
        for options in 3..=20 {
            for orders in 1..=gavel_protocol::MAX_ORDERINGS.min(2 * options) {
                let distinct: HashSet<_> = (0..orders).map(|wave| order(options, orders, wave)).collect();
                assert_eq!(distinct.len(), orders, "{options} options");
            }
        }
    }
}
