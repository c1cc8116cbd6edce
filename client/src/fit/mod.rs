//! `gavel fit`: trains a head for each labelled question, on features from a running server.

mod collect;
mod label_sets;
mod output;
mod report;
mod texts;
mod train;
mod unlabelled;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use gavel_protocol::fitted::{Fitted, Head};
use gavel_protocol::{QuestionType, excerpt};

use self::collect::{Collector, Features, Kept};
use self::label_sets::{Item, LabelSet};
use self::output::Output;
use self::report::Report;
use self::texts::Role;
use self::train::Trained;
use crate::features::is_embedding;
use crate::journal::Journal;
use crate::labelled::{Entry, LabelledArgs};
use crate::server::{Server, ServerArgs};
use crate::terminal::{self, counted, note, printable};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  gavel fit examples/messages.csv --questions examples/team.json --column text --label team=team --output team.fitted
  gavel fit labels.csv corrections.csv --unlabelled inbox.csv --questions team.json --column text --output team.fitted
  gavel fit labelled.jsonl --output all.fitted

FILE is read as `gavel eval` reads it. Run an interrupted command again to resume it.")]
pub struct Args {
    /// Labelled tables or labelled requests, or - for standard input. A later file's label for a text wins
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Also learn from this file's rows, which need no labels; may be repeated
    #[arg(long, value_name = "FILE")]
    unlabelled: Vec<PathBuf>,
    /// The fitted file to write or replace, for `gavel serve --fitted`. An earlier one is kept as FITTED.previous
    #[arg(short, long, value_name = "FITTED")]
    output: PathBuf,
    /// How many rows the unfitted model is tried on, for comparison; 0 skips that
    #[arg(long, value_name = "N", default_value_t = 50)]
    sample: usize,
    /// Replace the output, whatever it holds and however poor the new heads are
    #[arg(long)]
    overwrite: bool,
    /// Discard the features that an unfinished run has kept
    #[arg(long)]
    fresh: bool,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Requests in flight at once
    #[arg(short = 'j', long, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..=256))]
    concurrency: u16,
    #[command(flatten)]
    labelled: LabelledArgs,
    #[command(flatten)]
    server: ServerArgs,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let files = args.files.iter().chain(&args.unlabelled).map(PathBuf::as_path);
    let inputs: Vec<&Path> =
        files.chain(args.labelled.questions_file()).chain(args.server.key_file()).collect();
    let output = Output::new(&args.output, &inputs, args.overwrite)?;
    let entries = read_labelled(&args)?;
    let mut sets = label_sets::gather(&entries)?;
    let unlabelled = unlabelled::read(&args.unlabelled, &args.labelled, &sets)?;
    let workers = args.concurrency.into();
    let server = Server::new(&args.server, workers)?;
    let mut journal = Journal::open("fit", &args.output, args.fresh)?;
    let collector = Collector::new(&server, &sets[0], workers, &mut journal)?;
    if !is_embedding(&collector.basis) {
        // To a language model, a name alone looks nothing like a text about it.
        sets.iter_mut().for_each(|set| set.names.clear());
        sets = label_sets::keep_learnable(sets)?;
    }
    sets.iter().for_each(LabelSet::warn_of_rare_options);
    let (features, refused) = collector.features(&texts::needed(&sets, &unlabelled), &mut journal)?;
    let sets = without_refused(sets, &features)?;

    let mut heads = Vec::new();
    let mut reports = Vec::new();
    for set in &sets {
        let material = texts::material(set, unlabelled.len(), &features);
        let progress = terminal::progress(Some(0), "steps");
        progress.set_message(format!("training `{}`", excerpt(&set.question.id)));
        let trained = train::train(&material, &progress);
        progress.finish_and_clear();
        let sample = try_unfitted(&collector, &mut journal, set, &trained, args.sample)?;
        let report = Report::new(set, &trained, material.unlabelled.len(), &sample);
        heads.push(Head {
            id: set.question.id.clone(),
            question: set.written.clone(),
            states: Some(set.state_forms()),
            training: Some(report.training()),
            biases: trained.biases,
            weights: trained.weights,
            space: Some(trained.space),
            familiarity: Some(trained.familiarity),
        });
        reports.push(report);
    }
    if args.json {
        let report =
            serde_json::json!({"basis": collector.basis, "refused_rows": refused, "questions": reports});
        terminal::print(&format!("{report:#}\n"))?;
    } else {
        terminal::print(&Vec::from_iter(reports.iter().map(Report::render)).join("\n"))?;
    }
    let kept =
        format!("{} holds the features that were read; delete it if you do not run again.", journal.name());
    let written = output.write(&Fitted { basis: collector.basis, heads }, flaw(&reports, refused));
    written.map_err(|error| anyhow!("{error:#}\n{kept}"))?;
    conclude(&args, &reports);

    if refused == 0 {
        journal.remove()?;
        return Ok(ExitCode::SUCCESS);
    }
    note(format!(
        "The server refused {}, which the heads did not learn from. Mend them and run the same command \
         again{}.\n{kept}",
        counted(refused, "row"),
        journal.without_fresh()
    ));
    Ok(ExitCode::FAILURE)
}

/// Says why these heads should not take the place of earlier ones, if there is a reason.
fn flaw(reports: &[Report], refused: usize) -> Option<String> {
    if let Some(report) = reports.iter().find(|report| !report.helped) {
        return Some(format!("the new head for `{}` is not worth serving", excerpt(&report.question)));
    }
    (refused > 0).then(|| format!("the server refused {} of this fit", counted(refused, "row")))
}

fn read_labelled(args: &Args) -> Result<Vec<Entry>> {
    let request = args.labelled.request()?;
    let mut entries = Vec::new();
    for path in &args.files {
        let file = args.labelled.reading.open(path)?;
        let json = args.labelled.read_json(&file)?;
        entries.extend(args.labelled.entries(file, json, request.clone(), args.files.len() > 1)?);
    }
    Ok(entries)
}

fn without_refused<'a>(mut sets: Vec<LabelSet<'a>>, features: &Features) -> Result<Vec<LabelSet<'a>>> {
    for LabelSet { number, items, names, .. } in &mut sets {
        items.retain(|item| features.contains_key(&(*number, Role::Labelled(item.index))));
        if !(0..names.len()).all(|index| features.contains_key(&(*number, Role::Name(index)))) {
            names.clear();
        }
    }
    label_sets::keep_learnable(sets)
}

/// For up to `size` items that have a held-out answer: the item's index, and whether the unfitted model is right.
fn try_unfitted(
    collector: &Collector,
    journal: &mut Journal<Kept>,
    set: &LabelSet,
    trained: &Trained,
    size: usize,
) -> Result<Vec<(usize, bool)>> {
    // Without a head, an embedding model answers only choices.
    if is_embedding(&collector.basis) && set.question.kind != QuestionType::Choice {
        return Ok(Vec::new());
    }
    let mut sample: Vec<_> =
        (0..set.items.len()).filter(|&index| trained.held_out[index].is_some()).collect();
    // Taking the lowest hashes gives the same fair sample in every run, however the file is sorted.
    sample.sort_by_key(|&index| &set.items[index].state);
    sample.truncate(size);
    if sample.is_empty() {
        return Ok(Vec::new());
    }
    let id = excerpt(&set.question.id);
    note(format!("Asking the unfitted model `{id}` about {}, for comparison.", counted(sample.len(), "row")));
    let items: Vec<&Item> = sample.iter().map(|&index| &set.items[index]).collect();
    let verdicts = collector.unfitted(&items, journal)?;
    let refusals: Vec<_> = verdicts.iter().filter_map(|verdict| verdict.as_ref().err()).collect();
    if let Some(first) = refusals.first() {
        note(format!("warning: unfitted, {} got no answer: {first}", counted(refusals.len(), "row")));
    }
    Ok(sample.into_iter().zip(verdicts).filter_map(|(index, verdict)| Some((index, verdict.ok()?))).collect())
}

fn conclude(args: &Args, reports: &[Report]) {
    let output = printable(&args.output.to_string_lossy());
    let advice = if reports.iter().all(|report| report.helped) {
        format!(
            "To serve it, add `--fitted {output}` to the server's command; if it is served already, run `gavel restart`."
        )
    } else if reports.iter().any(|report| report.helped) {
        "It has every head, so fit again without the labels of those that did not help.".into()
    } else {
        "On these figures it is not worth serving.".into()
    };
    note(format!("Wrote {output}. {advice}"));
}
