//! How well a head does on labels that it had not seen, beside what one could do without it.

use gavel_protocol::fitted::Training;
use gavel_protocol::{QuestionType, excerpt, first_maximum};
use serde::Serialize;

use super::label_sets::LabelSet;
use super::train::{Trained, is_clearly_worse};
use crate::calibration;
use crate::terminal::{counted, percent};

/// Of more options than this, those with the lowest recall are shown.
const LISTED_OPTIONS: usize = 8;
/// A head is of use for its ranking alone if its AUROC is this high, and this many standard errors above chance.
const USEFUL_AUROC: f64 = 0.7;
const CLEAR_STANDARD_ERRORS: f64 = 2.5;

#[derive(Serialize)]
pub struct Report {
    pub question: String,
    #[serde(rename = "type")]
    kind: QuestionType,
    labels: usize,
    /// How many of the labels were answered by a head that had not seen them.
    held_out: usize,
    accuracy: f64,
    calibration_error: f64,
    /// The mean over the options of how well an option's probability tells its rows from the others.
    auroc: Option<f64>,
    by_option: Vec<OptionReport>,
    commonest_label: String,
    commonest_label_share: f64,
    /// `None` if no sample was asked for, or the model answered none of it.
    unfitted: Option<Comparison>,
    pub helped: bool,
    strength: f64,
    temperature: f64,
    used_names: bool,
    /// How many unlabelled texts there were, and whether the head learned from them.
    unlabelled: usize,
    used_unlabelled: bool,
    #[serde(skip)]
    beats_commonest: bool,
}

#[derive(Serialize)]
struct OptionReport {
    option: String,
    labels: usize,
    /// The share of its held-out rows that were answered with it.
    recall: Option<f64>,
}

/// The model's own answers and the head's held-out ones, on the same sample.
#[derive(Serialize)]
struct Comparison {
    rows: usize,
    accuracy: f64,
    fitted_accuracy: f64,
    #[serde(skip)]
    head_is_worse: bool,
}

/// A held-out row's label and probabilities.
type HeldOut<'a> = (usize, &'a [f64]);

impl Report {
    /// `sample` has the index of each item that the model answered unfitted, and whether it was right.
    pub fn new(set: &LabelSet, trained: &Trained, unlabelled: usize, sample: &[(usize, bool)]) -> Self {
        let row = |index: usize| Some((set.items[index].option, trained.held_out[index].as_deref()?));
        // In the order of their hashes, so that the order of the file cannot change the last bit of a sum.
        let mut order = Vec::from_iter(0..set.items.len());
        order.sort_by_key(|&index| (&set.items[index].state, set.items[index].option));
        let held_out: Vec<HeldOut> = order.into_iter().filter_map(row).collect();
        let claims = held_out
            .iter()
            .map(|&row @ (_, probabilities)| (probabilities[first_maximum(probabilities)], is_right(row)));
        let accuracy = share(held_out.iter().copied().map(is_right)).unwrap_or(0.0);

        let labels = set.distinct_labels();
        let of_option = |option: usize| held_out.iter().copied().filter(move |&(label, _)| label == option);
        let by_option = set.question.options.iter().enumerate().map(|(index, option)| OptionReport {
            option: option.clone(),
            labels: labels[index],
            recall: share(of_option(index).map(is_right)),
        });
        let commonest = (0..labels.len()).rev().max_by_key(|&option| of_option(option).count()).unwrap_or(0);
        let commonest_label_share = of_option(commonest).count() as f64 / held_out.len() as f64;
        // The best of several settings beats the commonest label a little even on noise.
        let standard_error =
            (commonest_label_share * (1.0 - commonest_label_share) / held_out.len() as f64).sqrt();
        let beats_commonest = accuracy > commonest_label_share + 2.0 * standard_error;
        let ranking = ranking(&held_out, labels.len());
        let ranks_well = ranking
            .is_some_and(|(auroc, error)| auroc >= USEFUL_AUROC.max(0.5 + CLEAR_STANDARD_ERRORS * error));
        let verdicts = Vec::from_iter(
            sample.iter().map(|&(index, unfitted)| (row(index).is_some_and(is_right), unfitted)),
        );
        let unfitted = Comparison::of(&verdicts);
        Self {
            question: set.question.id.clone(),
            kind: set.question.kind,
            labels: set.items.len(),
            held_out: held_out.len(),
            accuracy,
            calibration_error: calibration::error(&calibration::bins(claims)),
            auroc: ranking.map(|(auroc, _)| auroc),
            by_option: by_option.collect(),
            commonest_label: set.question.options[commonest].clone(),
            commonest_label_share,
            helped: (beats_commonest || ranks_well)
                && !unfitted.as_ref().is_some_and(|sample| sample.head_is_worse),
            unfitted,
            strength: trained.strength,
            temperature: trained.temperature,
            used_names: trained.used_names,
            unlabelled,
            used_unlabelled: trained.used_unlabelled,
            beats_commonest,
        }
    }

    /// Gives what the fitted file records of this.
    pub fn training(&self) -> Training {
        Training {
            labels: self.by_option.iter().map(|option| option.labels).collect(),
            unlabelled: if self.used_unlabelled { self.unlabelled } else { 0 },
            held_out: self.held_out,
            accuracy: self.accuracy,
            calibration_error: self.calibration_error,
        }
    }

    pub fn render(&self) -> String {
        let (id, kind, labels) = (excerpt(&self.question), self.kind.name(), counted(self.labels, "label"));
        let more = if self.used_unlabelled {
            format!(" and {}", counted(self.unlabelled, "unlabelled text"))
        } else {
            String::new()
        };
        let (accuracy, rows) = (percent(self.accuracy), counted(self.held_out, "row"));
        let mut lines = vec![
            format!("Question `{id}` ({kind}), {labels}{more}"),
            format!(
                "  fitted, held out   {accuracy:>6}  of {rows}; calibration error {:.3}",
                self.calibration_error
            ),
            self.unfitted
                .as_ref()
                .map_or("  unfitted                -  not measured".into(), Comparison::render),
            format!(
                "  commonest label    {:>6}  `{}`",
                percent(self.commonest_label_share),
                excerpt(&self.commonest_label)
            ),
        ];
        lines
            .extend(self.auroc.map(|auroc| format!("  ranking (AUROC)    {auroc:6.3}  where 0.5 is chance")));
        lines.extend(self.recalls());
        lines.extend(self.verdict().iter().map(|sentence| format!("  {sentence}")));
        lines.join("\n") + "\n"
    }

    fn recalls(&self) -> Vec<String> {
        let mut options =
            Vec::from_iter(self.by_option.iter().filter_map(|option| Some((option.recall?, option))));
        options.sort_by(|a, b| a.0.total_cmp(&b.0));
        let title = if options.len() > LISTED_OPTIONS { "lowest recall" } else { "recall" };
        let line = |(place, &(recall, option)): (usize, &(f64, &OptionReport))| {
            let (title, labels) = (if place == 0 { title } else { "" }, counted(option.labels, "label"));
            format!("  {title:19}{:>6}  `{}`, {labels}", percent(recall), excerpt(&option.option))
        };
        options.iter().take(LISTED_OPTIONS).enumerate().map(line).collect()
    }

    fn verdict(&self) -> Vec<&'static str> {
        let mut sentences = Vec::new();
        if self.unlabelled > 0 && !self.used_unlabelled {
            sentences.push("The unlabelled texts made the head worse, so it does not use them.");
        }
        if !self.helped {
            sentences.push(match &self.unfitted {
                Some(sample) if sample.head_is_worse => "Fitting did not help: the head is worse than the model's own answers.",
                _ => "Fitting did not help: the head is not clearly better than always answering the commonest label.",
            });
            sentences.push("Check the labels, add more of them, or fit a larger model.");
        } else if !self.beats_commonest {
            sentences.push("The head ranks rows well, but a rare option seldom comes first.");
            sentences.push("Sort by that option's probability, or act on a threshold below a half.");
        }
        sentences
    }
}

impl Comparison {
    /// Takes whether the head and the model were right on each row.
    fn of(verdicts: &[(bool, bool)]) -> Option<Self> {
        Some(Self {
            rows: verdicts.len(),
            accuracy: share(verdicts.iter().map(|&(_, unfitted)| unfitted))?,
            fitted_accuracy: share(verdicts.iter().map(|&(fitted, _)| fitted))?,
            head_is_worse: is_clearly_worse(verdicts.iter().copied()),
        })
    }

    fn render(&self) -> String {
        let (unfitted, fitted) = (percent(self.accuracy), percent(self.fitted_accuracy));
        format!(
            "  unfitted           {unfitted:>6}  of a sample of {}, where the head has {fitted}",
            self.rows
        )
    }
}

/// Gives the mean AUROC of each option against the rest, and its standard error if the head knew nothing.
fn ranking(held_out: &[HeldOut], options: usize) -> Option<(f64, f64)> {
    let of_option = |option: usize| {
        let of_rows = |is_own: bool| {
            held_out
                .iter()
                .filter(move |&&(label, _)| (label == option) == is_own)
                .map(move |(_, p)| p[option])
        };
        let mut others = Vec::from_iter(of_rows(false));
        others.sort_by(f64::total_cmp);
        // A tie counts as a half.
        let beaten = |own: f64| {
            (others.partition_point(|&p| p < own) + others.partition_point(|&p| p <= own)) as f64 / 2.0
        };
        let pairs = (of_rows(true).count() * others.len()) as f64;
        (pairs > 0.0).then(|| {
            (of_rows(true).map(beaten).sum::<f64>() / pairs, (held_out.len() + 1) as f64 / (12.0 * pairs))
        })
    };
    let (aurocs, variances): (Vec<f64>, Vec<f64>) = (0..options).filter_map(of_option).unzip();
    let count = aurocs.len() as f64;
    // Of two options, each says all that the other does, which doubles the variance of their mean.
    (count > 0.0)
        .then(|| (aurocs.iter().sum::<f64>() / count, (2.0 * variances.iter().sum::<f64>()).sqrt() / count))
}

fn is_right((label, probabilities): HeldOut) -> bool {
    first_maximum(probabilities) == label
}

fn share(verdicts: impl Iterator<Item = bool>) -> Option<f64> {
    let (count, right) =
        verdicts.fold((0, 0), |(count, right), is_right| (count + 1, right + u32::from(is_right)));
    (count > 0).then(|| f64::from(right) / f64::from(count))
}
