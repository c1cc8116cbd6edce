//! The same questions about every record of a file. The output has an entry for each, in the same order.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use encoding_rs::Encoding;
use gavel_protocol::{Content, excerpt};
use indexmap::{IndexMap, IndexSet};

use super::journal::Journal;
use super::output::Output;
use super::request::Request;
use crate::answer::field;
use crate::input::table::{Table, parse_delimiter};
use crate::input::{self, Record};
use crate::pool;
use crate::server::{Failure, Server};
use crate::terminal::{self, counted, printable};

/// How many of the input's columns are listed when `--column` names none of them.
const LISTED_COLUMNS: usize = 20;

#[derive(clap::Args)]
#[command(next_help_heading = "A file of states")]
pub struct BatchArgs {
    /// Ask about each row of this JSON Lines or CSV file, or - for standard input
    #[arg(short, long, value_name = "FILE")]
    pub input: Option<PathBuf>,
    /// Write here and be able to resume: CSV if the name ends in .csv, else JSON Lines [default: standard output]
    #[arg(short, long, value_name = "FILE", requires = "input")]
    output: Option<PathBuf>,
    /// Start afresh, replacing the output
    #[arg(long, requires = "output")]
    overwrite: bool,
    /// Send only this column or field as the state; may be repeated [default: the whole row]
    #[arg(long = "column", visible_alias = "field", value_name = "NAME", requires = "input")]
    columns: Vec<String>,
    /// Requests in flight at once
    #[arg(short = 'j', long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u16).range(1..=256))]
    pub concurrency: u16,
    /// The input's format [default: by its name, or else its first character]
    #[arg(long, requires = "input")]
    format: Option<Format>,
    /// The input's encoding, if the guess is wrong
    #[arg(long, value_parser = input::parse_encoding, requires = "input")]
    encoding: Option<&'static Encoding>,
    /// The CSV delimiter, if the guess is wrong
    #[arg(long, value_name = "CHARACTER", value_parser = parse_delimiter, requires = "input")]
    delimiter: Option<u8>,
    /// The line of the CSV header, if the guess is wrong
    #[arg(long, value_name = "N", requires = "input")]
    header_line: Option<std::num::NonZeroUsize>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Csv,
    Jsonl,
}

pub fn run(path: &Path, args: &BatchArgs, request: &Request, server: &Server) -> Result<ExitCode> {
    let name = input::name(path);
    let (records, columns) = read(path, args)?;
    let chosen =
        args.columns.iter().map(|wanted| find_column(&columns, wanted)).collect::<Result<Vec<_>>>()?;
    if chosen.is_empty() && columns.contains("state") {
        eprintln!("Each row is sent whole; --column state would send only its `state`.");
    }
    let journal = open_journal(path, args, request)?;
    let mut output = Output::new(args.output.as_deref(), &columns, &request.questions)?;

    let progress = terminal::progress(records.len());
    let ask = |record: &Record| {
        let body = server.body(request.about(state(record, &chosen).map_err(Failure::Request)?));
        if let Some(reply) = journal.as_ref().and_then(|journal| journal.recall(&body)) {
            return Ok(reply);
        }
        let reply = server.decide(&body, |cause| terminal::show_wait(&progress, cause))?;
        // A reply is kept only if it answers every question.
        for question in &request.questions {
            question.answer_in(&reply).map_err(Failure::Request)?;
        }
        if let Some(journal) = &journal {
            journal.append(&body, &reply).map_err(Failure::Server)?;
        }
        Ok(reply)
    };
    let mut failed = 0;
    let mut models = IndexSet::new();
    let finished = pool::in_order(&records, args.concurrency.into(), ask, |record, outcome| {
        match &outcome {
            Ok(reply) => {
                models.insert(printable(reply.model()));
            }
            Err(Failure::Request(error)) => {
                progress.suspend(|| eprintln!("{name}, line {}: {error}", record.line));
                failed += 1;
            }
            Err(Failure::Server(cause)) => bail!("stopped at line {} of {name}: {cause}", record.line),
        }
        progress.suspend(|| output.write(record, outcome.as_ref().map_err(Failure::message)))?;
        progress.set_message("");
        progress.inc(1);
        Ok(())
    });
    progress.finish_and_clear();
    match finished {
        // The program that reads the output has all it wants, as with `| head`.
        Err(error) if is_broken_pipe(&error) => return Ok(ExitCode::SUCCESS),
        Err(error) if journal.is_some() => bail!("{error:#}\nRun the same command again to resume."),
        finished => finished?,
    }

    eprintln!("{} of {} answered.", records.len() - failed, counted(records.len(), "row"));
    if models.len() > 1 {
        eprintln!("The answers come from more than one model: {}.", Vec::from_iter(models).join(", "));
    }
    match journal {
        Some(journal) if failed == 0 => journal.remove()?,
        Some(_) => eprintln!("Mend the others and run the same command again: only they will be asked."),
        None => {}
    }
    Ok(if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Only a run with `--output` has a journal, and so only such a run can be resumed.
fn open_journal(path: &Path, args: &BatchArgs, request: &Request) -> Result<Option<Journal>> {
    let Some(output) = &args.output else { return Ok(None) };
    if let Some(questions) = &request.file {
        input::ensure_distinct(output, questions)?;
    }
    input::ensure_distinct(output, path)?;
    Ok(Some(Journal::open(output, args.overwrite)?))
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
}

/// The records, and every column or field that they have.
fn read(path: &Path, args: &BatchArgs) -> Result<(Vec<Record>, IndexSet<String>)> {
    let name = input::name(path);
    let text = input::read_text(path, args.encoding)?;
    let guessed = if text.trim_start().starts_with(['{', '[']) { Format::Jsonl } else { Format::Csv };
    let format = args.format.or(Format::named_by(path)).unwrap_or(guessed);
    let mut columns = IndexSet::new();
    let records = if format == Format::Csv {
        let table =
            Table::parse(&text, args.delimiter, args.header_line.map(usize::from)).context(name.clone())?;
        if let Some(line) = table.guessed_header {
            eprintln!("{name}: taking line {line} as the header; --header-line names another");
        }
        columns.extend(table.columns);
        table.records
    } else {
        let records = input::json::records(&text);
        for record in &records {
            if let Content::Object(fields) = &record.content {
                columns.extend(fields.keys().cloned());
            }
        }
        records
    };
    ensure!(!records.is_empty(), "{name} holds no rows");
    Ok((records, columns))
}

impl Format {
    pub fn named_by(path: &Path) -> Option<Self> {
        match path.extension()?.to_ascii_lowercase().to_str()? {
            "csv" | "tsv" => Some(Self::Csv),
            "jsonl" | "ndjson" | "json" => Some(Self::Jsonl),
            _ => None,
        }
    }
}

/// Prefers the exact name, and otherwise takes one that differs only in case.
fn find_column<'a>(columns: &'a IndexSet<String>, wanted: &str) -> Result<&'a String> {
    let alike = || columns.iter().find(|column| column.to_lowercase() == wanted.to_lowercase());
    columns.get(wanted).or_else(alike).with_context(|| {
        let known: Vec<_> =
            columns.iter().take(LISTED_COLUMNS).map(|column| format!("`{}`", excerpt(column))).collect();
        format!("--column: the input has no `{}`; it has [{}]", excerpt(wanted), known.join(", "))
    })
}

/// The state to send for a record: all of it, the one chosen cell, or an object of the chosen cells.
fn state(record: &Record, columns: &[&String]) -> Result<Content, String> {
    let cell = |name: &str| {
        field(&record.content, name).cloned().ok_or_else(|| format!("the row has no `{}`", excerpt(name)))
    };
    match (&record.problem, columns) {
        (Some(problem), _) => Err(problem.clone()),
        (None, []) => Ok(record.content.clone()),
        (None, [only]) => cell(only),
        (None, several) => {
            let mut cells = IndexMap::new();
            for &name in several {
                cells.insert(name.clone(), cell(name)?);
            }
            Ok(Content::Object(cells))
        }
    }
}
