//! The files that `--save` and `--wrong` name.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Result, ensure};
use gavel_protocol::Content;

use super::run::{self, Run};
use super::{Args, wrong};
use crate::destination::{Destination, is_same_file};
use crate::journal::{self, Journal};
use crate::server::Reply;
use crate::sheet::Form;
use crate::terminal::{counted, note};

pub struct Outputs<'a> {
    save: Option<Save>,
    wrong: Option<(&'a Path, Destination)>,
}

struct Save {
    destination: Destination,
    /// How many answers the saved run that is there has.
    earlier_answers: usize,
    /// Whether `--against` names it too.
    is_baseline: bool,
}

impl<'a> Outputs<'a> {
    /// Checks both files before anything is asked, so that a mistake in them does not waste a long run.
    pub fn new(args: &'a Args, journal: &Journal<Reply>) -> Result<Self> {
        let inputs = [Some(&*args.file), args.labelled.questions_file(), args.server.key_file()];
        let mut inputs = Vec::from_iter(inputs.into_iter().flatten());
        let save = args.save.as_deref().map(|path| Save::new(path, &inputs, args)).transpose()?;
        let Some(path) = args.wrong.as_deref() else { return Ok(Self { save, wrong: None }) };

        Form::named_by(path)?;
        let resume_file = args.save.as_deref().map(journal::path_beside);
        inputs.extend(args.against.as_deref().into_iter().chain(resume_file.as_deref()));
        let wrong = Destination::new("--wrong", path, &inputs, args.overwrite)?;
        let is_save = save.as_ref().is_some_and(|save| save.destination.path() == wrong.path());
        ensure!(!is_save, "--save and --wrong name the same file");
        wrong.ensure_replaceable(journal.answered_in(&wrong).is_some(), "may hold your corrections")?;
        Ok(Self { save, wrong: Some((path, wrong)) })
    }

    /// Writes `--wrong`, and gives whether it holds everything. `states` are by their hash.
    pub fn write_wrong(
        &self,
        run: &Run,
        states: &HashMap<String, &Content>,
        journal: &mut Journal<Reply>,
    ) -> Result<bool> {
        let Some((path, destination)) = &self.wrong else { return Ok(true) };
        let mistakes = Vec::from_iter(run.answers.iter().filter(|graded| !graded.is_right()));
        let count = mistakes.len();
        let (sink, problems) = wrong::write(destination.sink()?, Form::named_by(path)?, mistakes, states)?;
        let draft = sink.into_draft();
        journal.record_output(&draft, count)?;
        destination.replace(draft, None)?;
        for (line, problem) in &problems {
            note(format!("{}, for line {line}: {problem}", path.display()));
        }
        note(format!("Wrote {} to {}.", counted(count, "wrong answer"), path.display()));
        Ok(problems.is_empty())
    }

    /// Writes `--save`. `has_passed` is whether the run passed its comparison with `--against`.
    pub fn save(&self, run: &Run, has_passed: bool) -> Result<()> {
        let Some(Save { destination, earlier_answers, is_baseline }) = &self.save else { return Ok(()) };
        // Even with --overwrite: a script that runs again would otherwise pass the check that it has just failed.
        if *is_baseline && !has_passed {
            note("The run failed its comparison, so it does not replace the one that it was compared with.");
            return Ok(());
        }
        let is_worse = !run.failed.is_empty() && run.answers.len() < *earlier_answers;
        let loss = format!(
            "it has more answers than this run, in which {} failed",
            counted(run.failed.len(), "row")
        );
        destination.replace(destination.draft_of(&run.to_json())?, is_worse.then_some(&loss))
    }
}

impl Save {
    fn new(path: &Path, inputs: &[&Path], args: &Args) -> Result<Self> {
        let destination = Destination::new("--save", path, inputs, args.overwrite)?;
        let earlier = destination.read().and_then(|text| run::parse("", &text).ok().flatten());
        destination.ensure_replaceable(earlier.is_some(), "is not a saved run")?;
        Ok(Self {
            destination,
            earlier_answers: earlier.map_or(0, |earlier| earlier.answers.len()),
            is_baseline: args.against.as_deref().is_some_and(|against| is_same_file(against, path)),
        })
    }
}
