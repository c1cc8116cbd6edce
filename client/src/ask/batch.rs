//! The same questions about every record of a file. The output has an entry for each, in the same order.

use std::io::{self, ErrorKind, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};

use super::Args;
use super::review::Review;
use super::writing::{Tally, Writing};
use crate::destination::Destination;
use crate::input::{Input, ReadingArgs, STATE};
use crate::journal::{Journal, Receiver};
use crate::request::Request;
use crate::rows::Asking;
use crate::server::Server;
use crate::sheet::{Dialect, Form, MAX_WORKBOOK_ROWS, TableForm};
use crate::sweep::Sweep;
use crate::terminal::note;

#[derive(clap::Args)]
#[command(next_help_heading = "A file of states", mut_group("ReadingArgs", |group| group.requires("input")))]
pub struct BatchArgs {
    /// Ask about each row of this workbook, CSV, JSON Lines or Parquet file, or - for standard input
    #[arg(short, long, value_name = "FILE")]
    pub input: Option<PathBuf>,
    /// Write here and be able to resume: .xlsx, .csv, .tsv, .parquet, or else JSON Lines [default: -, standard output]
    #[arg(short, long, value_name = "FILE", requires = "input")]
    output: Option<PathBuf>,
    /// Replace the output, whatever it holds
    #[arg(long, requires = "output")]
    overwrite: bool,
    /// Discard the answers that an unfinished run has kept
    #[arg(long, requires = "output")]
    fresh: bool,
    /// Write CSV with the input's delimiter, and with decimal commas if that is a semicolon
    #[arg(long, requires = "input")]
    same_dialect: bool,
    /// Send only this column or field as the state; may be repeated [default: the whole row]
    #[arg(long = "column", visible_alias = "field", value_name = "NAME", requires = "input")]
    columns: Vec<String>,
    /// Requests in flight at once
    #[arg(short = 'j', long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u16).range(1..=256))]
    concurrency: u16,
    #[command(flatten)]
    reading: ReadingArgs,
}

/// What both ways of writing need.
struct Batch<'a> {
    asking: &'a Asking<'a>,
    review: Option<&'a Review<'a>>,
    form: Form,
    sweep: Sweep,
}

pub fn run(path: &Path, args: &Args, request: &Request, review: Option<&Review>) -> Result<ExitCode> {
    let BatchArgs { reading, columns, .. } = &args.batch;
    let workers = args.batch.concurrency.into();
    let server = Server::new(&args.server, workers)?;
    let input = Input::new(reading.open(path)?, reading, columns)?;
    let state_columns = input.state_columns(columns)?;
    if state_columns.is_empty() && input.columns.contains(STATE) {
        note("Each row is sent whole; --column state would send only its `state`.");
    }
    let output = args.batch.output.as_deref().filter(|&output| output != Path::new("-"));
    let batch = Batch {
        asking: &Asking::new(&input, state_columns, request, &server, args.unfitted),
        review,
        form: form_of(output, &args.batch, &input)?,
        sweep: Sweep::new(input.most_records, workers),
    };
    let finished = match output {
        Some(output) => {
            let inputs = [Some(path), request.file.as_deref(), args.server.key_file()];
            batch.write(output, &Vec::from_iter(inputs.into_iter().flatten()), &args.batch)
        }
        None => batch.print(),
    };
    match finished {
        Ok(tally) if tally.failed + tally.cells_left_out > 0 => Ok(ExitCode::FAILURE),
        Err(error) if !is_broken_pipe(&error) => Err(error),
        // A broken pipe means that the program that reads the output has all it wants, as with `| head`.
        _ => Ok(ExitCode::SUCCESS),
    }
}

impl Batch<'_> {
    /// Writes a draft as the records are answered, and puts it in the file's place once it is whole.
    fn write(&self, path: &Path, inputs: &[&Path], args: &BatchArgs) -> Result<Tally> {
        let Self { asking, sweep, .. } = self;
        let destination = Destination::new("--output", path, inputs, args.overwrite)?;
        let mut journal = Journal::open("ask", path, args.fresh)?;
        let answered_before = journal.answered_in(&destination);
        destination.ensure_replaceable(answered_before.is_some(), "is not as an unfinished run left it")?;
        let mut writing = Writing::new(asking, sweep, self.review, Some(&destination), self.form);
        let queries = || asking.queries(asking.input.records());
        journal.gather(queries, sweep, &mut writing)?;
        while writing.has_outgrown_header {
            journal.gather(queries, sweep, &mut writing)?;
        }
        let (sink, tally) = writing.finish()?;
        let draft = sink.into_draft();

        let is_worse = tally.failed > 0 && answered_before.is_some_and(|before| tally.answered < before);
        let loss = format!("it has more answers than this run's {}", tally.answered);
        journal.record_output(&draft, tally.answered)?;
        destination.replace(draft, is_worse.then_some(&loss))?;
        tally.report();
        if tally.failed == 0 {
            journal.remove()?;
        } else {
            note(format!(
                "Mend the others in {} and run the same command again{}: only they will be asked.",
                asking.input.name,
                journal.without_fresh()
            ));
        }
        Ok(tally)
    }

    /// Prints each record as it is answered.
    fn print(&self) -> Result<Tally> {
        let Self { asking, sweep, .. } = self;
        if io::stdout().is_terminal() {
            sweep.hide();
        }
        let mut writing = Writing::new(asking, sweep, self.review, None, self.form);
        writing.begin()?;
        let advice = "run the command again, or give --output, which copes with a change";
        sweep.run_once(asking.queries(asking.input.last_records()), advice, |query, outcome| {
            writing.take(query, outcome.map(|stamped| stamped.response))
        })?;
        let (_, tally) = writing.finish()?;
        tally.report();
        Ok(tally)
    }
}

fn form_of(destination: Option<&Path>, args: &BatchArgs, input: &Input) -> Result<Form> {
    let named = destination.map(Form::named_by).transpose()?;
    if named == Some(Form::Table(TableForm::Workbook)) && input.most_records > Some(MAX_WORKBOOK_ROWS) {
        let fits = input.records().nth(MAX_WORKBOOK_ROWS).is_none();
        ensure!(
            fits,
            "a sheet holds {MAX_WORKBOOK_ROWS} rows, and {} has more; write CSV or Parquet",
            input.name
        );
    }
    match (args.same_dialect, input.kind().delimiter(), named) {
        (false, ..) => Ok(named.unwrap_or(Form::JsonLines)),
        (true, Some(delimiter), None | Some(Form::Table(TableForm::Delimited(_)))) => {
            Ok(Form::Table(TableForm::Delimited(Dialect::of_spreadsheet_with(delimiter))))
        }
        (true, Some(_), _) => bail!("--same-dialect writes CSV; end the output's name in .csv"),
        (true, None, _) => bail!("--same-dialect: {} is not CSV", input.name),
    }
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
}
