//! `gavel pick`: chooses the rows of a file that are most worth labelling next.
//!
//! Those are the closest calls. But the closest calls are often near copies of each other, so many more are
//! gathered than are wanted, and one is taken from each cluster of them.

mod candidates;
mod output;
mod variety;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use gavel_protocol::Content;

use self::candidates::{Candidates, hash_of};
use crate::answer::text;
use crate::destination::Destination;
use crate::input::{EMPTY, Input, ReadingArgs};
use crate::pool::Feed;
use crate::request::Request;
use crate::rows::{Asking, RowQuery};
use crate::server::{Reply, Server, ServerArgs};
use crate::sheet::{Form, formula};
use crate::sweep::Sweep;
use crate::terminal::{counted, note};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  gavel pick examples/more-messages.csv --questions examples/team.json --column text --count 10 --output next.csv
  gavel pick decisions.jsonl --questions team.json --labelled labels.csv --count 100 --output next.xlsx

Fill in the empty columns, and give the file to `gavel fit` after your other labels.")]
pub struct Args {
    /// A table or a decision log, or - for standard input
    file: PathBuf,
    /// A JSON file of questions by id
    #[arg(short, long, value_name = "FILE")]
    questions: PathBuf,
    /// Send only this column as the state; may be repeated [default: the whole row]
    #[arg(long = "column", visible_alias = "field", value_name = "NAME")]
    columns: Vec<String>,
    /// How many rows to choose
    #[arg(short = 'n', long, value_name = "N", default_value_t = 50, value_parser = clap::value_parser!(u16).range(1..=5000))]
    count: u16,
    /// Leave out the texts that are in this file; may be repeated
    #[arg(long, value_name = "FILE")]
    labelled: Vec<PathBuf>,
    /// Write here: .xlsx, .csv, .tsv, .parquet, or else JSON Lines
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Replace the output, whatever it holds
    #[arg(long)]
    overwrite: bool,
    /// Requests in flight at once
    #[arg(short = 'j', long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u16).range(1..=256))]
    concurrency: u16,
    #[command(flatten)]
    reading: ReadingArgs,
    #[command(flatten)]
    server: ServerArgs,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let form = Form::named_by(&args.output)?;
    let files = [&args.file, &args.questions].into_iter().chain(&args.labelled).map(PathBuf::as_path);
    let inputs: Vec<&Path> = files.chain(args.server.key_file()).collect();
    let destination = Destination::new("--output", &args.output, &inputs, args.overwrite)?;
    destination.ensure_replaceable(false, "may hold your labels")?;
    let request = Request::of_file(&args.questions)?;
    let labelled = labelled_texts(&args)?;
    let input = Input::new(args.reading.open(&args.file)?, &args.reading, &args.columns)?;
    let workers = args.concurrency.into();
    let server = Server::new(&args.server, workers)?;
    let asking = Asking::new(&input, input.state_columns(&args.columns)?, &request, &server, false);

    let count = args.count.into();
    let mut candidates = Candidates::new(count);
    let mut failed = 0;
    let sweep = Sweep::new(input.most_records, workers);
    let queries = leaving_out(&labelled, asking.queries(input.last_records()));
    sweep.run_once(queries, "run the command again", |query: RowQuery, outcome| {
        match (query.state, outcome) {
            (Ok(state), Ok(stamped)) => {
                let reply = Reply { body: stamped.response, latency: Default::default() };
                candidates.consider(query.record, state, &request.questions, &reply);
            }
            (_, outcome) => failed += usize::from(outcome.is_err_and(|error| error != EMPTY)),
        }
        Ok(())
    })?;
    let candidates = candidates.into_closest();
    ensure!(!candidates.is_empty(), "{} has no row that was answered and is not labelled yet", input.name);
    let chosen = variety::choose(candidates, count, &asking, workers)?;

    let rows = counted(chosen.len(), "row");
    let (draft, is_whole) = output::write(destination.sink()?, form, &input, &request.questions, chosen)?;
    destination.replace(draft, None)?;
    note(format!(
        "Wrote {rows} to {}. Label them, and give the file to `gavel fit` after your other labels.",
        args.output.display()
    ));
    Ok(if failed == 0 && is_whole { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Gives the hashes of all that could be a text in the labelled files, whose columns may have other names.
fn labelled_texts(args: &Args) -> Result<HashSet<String>> {
    let mut hashes = HashSet::new();
    for path in &args.labelled {
        let reading = args.reading.for_another_file();
        let input = Input::new(reading.open(path)?, &reading, &[])?;
        let columns = input.state_columns(&args.columns).unwrap_or_default();
        for record in input.last_records() {
            let record = record?;
            hashes.extend(record.state(&columns).map(|state| hash_of(&state)));
            let Content::Object(cells) = &record.content else { continue };
            for cell in cells.values() {
                // A file that `pick` wrote as CSV has marks before what looks like a formula.
                hashes.extend([hash_of(cell), hash_of(&Content::String(formula::unescape(&text(cell))))]);
            }
        }
    }
    Ok(hashes)
}

fn leaving_out<'a>(
    labelled: &HashSet<String>,
    mut queries: impl Feed<RowQuery<'a>>,
) -> impl Feed<RowQuery<'a>> {
    let is_new =
        move |query: &RowQuery| !query.state.as_ref().is_ok_and(|state| labelled.contains(&hash_of(state)));
    move |most| Ok(queries(most)?.map(|group| group.into_iter().filter(is_new).collect()))
}
