//! The same questions about every record of a file. The output has an entry for each, in the same order.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::Args;
use super::output::Output;
use super::review::Review;
use crate::destination::Destination;
use crate::input::{Kind, ReadingArgs, Record, RecordFile};
use crate::journal::{Journal, Query};
use crate::request::Request;
use crate::server::{Body, Failure, Heads, Reply, Server};
use crate::sheet::{Dialect, Form, Sink};
use crate::source::{Source, Stamped};
use crate::sweep::Sweep;
use crate::terminal::{counted, note};

#[derive(clap::Args)]
#[command(next_help_heading = "A file of states", mut_group("ReadingArgs", |group| group.requires("input")))]
pub struct BatchArgs {
    /// Ask about each row of this workbook, CSV or JSON Lines file, or - for standard input
    #[arg(short, long, value_name = "FILE")]
    pub input: Option<PathBuf>,
    /// Write here and be able to resume: .xlsx, .csv, .tsv, or else JSON Lines [default: -, standard output]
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

/// What every record of a run has in common.
struct Batch<'a> {
    input: &'a RecordFile,
    state_columns: Vec<&'a str>,
    request: &'a Request,
    review: Option<&'a Review<'a>>,
    server: Server,
    heads: Heads,
    form: Form,
    sweep: Sweep<'a>,
}

struct RecordQuery<'a> {
    batch: &'a Batch<'a>,
    record: &'a Record,
}

/// What became of the records.
#[derive(Default)]
struct Tally {
    answered: usize,
    failed: usize,
    for_review: usize,
    cells_left_out: usize,
}

pub fn run(path: &Path, args: &Args, request: &Request, review: Option<&Review>) -> Result<ExitCode> {
    let workers = args.batch.concurrency.into();
    let server = Server::new(&args.server, workers)?;
    let input = RecordFile::read(path, &args.batch.reading)?;
    let state_columns = input.state_columns(&args.batch.columns)?;
    if state_columns.is_empty() && input.columns.contains("state") {
        note("Each row is sent whole; --column state would send only its `state`.");
    }
    input.warn_of_empty_states(input.records.iter(), &state_columns);
    let output = args.batch.output.as_deref().filter(|&output| output != Path::new("-"));
    let states = input.records.iter().flat_map(|record| record.state(&state_columns));
    let batch = Batch {
        heads: Heads::of_run(args.unfitted, Some(states)),
        form: form_of(output, &args.batch, &input)?,
        sweep: Sweep::new(&input.name, workers),
        input: &input,
        state_columns,
        request,
        review,
        server,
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
    /// Writes the file once every record has its outcome. Until then the answers are in the journal.
    fn write(&self, path: &Path, inputs: &[&Path], args: &BatchArgs) -> Result<Tally> {
        let destination = Destination::new("--output", path, inputs, args.overwrite)?;
        let mut journal = Journal::open("ask", path, args.fresh)?;
        let answered_before = journal.answered_in(&destination);
        destination.ensure_replaceable(answered_before.is_some(), "is not as an unfinished run left it")?;
        let mut draft = destination.draft()?;
        let mut output = self.output(Sink::new(&mut draft, path.display()))?;
        let mut tally = Tally::default();
        journal.gather(&self.queries(), &self.sweep, |query, outcome| {
            self.put(&mut output, &mut tally, query.record, outcome)
        })?;
        output.finish()?;

        let is_worse = tally.failed > 0 && answered_before.is_some_and(|before| tally.answered < before);
        let loss = format!("it has more answers than this run's {}", tally.answered);
        journal.record_output(&draft, tally.answered)?;
        destination.replace(draft, is_worse.then_some(&loss))?;
        tally.report(self.review.is_some());
        if tally.failed == 0 {
            journal.remove()?;
        } else {
            note(format!(
                "Mend the others in {} and run the same command again{}: only they will be asked.",
                self.input.name,
                journal.without_fresh()
            ));
        }
        Ok(tally)
    }

    /// Prints each record as it is answered. A printed line cannot be taken back, so a change of source is the end.
    fn print(&self) -> Result<Tally> {
        let mut stdout = io::stdout();
        let mut output = self.output(Sink::new(&mut stdout, "standard output"))?;
        let mut tally = Tally::default();
        let mut first = None;
        let send = |query: &RecordQuery| query.send(self.sweep.waiting());
        self.sweep.run(&self.queries(), Query::line, send, |query, outcome| {
            if let Ok(stamped) = &outcome {
                let source = Source::of(stamped);
                ensure!(
                    source.accepts(first.get_or_insert_with(|| source.clone())),
                    "stopped at line {} of {}: the server's model or heads changed, so the rest would not match \
                     what was printed; run the command again, or give --output, which copes with a change",
                    query.line(),
                    self.input.name
                );
            }
            self.put(&mut output, &mut tally, query.record, outcome.map(|stamped| stamped.response))
        })?;
        output.finish()?;
        tally.report(self.review.is_some());
        Ok(tally)
    }

    fn queries(&self) -> Vec<RecordQuery<'_>> {
        self.input.records.iter().map(|record| RecordQuery { batch: self, record }).collect()
    }

    fn output<'a>(&'a self, sink: Sink<'a>) -> Result<Output<'a>> {
        Output::create(sink, self.form, self.input, &self.request.questions, self.review)
    }

    /// Writes one record with its outcome, and counts it.
    fn put(
        &self,
        output: &mut Output,
        tally: &mut Tally,
        record: &Record,
        outcome: Result<Body, String>,
    ) -> Result<()> {
        let outcome = outcome.map(|body| Reply { body, latency: Duration::ZERO });
        let outcome = outcome.as_ref().map_err(String::as_str);
        tally.answered += usize::from(outcome.is_ok());
        tally.failed += usize::from(outcome.is_err());
        tally.for_review += usize::from(self.review.is_some_and(|review| review.is_needed(outcome.ok())));
        for problem in self.sweep.suspend(|| output.write(record, outcome))? {
            self.sweep.report(record.line, &problem);
            tally.cells_left_out += 1;
        }
        Ok(())
    }
}

impl RecordQuery<'_> {
    fn body(&self) -> Result<String, String> {
        let Batch { server, request, state_columns, .. } = self.batch;
        Ok(server.body(request.about(self.record.state(state_columns)?)))
    }
}

impl Query for RecordQuery<'_> {
    type Response = Body;

    fn line(&self) -> usize {
        self.record.line
    }

    fn key(&self) -> Result<String, String> {
        Ok(self.batch.heads.key(&self.body()?))
    }

    fn send(&self, waiting: impl FnMut(&str)) -> Result<Stamped<Body>, Failure> {
        let Batch { server, request, heads, .. } = self.batch;
        let body = self.body().map_err(Failure::Request)?;
        Ok(server.answer(&body, *heads, &request.questions, waiting)?.map(|reply| reply.body))
    }
}

impl Tally {
    fn report(&self, has_threshold: bool) {
        note(format!("{} of {} answered.", self.answered, counted(self.answered + self.failed, "row")));
        if has_threshold {
            note(format!("{} marked for review.", counted(self.for_review, "row")));
        }
        if self.cells_left_out > 0 {
            note(format!("{} did not fit in the workbook.", counted(self.cells_left_out, "cell")));
        }
    }
}

fn form_of(destination: Option<&Path>, args: &BatchArgs, input: &RecordFile) -> Result<Form> {
    let named = destination.map(Form::named_by).transpose()?;
    match (args.same_dialect, input.kind, named) {
        (false, ..) => Ok(named.unwrap_or(Form::JsonLines)),
        (true, Kind::Delimited(delimiter), None | Some(Form::Delimited(_))) => {
            Ok(Form::Delimited(Dialect::of_spreadsheet_with(delimiter)))
        }
        (true, Kind::Delimited(_), _) => bail!("--same-dialect writes CSV; end the output's name in .csv"),
        (true, ..) => bail!("--same-dialect: {} is not CSV", input.name),
    }
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
}
