//! `gavel eval`: asks a server labelled requests and reports how good its answers are.

mod asking;
mod changes;
mod graded;
mod metrics;
mod outputs;
mod questions;
mod replay;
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

use self::changes::Changes;
use self::outputs::Outputs;
use self::run::{Findings, Run};
use crate::journal::Journal;
use crate::labelled::LabelledArgs;
use crate::server::{Reply, Server, ServerArgs};
use crate::terminal::{self, note};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  gavel eval examples/labelled.jsonl
  gavel eval mail.xlsx --questions team.json --column text --label team=category --wrong wrong.xlsx
  gavel eval labelled.jsonl --target-error 2% --concurrency 8
  gavel eval labelled.jsonl --save before.json
  gavel eval labelled.jsonl --against before.json --max-changed 0
  gavel eval before.json --target-error 10%
  gavel eval decisions.jsonl --model candidate --max-changed 20

Run an interrupted command again to resume it. Without --questions, each line of FILE has one of two forms:
  {\"state\": ..., \"questions\": {\"urgent\": {...}}, \"expected\": {\"urgent\": true}}
  {\"state\": ..., \"question\": {...}, \"expected\": \"yes\"}")]
pub struct Args {
    /// Labelled requests or a labelled table, - for standard input, a saved run to report again, or a decision log to ask again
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
    /// With --against or a decision log, exit with 1 if more answers than this changed
    #[arg(long, value_name = "N")]
    max_changed: Option<usize>,
    /// Write the wrong answers here, with their text: .xlsx, .csv, .tsv, .parquet, or else JSON Lines
    #[arg(long, value_name = "FILE")]
    wrong: Option<PathBuf>,
    /// Replace the files that --save and --wrong name, whatever they hold
    #[arg(long)]
    overwrite: bool,
    /// Discard the answers that an interrupted run has kept
    #[arg(long)]
    fresh: bool,
    /// Grade the model's own answers, whatever fitted heads the server has
    #[arg(long)]
    unfitted: bool,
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
    let file = args.labelled.reading.open(&args.file)?;
    if file.is_decision_log()? {
        return replay::run(&file, &args);
    }
    ensure!(
        args.max_changed.is_none() || args.against.is_some(),
        "--max-changed needs --against, or a decision log"
    );
    let name = file.name.clone();
    let json = args.labelled.read_json(&file)?;
    let earlier = args.against.as_deref().map(run::load).transpose()?;
    if let Some(saved) = json.as_deref().map(|json| run::parse(&name, json)).transpose()?.flatten() {
        ensure!(!saved.answers.is_empty(), "{name} holds no answers");
        let journal = Journal::nameless()?;
        let outputs = Outputs::new(&args, &journal)?;
        if args.wrong.is_some() {
            note("A saved run holds no text, so the wrong answers are listed by their lines and ids.");
        }
        let run = show(&args, saved, earlier.as_ref())?;
        return conclude(&args, &run, &outputs, &HashMap::new(), journal);
    }

    let entries = args.labelled.entries(file, json, args.labelled.request()?, false)?;
    let workers = args.concurrency.into();
    let server = Server::new(&args.server, workers)?;
    let mut journal = asking::open_journal(&server, &args.file, args.save.as_deref(), args.fresh)?;
    let outputs = Outputs::new(&args, &journal)?;
    let (findings, finished) = asking::run(&server, &mut journal, &entries, args.unfitted, workers);
    if findings.answers.is_empty() {
        finished?;
        bail!("no row of {name} could be evaluated");
    }
    let run = show(&args, findings, earlier.as_ref())?;
    // A run that the server cut short is shown but not saved, so that it cannot replace a whole one.
    finished?;
    let cases = entries.iter().flat_map(|entry| &entry.case);
    let states = cases.map(|case| (graded::hash_of(&case.state), &case.state)).collect();
    conclude(&args, &run, &outputs, &states, journal)
}

fn show(args: &Args, findings: Findings, earlier: Option<&Findings>) -> Result<Run> {
    let changes = earlier.map(|earlier| Changes::between(earlier, &findings));
    let run = Run::new(findings, args.target_error, changes);
    terminal::print(&if args.json { run.to_json() } else { report::render(&run) })?;
    Ok(run)
}

/// Writes the files that were asked for, and gives the exit status.
fn conclude(
    args: &Args,
    run: &Run,
    outputs: &Outputs,
    states: &HashMap<String, &Content>,
    mut journal: Journal<Reply>,
) -> Result<ExitCode> {
    let comparison = run.against.as_ref().map_or(Ok(()), |changes| changes.ensure_at_most(args.max_changed));
    let is_whole = outputs.write_wrong(run, states, &mut journal)?;
    outputs.save(run, comparison.is_ok())?;
    journal.remove()?;
    comparison?;
    Ok(if run.failed.is_empty() && is_whole { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn parse_rate(given: &str) -> Result<f64, &'static str> {
    let rate = terminal::parse_share(given);
    rate.filter(|rate| *rate > 0.0 && *rate < 1.0).ok_or("give a rate between 0 and 1, as 0.05 or 5%")
}
