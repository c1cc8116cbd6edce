//! `gavel eval`: asks a server labelled requests and reports how good its answers are.

mod case;
mod changes;
mod metrics;
mod report;
mod run;
mod temperature;
mod threshold;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use encoding_rs::Encoding;
use indexmap::IndexSet;

use self::case::Case;
use self::changes::Changes;
use self::run::{Failed, Run};
use crate::server::{Failure, Server, ServerArgs};
use crate::{input, pool, terminal};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  gavel eval examples/labelled.jsonl
  gavel eval labelled.jsonl --target-error 2% --concurrency 8
  gavel eval labelled.jsonl --save before.json
  gavel eval labelled.jsonl --against before.json --max-changed 0

Each line of FILE has one of two forms:
  {\"state\": ..., \"questions\": {\"urgent\": {...}}, \"expected\": {\"urgent\": true}}
  {\"state\": ..., \"question\": {...}, \"expected\": \"yes\"}")]
pub struct Args {
    /// Labelled requests as JSON Lines, or - for standard input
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
    /// Print the run as JSON, as --save writes it
    #[arg(long)]
    json: bool,
    /// Requests in flight at once. Above 1, latency includes waiting in the server's queue
    #[arg(short = 'j', long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=256))]
    concurrency: u16,
    /// FILE's encoding, if the guess is wrong
    #[arg(long, value_parser = input::parse_encoding)]
    encoding: Option<&'static Encoding>,
    #[command(flatten)]
    server: ServerArgs,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let name = input::name(&args.file);
    let records = input::json::records(&input::read_text(&args.file, args.encoding)?);
    ensure!(!records.is_empty(), "{name} holds no rows");
    // The other files are checked now, so that a mistake in them does not waste a long run.
    let earlier = args.against.as_deref().map(run::load).transpose()?;
    if let Some(path) = &args.save {
        input::ensure_distinct(path, &args.file)?;
        run::ensure_writable(path)?;
    }
    let server = Server::new(&args.server, args.concurrency.into())?;

    let progress = terminal::progress(records.len());
    let mut answers = Vec::new();
    let mut failed = Vec::new();
    let mut models = IndexSet::new();
    let ask = |record: &input::Record| {
        let case = Case::new(record).map_err(Failure::Request)?;
        let body = server.body(case.request.clone());
        let reply = server.decide(&body, |cause| terminal::show_wait(&progress, cause))?;
        Ok((case.grade(&reply).map_err(Failure::Request)?, reply.model().to_owned()))
    };
    let finished = pool::in_order(&records, args.concurrency.into(), ask, |record, outcome| {
        match outcome {
            Ok((graded, model)) => {
                answers.extend(graded);
                models.insert(model);
            }
            Err(Failure::Request(error)) => {
                progress.suspend(|| eprintln!("{name}, line {}: {error}", record.line));
                failed.push(Failed { line: record.line, error });
            }
            Err(Failure::Server(cause)) => bail!("stopped at line {} of {name}: {cause}", record.line),
        }
        progress.set_message("");
        progress.inc(1);
        Ok(())
    });
    progress.finish_and_clear();
    if answers.is_empty() {
        finished?;
        bail!("no row of {name} could be evaluated");
    }

    let model = Vec::from_iter(models).join(", ");
    let changes = earlier.map(|earlier| Changes::between(&earlier, &answers));
    let run = Run::new(model, records.len(), answers, failed, server.health(), args.target_error, changes);
    let text = if args.json { run.to_json() } else { report::render(&run) };
    terminal::print(&text)?;
    // A run that the server cut short is shown but not saved, so that it cannot replace a whole one.
    finished?;
    if let Some(path) = &args.save {
        run.save(path)?;
    }
    if let Some(changes) = &run.against {
        changes.ensure_at_most(args.max_changed)?;
    }
    Ok(if run.failed.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn parse_rate(given: &str) -> Result<f64, &'static str> {
    let rate = match given.strip_suffix('%') {
        Some(percent) => percent.trim().parse().map(|percent: f64| percent / 100.0),
        None => given.parse(),
    };
    rate.ok().filter(|rate| *rate > 0.0 && *rate < 1.0).ok_or("give a rate between 0 and 1, as 0.05 or 5%")
}
