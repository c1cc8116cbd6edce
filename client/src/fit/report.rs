//! How well a head does on labels that it had not seen, beside what one could do without it.

use gavel_protocol::{QuestionType, excerpt};
use serde::Serialize;

use super::lessons::Lesson;
use super::train::Trained;
use crate::calibration;
use crate::terminal::{counted, percent};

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
    commonest_label: String,
    commonest_label_share: f64,
    /// `None` if no sample was asked for, or the model answered none of it.
    unfitted: Option<Comparison>,
    pub helped: bool,
    strength: f64,
    temperature: f64,
}

/// The model's own answers and the head's held-out ones, on the same sample.
#[derive(Serialize)]
struct Comparison {
    rows: usize,
    accuracy: f64,
    fitted_accuracy: f64,
}

impl Report {
    /// `sample` has the index of each item that the model answered unfitted, and whether it was right.
    pub fn new(lesson: &Lesson, trained: &Trained, sample: &[(usize, bool)]) -> Self {
        let is_right = |index: usize| {
            trained.held_out[index].is_some_and(|guess| guess.option == lesson.items[index].option)
        };
        let guessed =
            trained.held_out.iter().enumerate().filter_map(|(index, guess)| Some((index, (*guess)?)));
        let claims: Vec<_> =
            guessed.clone().map(|(index, guess)| (guess.probability, is_right(index))).collect();
        let accuracy = share(claims.iter().map(|&(_, is_right)| is_right));

        let mut counts = vec![0; lesson.question.options.len()];
        for (index, _) in guessed {
            counts[lesson.items[index].option] += 1;
        }
        let commonest = (0..counts.len()).rev().max_by_key(|&option| counts[option]).unwrap_or(0);
        let commonest_label_share = counts[commonest] as f64 / claims.len() as f64;
        let unfitted = (!sample.is_empty()).then(|| Comparison {
            rows: sample.len(),
            accuracy: share(sample.iter().map(|&(_, is_right)| is_right)),
            fitted_accuracy: share(sample.iter().map(|&(index, _)| is_right(index))),
        });
        // The best of several strengths beats the commonest label a little even on noise.
        let standard_error =
            (commonest_label_share * (1.0 - commonest_label_share) / claims.len() as f64).sqrt();
        let beats_commonest = accuracy > commonest_label_share + 2.0 * standard_error;
        Self {
            question: lesson.question.id.clone(),
            kind: lesson.question.kind,
            labels: lesson.items.len(),
            held_out: claims.len(),
            accuracy,
            calibration_error: calibration::error(&calibration::bins(claims.iter().copied())),
            commonest_label: lesson.question.options[commonest].clone(),
            commonest_label_share,
            helped: beats_commonest && unfitted.as_ref().is_none_or(Comparison::favours_the_head),
            unfitted,
            strength: trained.strength,
            temperature: trained.temperature,
        }
    }

    pub fn render(&self) -> String {
        let mut lines = vec![
            format!(
                "Question `{}` ({}), {}",
                excerpt(&self.question),
                self.kind.name(),
                counted(self.labels, "label")
            ),
            format!(
                "  fitted, held out   {:>6}  of {}; calibration error {:.3}",
                percent(self.accuracy),
                counted(self.held_out, "row"),
                self.calibration_error
            ),
            match &self.unfitted {
                Some(sample) => format!(
                    "  unfitted           {:>6}  of a sample of {}, where the head has {}",
                    percent(sample.accuracy),
                    sample.rows,
                    percent(sample.fitted_accuracy)
                ),
                None => "  unfitted                -  not measured".into(),
            },
            format!(
                "  commonest label    {:>6}  `{}`",
                percent(self.commonest_label_share),
                excerpt(&self.commonest_label)
            ),
        ];
        if !self.helped {
            let verdict = match &self.unfitted {
                Some(sample) if !sample.favours_the_head() => "no better than the model's own answers",
                _ => "not clearly better than always answering the commonest label",
            };
            lines.push(format!("  Fitting did not help: the head is {verdict}."));
            lines.push("  Check the labels, add more of them, or fit a larger model.".into());
        }
        lines.join("\n") + "\n"
    }
}

impl Comparison {
    fn favours_the_head(&self) -> bool {
        self.fitted_accuracy > self.accuracy
    }
}

fn share(verdicts: impl ExactSizeIterator<Item = bool>) -> f64 {
    let count = verdicts.len();
    verdicts.filter(|&verdict| verdict).count() as f64 / count as f64
}
