//! The option orders of `orderings`: as given, reversed, then evenly spaced rotations and their reverses.
//!
//! Wave `w` is the whole request with every choice in its `w`-th order, so it reads exactly as a request
//! sent in that order would. A question that has no such order is shown as given, and not read again.

use gavel_protocol::{Content, Criteria, Question};

use super::readout::Meaning;

/// A question as one wave shows it.
pub struct ShownQuestion<'a> {
    /// Its options are in the request's order: see [`ShownQuestion::in_order`].
    pub question: &'a Question,
    /// Whether this wave wants its answer.
    pub is_read: bool,
    /// Its index in the request.
    pub index: usize,
    /// For each position, the option of the request that stands there.
    order: Vec<usize>,
}

/// Counts the distinct orders in which a question is read, if the request asks for `orderings`.
pub fn count(orderings: Option<usize>, question: &Question) -> usize {
    let distinct = match &question.criteria {
        // Rotating two options is the same as reversing them.
        Criteria::Choice(options) if options.len() == 2 => 2,
        Criteria::Choice(options) => 2 * options.len(),
        Criteria::Noul { .. } | Criteria::Score(_) => 1,
    };
    orderings.unwrap_or(1).min(distinct)
}

/// Counts the waves that read any of `questions`.
pub fn count_waves<'a>(orderings: Option<usize>, questions: impl IntoIterator<Item = &'a Question>) -> usize {
    questions.into_iter().map(|question| count(orderings, question)).max().unwrap_or(0)
}

pub fn waves(
    orderings: Option<usize>,
    questions: &[Question],
) -> impl Iterator<Item = Vec<ShownQuestion<'_>>> {
    (0..count_waves(orderings, questions)).map(move |wave| {
        let show = |(index, question)| ShownQuestion::new(question, index, count(orderings, question), wave);
        questions.iter().enumerate().map(show).collect()
    })
}

impl<'a> ShownQuestion<'a> {
    fn new(question: &'a Question, index: usize, orders: usize, wave: usize) -> Self {
        let is_read = wave < orders;
        let order = order(question.criteria.option_count(), orders, if is_read { wave } else { 0 });
        Self { question, is_read, index, order }
    }

    /// Gives this choice's `options` in the order that this wave shows them.
    pub fn in_order(&self, options: &'a [(String, Content)]) -> impl Iterator<Item = &'a (String, Content)> {
        debug_assert_eq!(options.len(), self.order.len());
        self.order.iter().map(move |&option| &options[option])
    }

    /// Describes a read with one label for each option, in the order shown. For a noul, false comes before
    /// true.
    pub fn options(&self) -> Meaning {
        Meaning::Options { question: self.index, order: self.order.clone() }
    }

    /// Describes a read with one label for each option, in reverse order.
    pub fn options_reversed(&self) -> Meaning {
        Meaning::Options { question: self.index, order: self.order.iter().rev().copied().collect() }
    }

    /// Describes a read that asks whether a score's next level fits, with the labels no and yes.
    pub fn level(&self) -> Meaning {
        Meaning::Level { question: self.index }
    }
}

fn order(options: usize, orders: usize, wave: usize) -> Vec<usize> {
    debug_assert!(wave < orders);
    // Each rotation serves two waves: forwards, then backwards.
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
