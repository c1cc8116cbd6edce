//! The fitted file that `fit` writes, and the one that it takes the place of.

use std::path::Path;

use anyhow::{Result, ensure};
use gavel_protocol::excerpt;
use gavel_protocol::fitted::{self, Fitted, Head, QuestionKey};

use crate::answer::Question;
use crate::destination::Destination;

pub struct Output {
    destination: Destination,
    /// The fitted file that is there now, and where it is kept once it is replaced.
    earlier: Option<(Fitted, Destination)>,
}

impl Output {
    /// Checks the file before anything is asked. A new fit may replace an earlier one, but no other file.
    pub fn new(path: &Path, inputs: &[&Path], overwrite: bool) -> Result<Self> {
        let destination = Destination::new("--output", path, inputs, overwrite)?;
        let earlier = fitted_in(&destination);
        destination.ensure_replaceable(earlier.is_some(), "is not a fitted file")?;
        let Some(earlier) = earlier else { return Ok(Self { destination, earlier: None }) };

        let previous_path = path.with_added_extension("previous");
        let previous = Destination::new("--output", &previous_path, inputs, false)?;
        // --overwrite is about the output alone, so it does not help here.
        ensure!(
            previous.path() != destination.path()
                && (previous.digest().is_none() || fitted_in(&previous).is_some()),
            "{} is not an earlier fitted file, so {} cannot be kept there; move it away",
            previous_path.display(),
            path.display()
        );
        Ok(Self { destination, earlier: Some((earlier, previous)) })
    }

    /// Writes the file. With a `flaw`, or if it answers less than the earlier one, that takes `--overwrite`.
    pub fn write(&self, fitted: &Fitted, flaw: Option<String>) -> Result<()> {
        let (earlier, previous) =
            self.earlier.as_ref().map(|(earlier, previous)| (earlier, previous)).unzip();
        let loss = flaw.or_else(|| earlier?.heads.iter().find_map(|head| loss_of(head, &fitted.heads)));
        self.destination.replace_keeping(
            self.destination.draft_of(&fitted.to_json())?,
            loss.as_deref(),
            previous,
        )
    }
}

fn fitted_in(destination: &Destination) -> Option<Fitted> {
    Fitted::parse(&destination.read()?).ok()
}

/// Says what an earlier head answers and the new `heads` do not.
fn loss_of(earlier: &Head, heads: &[Head]) -> Option<String> {
    let key = |head: &Head| {
        fitted::parse_question(&head.id, &head.question).ok().map(|parsed| QuestionKey::of(&parsed))
    };
    let same_question = heads.iter().find(|head| key(head) == key(earlier));
    let id = excerpt(&earlier.id);
    let Some(successor) = same_question.or_else(|| heads.iter().find(|head| head.id == earlier.id)) else {
        return Some(format!("it has a head for `{id}`, and this fit has none"));
    };
    let label_count = |head: &Head| Some(head.training.as_ref()?.labels.iter().sum::<usize>());
    if let Some((before, now)) =
        label_count(earlier).zip(label_count(successor)).filter(|(before, now)| 2 * now < *before)
    {
        return Some(format!(
            "its head for `{id}` learned from {before} labels, and this fit has only {now}; give all your files"
        ));
    }
    let before = labelled_options(earlier)?;
    let is_lost =
        |(option, has_labels): &(String, bool)| !has_labels && before.contains(&(option.clone(), true));
    let (option, _) = labelled_options(successor)?.into_iter().find(is_lost)?;
    Some(format!("its head for `{id}` can answer `{}`, for which this fit has no labels", excerpt(&option)))
}

/// Gives each option of a head, and whether it had labels. In a file of version 1, one that had none has no weights.
fn labelled_options(head: &Head) -> Option<Vec<(String, bool)>> {
    let options = Question::new(&head.id, &head.question).ok()?.options;
    let rows = head.weights.chunks((head.weights.len() / options.len()).max(1));
    let has_labels: Vec<_> = match &head.training {
        Some(training) => training.labels.iter().map(|&count| count > 0).collect(),
        None => rows.map(|row| row.iter().any(|&weight| weight != 0.0)).collect(),
    };
    Some(options.iter().map(|option| option.trim().into()).zip(has_labels).collect())
}
