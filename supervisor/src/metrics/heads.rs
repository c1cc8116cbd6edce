//! What the fitted heads answer, so that drift shows. Every label comes from a fitted file, never from a request.

use gavel_protocol::FittedAnswer;
use gavel_protocol::fitted::UNFAMILIAR_BELOW;
use gavel_protocol::link::{Ready, Served};
use gavel_protocol::status::{HeadStatus, OptionStatus};
use indexmap::IndexMap;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;

use super::Labels;

pub(crate) struct Heads {
    /// In the order that they are served.
    tallies: IndexMap<HeadKey, HeadStatus>,
    confidence: Family<Labels<2>, Histogram>,
}

/// A head's model, its file, and its place among that file's heads. It lasts through restarts.
type HeadKey = (Option<String>, String, usize);

impl Heads {
    pub(super) fn new(confidence: Family<Labels<2>, Histogram>) -> Self {
        Self { tallies: IndexMap::new(), confidence }
    }

    /// Follows the heads of a new backend, and forgets the others. Those that stay keep their counts.
    pub fn serve(&mut self, ready: &Ready) {
        let mut earlier = std::mem::take(&mut self.tallies);
        for served in &ready.models {
            for index in 0..served.fitting.heads.len() {
                let key = key_of(served, index);
                let tally = earlier.swap_remove(&key).unwrap_or_else(|| empty_tally(served, index));
                self.tallies.insert(key, tally);
            }
        }
        for tally in earlier.values() {
            self.confidence.remove(&labels_of(tally));
        }
        for tally in self.tallies.values() {
            drop(self.confidence.get_or_create(&labels_of(tally)));
        }
    }

    /// Counts an answer that `served` gave, unless its head has been replaced since.
    pub fn count(&mut self, served: &Served, answer: FittedAnswer, confidence: f64) {
        let Some(tally) = self.tallies.get_mut(&key_of(served, answer.head)) else { return };
        tally.answers += 1;
        tally.options[answer.option].answers += 1;
        tally.unfamiliar += u64::from(answer.familiarity.is_some_and(|share| share < UNFAMILIAR_BELOW));
        let mean = tally.mean_confidence.get_or_insert(0.0);
        *mean += (confidence - *mean) / tally.answers as f64;
        self.confidence.get_or_create(&labels_of(tally)).observe(confidence);
    }

    pub fn status(&self) -> Vec<HeadStatus> {
        self.tallies.values().cloned().collect()
    }
}

fn empty_tally(served: &Served, index: usize) -> HeadStatus {
    let head = &served.fitting.heads[index];
    let option = |(at, option): (usize, &String)| OptionStatus {
        option: option.clone(),
        answers: 0,
        labels: head.training.as_ref().and_then(|training| training.labels.get(at).copied()),
    };
    HeadStatus {
        head: head.file.clone(),
        question: head.question.clone(),
        model: served.name.clone(),
        answers: 0,
        options: head.options.iter().enumerate().map(option).collect(),
        mean_confidence: None,
        unfamiliar: 0,
        expected_unfamiliar_share: head.expected_unfamiliar_share,
        held_out_accuracy: head.training.as_ref().map(|training| training.accuracy),
    }
}

fn key_of(served: &Served, index: usize) -> HeadKey {
    let heads = &served.fitting.heads;
    let file = &heads[index].file;
    (served.name.clone(), file.clone(), heads[..index].iter().filter(|head| head.file == *file).count())
}

pub(super) fn labels_of(status: &HeadStatus) -> Labels<2> {
    [("head", status.head.clone()), ("question", status.question.clone())]
}
