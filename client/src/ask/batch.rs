//! The same questions about every record of a file. The output has an entry for each, in the same order.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use gavel_protocol::Content;
use indexmap::{IndexMap, IndexSet};

use super::output::Output;
use super::review::Review;
use crate::input::{Kind, ReadingArgs, Record, RecordFile};
use crate::journal::{self, Journal};
use crate::request::Request;
use crate::server::{Failure, Reply, Server};
use crate::sheet::{Dialect, Form};
use crate::sweep::Sweep;
use crate::terminal::{counted, note, printable};

#[derive(clap::Args)]
#[command(next_help_heading = "A file of states", mut_group("ReadingArgs", |group| group.requires("input")))]
pub struct BatchArgs {
    /// Ask about each row of this workbook, CSV or JSON Lines file, or - for standard input
    #[arg(short, long, value_name = "FILE")]
    pub input: Option<PathBuf>,
    /// Write here and be able to resume: .xlsx, .csv, .tsv, or else JSON Lines [default: -, standard output]
    #[arg(short, long, value_name = "FILE", requires = "input")]
    output: Option<PathBuf>,
    /// Start afresh, replacing the output
    #[arg(long, requires = "output")]
    overwrite: bool,
    /// Write CSV with the input's delimiter, and with decimal commas if that is a semicolon
    #[arg(long, requires = "input")]
    same_dialect: bool,
    /// Send only this column or field as the state; may be repeated [default: the whole row]
    #[arg(long = "column", visible_alias = "field", value_name = "NAME", requires = "input")]
    columns: Vec<String>,
    /// Requests in flight at once
    #[arg(short = 'j', long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u16).range(1..=256))]
    pub concurrency: u16,
    #[command(flatten)]
    reading: ReadingArgs,
}

/// What became of the records.
#[derive(Default)]
struct Tally {
    failed: usize,
    for_review: usize,
    cells_left_out: usize,
    models: IndexSet<String>,
}

pub fn run(
    path: &Path,
    args: &BatchArgs,
    request: &Request,
    review: Option<&Review>,
    server: &Server,
) -> Result<ExitCode> {
    let input = RecordFile::read(path, &args.reading)?;
    let chosen = input.state_columns(&args.columns)?;
    if chosen.is_empty() && input.columns.contains("state") {
        note("Each row is sent whole; --column state would send only its `state`.");
    }
    input.warn_of_empty_states(input.records.iter(), &chosen);
    let destination = args.output.as_deref().filter(|&output| output != Path::new("-"));
    let form = form_of(destination, args, &input)?;
    // Only a run that writes a file has a journal, and so only such a run can be resumed.
    let journal = destination.map(|output| open_journal(output, path, args, request)).transpose()?;
    let mut output = Output::create(destination, form, &input, &request.questions, review)?;

    let body_of = |record: &Record| Ok(server.body(request.about(record.state(&chosen)?)));
    if let Some(journal) = &journal {
        journal.announce(input.records.iter().flat_map(body_of));
    }
    let sweep = Sweep::new(&input.name, input.records.len());
    let ask = |record: &Record| {
        let body = body_of(record).map_err(Failure::Request)?;
        let send = || Ok(server.answer(&body, &request.questions, sweep.waiting())?.body);
        let body = match &journal {
            Some(journal) => journal.recall_or(&body, send)?,
            None => send()?,
        };
        Ok(Reply { body, latency: Duration::ZERO })
    };
    let mut tally = Tally::default();
    let line_of = |record: &Record| record.line;
    let finished = sweep.run(&input.records, args.concurrency.into(), line_of, ask, |record, outcome| {
        let outcome = outcome.as_ref().map_err(String::as_str);
        tally.count(outcome.ok(), review);
        for problem in sweep.suspend(|| output.write(record, outcome))? {
            sweep.report(record.line, &problem);
            tally.cells_left_out += 1;
        }
        Ok(())
    });
    match finished.and(output.finish()) {
        // The program that reads the output has all it wants, as with `| head`.
        Err(error) if is_broken_pipe(&error) => return Ok(ExitCode::SUCCESS),
        Err(error) if journal.is_some() => bail!("{error:#}\nRun the same command again to resume."),
        finished => finished?,
    }

    tally.report(input.records.len(), review.is_some());
    match journal {
        Some(journal) if tally.failed == 0 => journal.remove()?,
        Some(_) => note("Mend the others and run the same command again: only they will be asked."),
        None => {}
    }
    Ok(if tally.failed + tally.cells_left_out == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl Tally {
    fn count(&mut self, reply: Option<&Reply>, review: Option<&Review>) {
        self.failed += usize::from(reply.is_none());
        self.for_review += usize::from(review.is_some_and(|review| review.is_needed(reply)));
        self.models.extend(reply.map(|reply| printable(reply.model())));
    }

    fn report(&self, records: usize, has_threshold: bool) {
        note(format!("{} of {} answered.", records - self.failed, counted(records, "row")));
        if has_threshold {
            note(format!("{} marked for review.", counted(self.for_review, "row")));
        }
        if self.cells_left_out > 0 {
            note(format!("{} did not fit in the workbook.", counted(self.cells_left_out, "cell")));
        }
        if self.models.len() > 1 {
            let models = Vec::from_iter(self.models.iter().cloned()).join(", ");
            note(format!("The answers come from more than one model: {models}."));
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

fn open_journal(
    output: &Path,
    input: &Path,
    args: &BatchArgs,
    request: &Request,
) -> Result<Journal<IndexMap<String, Content>>> {
    for source in request.file.as_deref().into_iter().chain([input]) {
        crate::files::ensure_distinct(output, source)?;
    }
    if let Ok(existing) = output.metadata() {
        let name = output.display();
        ensure!(existing.is_file(), "--output needs a file, and {name} is not one");
        let may_replace = args.overwrite || existing.len() == 0 || journal::path_beside(output).exists();
        ensure!(may_replace, "{name} exists and no run of it is unfinished; --overwrite replaces it");
    }
    Journal::open("ask", output, args.overwrite)
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
}
