//! `gavel eval`: asks a server labelled requests and reports how good its answers are.

mod asking;
mod changes;
mod graded;
mod metrics;
mod questions;
mod report;
mod run;
mod temperature;
mod threshold;
mod wrong;

use std::collections::HashMap;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use gavel_protocol::Content;

use self::asking::Asking;
use self::changes::Changes;
use self::run::{Findings, Run};
use crate::labelled::LabelledArgs;
use crate::server::{Server, ServerArgs};
use crate::sheet::Form;
use crate::terminal::note;
use crate::{files, input, terminal};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  gavel eval examples/labelled.jsonl
  gavel eval mail.xlsx --questions team.json --column text --label team=category --wrong wrong.xlsx
  gavel eval labelled.jsonl --target-error 2% --concurrency 8
  gavel eval labelled.jsonl --save before.json
  gavel eval labelled.jsonl --against before.json --max-changed 0
  gavel eval before.json --target-error 10%

Run an interrupted command again to resume it. Without --questions, each line of FILE has one of two forms:
  {\"state\": ..., \"questions\": {\"urgent\": {...}}, \"expected\": {\"urgent\": true}}
  {\"state\": ..., \"question\": {...}, \"expected\": \"yes\"}")]
pub struct Args {
    /// Labelled requests or a labelled table, - for standard input, or a saved run to report again
    file: PathBuf,
    /// The error rate that the confidence thresholds aim for, as 0.05 or 5%
    #[arg(long, value_name = "RATE", default_value = "5%", value_parser = parse_rate)]
    target_error: f64,
    /// Keep this run, with every answer, for a later --against
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// List the answers that differ from this saved run's
    #[arg(long, value_name = "FILE")]
    against: Option<PathBuf>,
    /// With --against, exit with 1 if more answers than this changed
    #[arg(long, value_name = "N", requires = "against")]
    max_changed: Option<usize>,
    /// Write the wrong answers here, with their text: .xlsx, .csv, .tsv, or else JSON Lines
    #[arg(long, value_name = "FILE")]
    wrong: Option<PathBuf>,
    /// Start afresh, and not from the answers of an interrupted run
    #[arg(long)]
    overwrite: bool,
    /// Print the run as JSON, as --save writes it
    #[arg(long)]
    json: bool,
    /// Requests in flight at once. Above 1, latency includes waiting in the server's queue
    #[arg(short = 'j', long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=256))]
    concurrency: u16,
    #[command(flatten)]
    labelled: LabelledArgs,
    #[command(flatten)]
    server: ServerArgs,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let name = input::name(&args.file);
    let json = args.labelled.read_json(&args.file)?;
    // The other files are checked now, so that a mistake in them does not waste a long run.
    let earlier = args.against.as_deref().map(run::load).transpose()?;
    check_outputs(&args)?;
    if let Some(saved) = json.as_deref().map(|json| run::parse(&name, json)).transpose()?.flatten() {
        ensure!(!saved.answers.is_empty(), "{name} holds no answers");
        if args.wrong.is_some() {
            note("A saved run holds no text, so the wrong answers are listed by their lines and ids.");
        }
        let run = show(&args, saved, earlier.as_ref())?;
        let is_whole = keep(&args, &run, &HashMap::new())?;
        return verdict(&args, &run, is_whole);
    }

    let labelled = args.labelled.labelled(&args.file, json)?;
    let server = Server::new(&args.server, args.concurrency.into())?;
    let mut asking = Asking::new(&server, &args.file, args.save.as_deref(), args.overwrite)?;
    let (findings, finished) = asking.run(&labelled, args.concurrency.into());
    if findings.answers.is_empty() {
        finished?;
        asking.forget()?;
        bail!("no row of {name} could be evaluated");
    }
    let run = show(&args, findings, earlier.as_ref())?;
    // A run that the server cut short is shown but not saved, so that it cannot replace a whole one.
    finished?;
    let cases = labelled.entries.iter().flat_map(|entry| &entry.case);
    let states = cases.map(|case| (graded::fingerprint_of(&case.state), &case.state)).collect();
    let is_whole = keep(&args, &run, &states)?;
    asking.forget()?;
    verdict(&args, &run, is_whole)
}

fn check_outputs(args: &Args) -> Result<()> {
    for (flag, path) in [("--save", &args.save), ("--wrong", &args.wrong)] {
        if let Some(path) = path {
            args.labelled.ensure_distinct(path, &args.file)?;
            files::ensure_replaceable(flag, path)?;
        }
    }
    if let Some(wrong) = &args.wrong {
        Form::named_by(wrong)?;
        ensure!(args.save != args.wrong, "--save and --wrong name the same file");
        args.against.iter().try_for_each(|against| files::ensure_distinct(wrong, against))?;
    }
    Ok(())
}

fn show(args: &Args, findings: Findings, earlier: Option<&Findings>) -> Result<Run> {
    let changes = earlier.map(|earlier| Changes::between(earlier, &findings));
    let run = Run::new(findings, args.target_error, changes);
    terminal::print(&if args.json { run.to_json() } else { report::render(&run) })?;
    Ok(run)
}

/// Writes the files that were asked for, and gives whether they hold everything.
fn keep(args: &Args, run: &Run, states: &HashMap<String, &Content>) -> Result<bool> {
    if let Some(path) = &args.save {
        files::replace(path, &run.to_json())?;
    }
    args.wrong.as_deref().map_or(Ok(true), |path| wrong::write(path, &run.answers, states))
}

fn verdict(args: &Args, run: &Run, is_whole: bool) -> Result<ExitCode> {
    if let Some(changes) = &run.against {
        changes.ensure_at_most(args.max_changed)?;
    }
    Ok(if run.failed.is_empty() && is_whole { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn parse_rate(given: &str) -> Result<f64, &'static str> {
    let rate = terminal::parse_share(given);
    rate.filter(|rate| *rate > 0.0 && *rate < 1.0).ok_or("give a rate between 0 and 1, as 0.05 or 5%")
}
