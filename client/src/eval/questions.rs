//! Where each question goes wrong: by option, by pair of options, and by confidence.

use indexmap::IndexMap;
use serde::Serialize;

use super::graded::Graded;
use super::metrics::Metrics;
use super::threshold::{Threshold, accepted_and_wrong};
use crate::answer::Question;

const LISTED_CONFUSIONS: usize = 10;
const CONFIDENCES: [f64; 8] = [0.0, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99];
/// A model is stuck if it gives one answer to at least this share of enough rows, and far more often than the labels do.
const STUCK_SHARE: f64 = 0.9;
const STUCK_EXCESS: f64 = 0.05;
const STUCK_LEAST_ANSWERS: usize = 10;

#[derive(Serialize)]
pub struct QuestionResults {
    #[serde(flatten)]
    pub question: Question,
    /// The fitted file that answered it, if one did.
    pub fitted: Option<String>,
    #[serde(flatten)]
    pub metrics: Metrics,
    pub commonest_label: Share,
    pub commonest_answer: Share,
    /// Whether the model gives nearly every row the same answer, though the labels differ.
    pub is_stuck: bool,
    pub by_option: Vec<OptionResults>,
    /// The commonest first.
    pub confusions: Vec<Confusion>,
    pub coverage: Vec<Coverage>,
    pub threshold: Option<Threshold>,
}

#[derive(Serialize)]
pub struct Share {
    pub option: String,
    pub count: usize,
    pub share: f64,
}

#[derive(Serialize)]
pub struct OptionResults {
    pub option: String,
    /// How many rows have it as their label, and how many as their answer.
    pub labels: usize,
    pub answers: usize,
    pub precision: Option<f64>,
    pub recall: Option<f64>,
}

#[derive(Serialize)]
pub struct Confusion {
    pub expected: String,
    pub answered: String,
    pub count: usize,
}

/// What acting on the answers with at least this confidence would do.
#[derive(Serialize)]
pub struct Coverage {
    pub confidence: f64,
    pub accepted: usize,
    pub coverage: f64,
    pub error_rate: Option<f64>,
}

/// Answers belong to one question if they have its id, its type and its options, which a choice may have in any order.
pub fn by_question(answers: &[Graded], target_error: f64) -> Vec<QuestionResults> {
    let mut groups: IndexMap<_, Vec<&Graded>> = IndexMap::new();
    for graded in answers {
        let question = &graded.question;
        groups
            .entry((&question.id, question.kind, question.options_in_any_order()))
            .or_default()
            .push(graded);
    }
    groups.values().map(|answers| QuestionResults::of(answers, target_error)).collect()
}

impl QuestionResults {
    fn of(answers: &[&Graded], target_error: f64) -> Self {
        let question = answers[0].question.clone();
        let options = &question.options;
        // `counts[label][answer]`
        let mut counts = vec![vec![0; options.len()]; options.len()];
        for graded in answers {
            let own = |option| question.same_option(&graded.question, option);
            counts[own(graded.expected)][own(graded.answer.pick())] += 1;
        }
        let by_option: Vec<_> =
            (0..options.len()).map(|option| OptionResults::of(&counts, options, option)).collect();
        let commonest = |count_of: fn(&OptionResults) -> usize| {
            // `max_by_key` takes the last of equals, so reversing lets the earliest win a tie.
            by_option.iter().rev().max_by_key(|results| count_of(results)).expect("a question has options")
        };
        let share = |option: &str, count| Share {
            option: option.into(),
            count,
            share: count as f64 / answers.len() as f64,
        };
        let most_labelled = commonest(|results| results.labels);
        let most_answered = commonest(|results| results.answers);
        let commonest_answer = share(&most_answered.option, most_answered.answers);
        let excess = commonest_answer.share - most_answered.labels as f64 / answers.len() as f64;
        Self {
            fitted: answers.iter().find_map(|graded| graded.answer.fitted.clone()),
            metrics: Metrics::of(answers),
            commonest_label: share(&most_labelled.option, most_labelled.labels),
            is_stuck: answers.len() >= STUCK_LEAST_ANSWERS
                && commonest_answer.share >= STUCK_SHARE
                && excess >= STUCK_EXCESS,
            commonest_answer,
            confusions: confusions(&counts, options),
            coverage: CONFIDENCES.iter().map(|&confidence| Coverage::of(answers, confidence)).collect(),
            threshold: Threshold::of(answers, target_error),
            by_option,
            question,
        }
    }
}

impl OptionResults {
    fn of(counts: &[Vec<usize>], options: &[String], option: usize) -> Self {
        let right = counts[option][option];
        let labels = counts[option].iter().sum();
        let answers = counts.iter().map(|row| row[option]).sum();
        Self {
            option: options[option].clone(),
            labels,
            answers,
            precision: ratio(right, answers),
            recall: ratio(right, labels),
        }
    }
}

impl Coverage {
    fn of(answers: &[&Graded], confidence: f64) -> Self {
        let (accepted, wrong) = accepted_and_wrong(answers, confidence);
        let coverage = accepted as f64 / answers.len() as f64;
        Self { confidence, accepted, coverage, error_rate: ratio(wrong, accepted) }
    }
}

fn confusions(counts: &[Vec<usize>], options: &[String]) -> Vec<Confusion> {
    let mut confusions = Vec::new();
    for (label, row) in counts.iter().enumerate() {
        for (answer, &count) in row.iter().enumerate() {
            if answer != label && count > 0 {
                confusions.push(Confusion {
                    expected: options[label].clone(),
                    answered: options[answer].clone(),
                    count,
                });
            }
        }
    }
    confusions.sort_by_key(|confusion| std::cmp::Reverse(confusion.count));
    confusions.truncate(LISTED_CONFUSIONS);
    confusions
}

fn ratio(part: usize, whole: usize) -> Option<f64> {
    if whole == 0 { None } else { Some(part as f64 / whole as f64) }
}
