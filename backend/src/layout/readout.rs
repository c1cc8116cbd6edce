//! What each read of a request means, and the arithmetic from its logits to a distribution.
//!
//! All of it is in f64, and none of it depends on the order of a question's options, to the bit.
//! A logit that is not finite makes its question's probabilities NaN.

use gavel_protocol::{Criteria, Distribution, Request, first_maximum};

/// The most that malloc adds to an allocation.
const MALLOC_OVERHEAD: usize = 32;
/// No log-probability is lower, so that sums of them stay finite at any temperature.
const LOWEST_LOG: f64 = -1e300;

/// Turns the logits of one request's reads into its answers.
#[derive(Clone, Debug)]
pub struct Readout {
    /// What each read means, and its temperature.
    reads: Vec<(Meaning, f64)>,
    /// For each question, whether its answer tells how well the orders agree.
    reports_agreement: Vec<bool>,
}

#[derive(Clone, Debug)]
pub enum Meaning {
    /// Label `i` stands for the request's option `order[i]`.
    Options { question: usize, order: Vec<usize> },
    /// Whether one level of a score fits: the labels are no, then yes. Levels are read lowest first.
    Level { question: usize },
}

impl Readout {
    /// Has no reads yet.
    pub fn of(request: &Request) -> Self {
        let is_choice =
            request.questions.iter().map(|question| matches!(question.criteria, Criteria::Choice(_)));
        let reports_agreement = is_choice.map(|is_choice| is_choice && request.orderings.is_some()).collect();
        Self { reads: Vec::new(), reports_agreement }
    }

    pub fn add_read(&mut self, meaning: Meaning, temperature: f64) {
        self.reads.push((meaning, temperature));
    }

    /// An upper bound on the memory that any layout's readout of `request` takes while it is built.
    pub(super) fn building_bytes(request: &Request) -> u64 {
        // A list that grows by doubling holds three slots for an item at its peak.
        const READ_BYTES: usize = 3 * size_of::<(Meaning, f64)>() + MALLOC_OVERHEAD;
        // The `instruct` layout reads a question twice of its own accord.
        const USUAL_READS: usize = 2;
        let mut bytes = 0;
        for question in &request.questions {
            let reads = match &question.criteria {
                Criteria::Choice(_) => request.orderings.unwrap_or(USUAL_READS),
                Criteria::Noul { .. } => USUAL_READS,
                Criteria::Score(levels) => levels.len(),
            };
            bytes += reads * (READ_BYTES + question.criteria.option_count() * size_of::<usize>());
        }
        bytes as u64
    }

    /// The memory that it holds, with malloc's overhead.
    pub fn heap_bytes(&self) -> u64 {
        let mut bytes = self.reads.capacity() * size_of::<(Meaning, f64)>() + MALLOC_OVERHEAD;
        bytes += self.reports_agreement.capacity() + MALLOC_OVERHEAD;
        for (meaning, _) in &self.reads {
            if let Meaning::Options { order, .. } = meaning {
                bytes += order.capacity() * size_of::<usize>() + MALLOC_OVERHEAD;
            }
        }
        bytes as u64
    }

    /// Takes one list of logits for each read, in the order that the rows were given.
    pub fn distributions(&self, logits: &[Vec<f32>]) -> Vec<Distribution> {
        debug_assert_eq!(logits.len(), self.reads.len());
        // For each question: the log-probabilities of its options in each order, and of each level's fit.
        let mut orders = vec![Vec::new(); self.reports_agreement.len()];
        let mut levels = vec![Vec::new(); self.reports_agreement.len()];
        for ((meaning, temperature), logits) in self.reads.iter().zip(logits) {
            let shown = log_softmax(logits, *temperature);
            match meaning {
                Meaning::Level { question } => {
                    let yes = shown[1];
                    levels[*question].push(yes);
                }
                Meaning::Options { question, order } => {
                    let mut by_option = vec![f64::NAN; order.len()];
                    for (&option, log_p) in order.iter().zip(shown) {
                        by_option[option] = log_p;
                    }
                    orders[*question].push(by_option);
                }
            }
        }
        let mut distributions = Vec::new();
        for ((orders, levels), &reports_agreement) in orders.iter().zip(&levels).zip(&self.reports_agreement)
        {
            // The levels' fits are normalised, as by `combine_isolated` in Decider's systemone.py.
            let probabilities = if levels.is_empty() { softmax(&mean(orders)) } else { softmax(levels) };
            let agreement = if reports_agreement { Some(agreement(orders, &probabilities)) } else { None };
            let level_fit = levels.iter().map(|log_p| log_p.exp()).collect();
            distributions.push(Distribution { probabilities, level_fit, agreement, fitted: None });
        }
        distributions
    }
}

/// The share of the orders that choose the option that wins overall.
fn agreement(orders: &[Vec<f64>], probabilities: &[f64]) -> f64 {
    let winner = first_maximum(probabilities);
    let agreeing = orders.iter().filter(|order| first_maximum(order) == winner).count();
    agreeing as f64 / orders.len() as f64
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
            fitted: None,
        }
    });
    averaged.collect()
}

fn log_softmax(logits: &[f32], temperature: f64) -> Vec<f64> {
    if !logits.iter().all(|logit| logit.is_finite()) {
        return vec![f64::NAN; logits.len()];
    }
    let top = f64::from(logits.iter().copied().fold(f32::MIN, f32::max));
    let scaled = logits.iter().map(|&logit| ((f64::from(logit) - top) / temperature).max(LOWEST_LOG));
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

/// The mean of the lists, position by position.
fn mean(lists: &[Vec<f64>]) -> Vec<f64> {
    if let [only] = lists {
        return only.clone();
    }
    let column = |at| lists.iter().map(|list| list.get(at).copied().unwrap_or(f64::NAN)).collect();
    (0..lists.first().map_or(0, Vec::len)).map(|at| sorted_sum(column(at)) / lists.len() as f64).collect()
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
