//! What each read of a request means, and the arithmetic from its logits to a distribution.
//!
//! All of it is in f64, and none of it depends on the order of a question's options, to the bit.
//! A logit that is not finite makes its question's probabilities NaN.

use gavel_protocol::{Distribution, QuestionType, Request, first_maximum};

use super::PromptError;
use super::temperature::Temperatures;
use crate::row::Row;

/// Turns the logits of one request's reads into its answers.
#[derive(Clone, Debug)]
pub struct Readout {
    /// Each with its temperature.
    reads: Vec<(Meaning, f64)>,
    /// For each question, whether its answer tells how well the orders agree.
    reports_agreement: Vec<bool>,
}

#[derive(Clone, Debug)]
pub enum Meaning {
    /// Label `i` stands for the request's option `order[i]`.
    Options { question: usize, order: Vec<usize> },
    /// No, then yes. A score's levels are read lowest first.
    Level { question: usize },
}

/// Where a layout puts its rows.
pub struct Plan<'a> {
    request: &'a Request,
    temperatures: &'a Temperatures,
    sink: &'a mut dyn FnMut(Row) -> Result<(), PromptError>,
    reads: Vec<(Meaning, f64)>,
}

impl Readout {
    pub fn heap_bytes(&self) -> u64 {
        let order = |(meaning, _): &(Meaning, f64)| match meaning {
            Meaning::Options { order, .. } => 32 + 8 * order.len(),
            Meaning::Level { .. } => 0,
        };
        (self.reads.iter().map(order).sum::<usize>() + 48 * self.reads.capacity() + 512) as u64
    }

    /// Takes one list of logits for each read, in the order that the rows were given.
    pub fn distributions(&self, logits: &[Vec<f32>]) -> Vec<Distribution> {
        let mut orders = vec![Vec::new(); self.reports_agreement.len()];
        let mut levels = vec![Vec::new(); self.reports_agreement.len()];
        for ((meaning, temperature), logits) in self.reads.iter().zip(logits) {
            let shown = log_softmax(logits, *temperature);
            match meaning {
                Meaning::Level { question } => levels[*question].push(shown[1]),
                Meaning::Options { question, order } => {
                    let mut by_option = vec![f64::NAN; order.len()];
                    order.iter().zip(shown).for_each(|(&option, log_p)| by_option[option] = log_p);
                    orders[*question].push(by_option);
                }
            }
        }
        let questions = orders.iter().zip(&levels).zip(&self.reports_agreement);
        let distributions = questions.map(|((orders, levels), &reports_agreement)| {
            let probabilities = softmax(&if levels.is_empty() { mean(orders) } else { levels.clone() });
            let winner = first_maximum(&probabilities);
            let agreeing = orders.iter().filter(|order| first_maximum(order) == winner).count();
            Distribution {
                probabilities,
                level_fit: levels.iter().map(|log_p| log_p.exp()).collect(),
                agreement: reports_agreement.then(|| agreeing as f64 / orders.len() as f64),
            }
        });
        distributions.collect()
    }
}

/// An ensemble's answers: its parts' probabilities, averaged with equal weight.
pub fn average(mut parts: Vec<Vec<Distribution>>) -> Vec<Distribution> {
    if parts.len() < 2 {
        return parts.pop().unwrap_or_default();
    }
    let averaged = (0..parts[0].len()).map(|question| {
        let answers = || parts.iter().filter_map(|part| part.get(question));
        let probabilities: Vec<_> = answers().map(|answer| answer.probabilities.clone()).collect();
        let agreement: Option<f64> = answers().map(|answer| answer.agreement).sum();
        Distribution {
            probabilities: normalised(mean(&probabilities)),
            // A part's fits do not describe the average.
            level_fit: Vec::new(),
            agreement: agreement.map(|sum| sum / parts.len() as f64),
        }
    });
    averaged.collect()
}

impl<'a> Plan<'a> {
    pub fn new(
        request: &'a Request,
        temperatures: &'a Temperatures,
        sink: &'a mut dyn FnMut(Row) -> Result<(), PromptError>,
    ) -> Self {
        Self { request, temperatures, sink, reads: Vec::new() }
    }

    /// Adds a row, with a meaning for each of its reads.
    pub fn add(&mut self, row: Row, meanings: impl IntoIterator<Item = Meaning>) -> Result<(), PromptError> {
        let questions = &self.request.questions;
        for (read, meaning) in row.reads.iter().zip(meanings) {
            let (Meaning::Options { question, .. } | Meaning::Level { question }) = meaning;
            let kind = questions[question].criteria.question_type();
            self.reads.push((meaning, self.temperatures.of(kind, read.labels.len(), questions.len())));
        }
        (self.sink)(row)
    }

    pub fn finish(self) -> Readout {
        let kinds = self.request.questions.iter().map(|question| question.criteria.question_type());
        let reports = kinds.map(|kind| kind == QuestionType::Choice && self.request.orderings.is_some());
        Readout { reads: self.reads, reports_agreement: reports.collect() }
    }
}

fn log_softmax(logits: &[f32], temperature: f64) -> Vec<f64> {
    if !logits.iter().all(|logit| logit.is_finite()) {
        return vec![f64::NAN; logits.len()];
    }
    let top = f64::from(logits.iter().copied().fold(f32::MIN, f32::max));
    // The floor keeps sums finite at any temperature.
    let scaled = logits.iter().map(|&logit| ((f64::from(logit) - top) / temperature).max(-1e300));
    let log_total = scaled.clone().map(f64::exp).sum::<f64>().ln();
    scaled.map(|value| value - log_total).collect()
}

fn softmax(logs: &[f64]) -> Vec<f64> {
    let top = logs.iter().copied().fold(f64::MIN, f64::max);
    normalised(logs.iter().map(|log| (log - top).exp()).collect())
}

fn normalised(weights: Vec<f64>) -> Vec<f64> {
    let total = sorted_sum(weights.clone());
    weights.into_iter().map(|weight| weight / total).collect()
}

/// The mean of each column.
fn mean(rows: &[Vec<f64>]) -> Vec<f64> {
    let column = |at| rows.iter().map(|row| row.get(at).copied().unwrap_or(f64::NAN)).collect();
    (0..rows.first().map_or(0, Vec::len)).map(|at| sorted_sum(column(at)) / rows.len() as f64).collect()
}

/// The same bits for the same values in any order.
fn sorted_sum(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values.iter().sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answer(meanings: &[Meaning], temperature: f64, logits: &[Vec<f32>]) -> Distribution {
        let reads = meanings.iter().map(|meaning| (meaning.clone(), temperature)).collect();
        Readout { reads, reports_agreement: vec![false] }.distributions(logits).remove(0)
    }

    fn both_orders() -> [Meaning; 2] {
        [vec![0, 1], vec![1, 0]].map(|order| Meaning::Options { question: 0, order })
    }

    const LEVELS: [Meaning; 2] = [Meaning::Level { question: 0 }, Meaning::Level { question: 0 }];

    #[test]
    fn a_logit_that_is_not_finite_spoils_the_whole_answer() {
        for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            for meanings in [both_orders(), LEVELS] {
                let spoiled = answer(&meanings, 1.0, &[vec![1.0, 2.0], vec![bad, 0.0]]);
                let sound = answer(&meanings, 1.0, &[vec![1.0, 2.0], vec![3.0, 0.0]]);
                assert!(
                    average(vec![vec![sound], vec![spoiled]])[0].probabilities.iter().all(|p| p.is_nan())
                );
            }
        }
    }

    #[test]
    fn probabilities_sum_to_one_at_any_temperature() {
        for temperature in [5e-324, 1e-6, 1.0, f64::MAX] {
            for meanings in [both_orders(), LEVELS] {
                let p = answer(&meanings, temperature, &[vec![30.0, -4.0], vec![2.0, 1.0]]).probabilities;
                assert!((p[0] + p[1] - 1.0).abs() < 1e-12, "{p:?} at {temperature}");
            }
        }
    }
}
