//! The same questions about every row of a file. Each row gives one output row, in the same order.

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
use crate::input::{self, Row};
use crate::pool;
use crate::server::{Failure, Server};
use crate::terminal::{self, counted, printable};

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
    let (rows, columns) = read(path, args)?;
    let chosen =
        args.columns.iter().map(|wanted| find_column(&columns, wanted)).collect::<Result<Vec<_>>>()?;
    if chosen.is_empty() && columns.contains("state") {
        eprintln!("Each row is sent whole; --column state would send only its `state`.");
    }
    let journal = args.output.as_deref().map(|output| {
        request
            .file
            .as_deref()
            .into_iter()
            .chain([path])
            .try_for_each(|input| input::ensure_distinct(output, input))?;
        Journal::open(output, args.overwrite)
    });
    let journal = journal.transpose()?;
    let mut output = Output::new(args.output.as_deref(), &columns, &request.questions)?;

    let progress = terminal::progress(rows.len());
    let ask = |row: &Row| {
        let body = server.body(request.about(state(row, &chosen).map_err(Failure::Request)?));
        if let Some(reply) = journal.as_ref().and_then(|journal| journal.recall(&body)) {
            return Ok(reply);
        }
        let reply = server.decide(&body, |cause| terminal::show_wait(&progress, cause))?;
        request
            .questions
            .iter()
            .try_for_each(|question| question.answer_in(&reply).map(drop))
            .map_err(Failure::Request)?;
        journal.iter().try_for_each(|journal| journal.record(&body, &reply)).map_err(Failure::Server)?;
        Ok(reply)
    };
    let (mut failed, mut models) = (0, IndexSet::new());
    let finished = pool::in_order(&rows, args.concurrency.into(), ask, |row, outcome| {
        match &outcome {
            Ok(reply) => drop(models.insert(printable(reply.model()))),
            Err(Failure::Request(error)) => {
                progress.suspend(|| eprintln!("{name}, line {}: {error}", row.line));
                failed += 1;
            }
            Err(Failure::Server(cause)) => bail!("stopped at line {} of {name}: {cause}", row.line),
        }
        progress.suspend(|| output.write(row, outcome.as_ref().map_err(Failure::message)))?;
        progress.set_message("");
        progress.inc(1);
        Ok(())
    });
    progress.finish_and_clear();
    match finished {
        Err(error)
            if error
                .downcast_ref()
                .is_some_and(|error: &std::io::Error| error.kind() == ErrorKind::BrokenPipe) =>
        {
            return Ok(ExitCode::SUCCESS);
        }
        Err(error) if journal.is_some() => bail!("{error:#}\nRun the same command again to resume."),
        finished => finished?,
    }

    eprintln!("{} of {} answered.", rows.len() - failed, counted(rows.len(), "row"));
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

/// The rows, and every column or field that they have.
fn read(path: &Path, args: &BatchArgs) -> Result<(Vec<Row>, IndexSet<String>)> {
    let name = input::name(path);
    let text = input::read_text(path, args.encoding)?;
    let looks_like_json = text.trim_start().starts_with(['{', '[']);
    let format = args.format.or(Format::named_by(path)).unwrap_or(if looks_like_json {
        Format::Jsonl
    } else {
        Format::Csv
    });
    let (rows, columns) = if format == Format::Csv {
        let table =
            Table::parse(&text, args.delimiter, args.header_line.map(usize::from)).context(name.clone())?;
        if let Some(line) = table.guessed_header {
            eprintln!("{name}: taking line {line} as the header; --header-line names another");
        }
        (table.rows, table.columns.into_iter().collect())
    } else {
        let rows = input::json::rows(&text);
        let objects = rows
            .iter()
            .filter_map(|row| if let Content::Object(fields) = &row.content { Some(fields) } else { None });
        let columns = objects.flat_map(IndexMap::keys).cloned().collect();
        (rows, columns)
    };
    ensure!(!rows.is_empty(), "{name} holds no rows");
    Ok((rows, columns))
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

fn find_column<'a>(columns: &'a IndexSet<String>, wanted: &str) -> Result<&'a String> {
    let alike = || columns.iter().find(|column| column.to_lowercase() == wanted.to_lowercase());
    columns.get(wanted).or_else(alike).with_context(|| {
        let known: Vec<_> = columns.iter().take(20).map(|column| format!("`{}`", excerpt(column))).collect();
        format!("--column: the input has no `{}`; it has [{}]", excerpt(wanted), known.join(", "))
    })
}

fn state(row: &Row, columns: &[&String]) -> Result<Content, String> {
    let cell = |name: &str| {
        field(&row.content, name).cloned().ok_or_else(|| format!("the row has no `{}`", excerpt(name)))
    };
    match (&row.problem, columns) {
        (Some(problem), _) => Err(problem.clone()),
        (None, []) => Ok(row.content.clone()),
        (None, [only]) => cell(only),
        (None, several) => several
            .iter()
            .map(|&name| Ok((name.clone(), cell(name)?)))
            .collect::<Result<_, _>>()
            .map(Content::Object),
    }
}
