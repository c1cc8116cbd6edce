//! What the fitted heads answer, so that drift shows. Every label comes from a fitted file, never from a request.

use std::collections::HashMap;

use gavel_protocol::FittedAnswer;
use gavel_protocol::fitted::UNFAMILIAR_BELOW;
use gavel_protocol::link::{Ready, Served, ServedHead};
use gavel_protocol::status::{HeadStatus, OptionStatus};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use super::Labels;

const CONFIDENCES: [f64; 11] = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99];

/// One answer of a head, as it is counted.
#[derive(Clone, Copy)]
pub(crate) struct HeadAnswer {
    pub answer: FittedAnswer,
    pub confidence: f64,
}

pub(crate) struct Heads {
    tallies: HashMap<HeadKey, Tally>,
    confidence: Family<Labels<2>, Histogram>,
}

/// A head's model, its file, and its place among that file's heads. It lasts through restarts.
type HeadKey = (Option<String>, String, usize);

#[derive(Clone)]
struct Tally {
    labels: Labels<2>,
    by_option: Vec<u64>,
    confidence_sum: f64,
    unfamiliar: u64,
}

impl Heads {
    pub fn new() -> Self {
        let histogram: fn() -> Histogram = || Histogram::new(CONFIDENCES);
        Self { tallies: HashMap::new(), confidence: Family::new_with_constructor(histogram) }
    }

    /// Counts answers that `served` gave. `ready` is its backend.
    pub fn count(&mut self, ready: &Ready, served: &Served, answers: &[HeadAnswer]) {
        for &HeadAnswer { answer, confidence } in answers {
            let key = key_of(served, answer.head);
            if !self.tallies.contains_key(&key) {
                self.forget_all_but(ready);
            }
            let tally =
                self.tallies.entry(key).or_insert_with(|| Tally::of(&served.fitting.heads[answer.head]));
            tally.by_option[answer.option] += 1;
            tally.confidence_sum += confidence;
            tally.unfamiliar += u64::from(answer.familiarity.is_some_and(|share| share < UNFAMILIAR_BELOW));
            self.confidence.get_or_create(&tally.labels).observe(confidence);
        }
    }

    pub fn status(&self, ready: &Ready) -> Vec<HeadStatus> {
        let status = |(served, index, head): (&Served, usize, &ServedHead)| {
            let tally = self.tallies.get(&key_of(served, index)).cloned().unwrap_or_else(|| Tally::of(head));
            let answers = tally.by_option.iter().sum();
            let option = |(at, option): (usize, &String)| OptionStatus {
                option: option.clone(),
                answers: tally.by_option[at],
                labels: head.training.as_ref().and_then(|training| training.labels.get(at).copied()),
            };
            HeadStatus {
                head: head.file.clone(),
                question: head.question.clone(),
                model: served.name.clone(),
                answers,
                options: head.options.iter().enumerate().map(option).collect(),
                mean_confidence: (answers > 0).then(|| tally.confidence_sum / answers as f64),
                unfamiliar: tally.unfamiliar,
                expected_unfamiliar_share: head.expected_unfamiliar_share,
                held_out_accuracy: head.training.as_ref().map(|training| training.accuracy),
            }
        };
        each_head(ready).map(status).collect()
    }

    /// Every series of a served head is there from the start, so that `increase()` sees its first answer.
    pub fn register(&self, registry: &mut Registry, heads: &[HeadStatus]) {
        let answers = Family::<Labels<3>, Counter>::default();
        let unfamiliar = Family::<Labels<2>, Counter>::default();
        let expected = Family::<Labels<2>, Gauge<f64, std::sync::atomic::AtomicU64>>::default();
        for status in heads {
            let labels = labels_of(&status.head, &status.question);
            for option in &status.options {
                let [head, question] = labels.clone();
                answers
                    .get_or_create(&[head, question, ("answer", option.option.clone())])
                    .inc_by(option.answers);
            }
            unfamiliar.get_or_create(&labels).inc_by(status.unfamiliar);
            if let Some(share) = status.expected_unfamiliar_share {
                expected.get_or_create(&labels).set(share);
            }
            drop(self.confidence.get_or_create(&labels));
        }
        registry.register("fitted_answers", "Each fitted head's answers, by option", answers);
        registry.register("fitted_confidence", "The confidence of those answers", self.confidence.clone());
        registry.register("fitted_unfamiliar", "Those with an x_familiarity under 0.05", unfamiliar);
        registry.register(
            "fitted_expected_unfamiliar_share",
            "Their share on texts like the labels",
            expected,
        );
    }

    /// Without this, the series of every head that was ever served would pile up.
    fn forget_all_but(&mut self, ready: &Ready) {
        let served = Vec::from_iter(each_head(ready).map(|(served, index, _)| key_of(served, index)));
        for (_, tally) in self.tallies.extract_if(|key, _| !served.contains(key)) {
            self.confidence.remove(&tally.labels);
        }
    }
}

impl Tally {
    fn of(head: &ServedHead) -> Self {
        Self {
            labels: labels_of(&head.file, &head.question),
            by_option: vec![0; head.options.len()],
            confidence_sum: 0.0,
            unfamiliar: 0,
        }
    }
}

fn each_head(ready: &Ready) -> impl Iterator<Item = (&Served, usize, &ServedHead)> {
    ready.models.iter().flat_map(|served| {
        served.fitting.heads.iter().enumerate().map(move |(index, head)| (served, index, head))
    })
}

fn key_of(served: &Served, index: usize) -> HeadKey {
    let heads = &served.fitting.heads;
    let file = &heads[index].file;
    (served.name.clone(), file.clone(), heads[..index].iter().filter(|head| head.file == *file).count())
}

fn labels_of(file: &str, question: &str) -> Labels<2> {
    [("head", file.into()), ("question", question.into())]
}
