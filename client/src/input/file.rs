//! A file of records in any format, and the cells of each that make its state.

use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use encoding_rs::Encoding;
use gavel_protocol::{Content, excerpt};
use indexmap::{IndexMap, IndexSet};

use super::table::Table;
use super::{Record, delimited, json, workbook};
use crate::answer::{field, text};
use crate::aspect::holds_answers;
use crate::sheet::formula;
use crate::terminal::{counted, note};

/// How many of the input's columns are listed when a flag names none of them.
const LISTED_COLUMNS: usize = 20;
/// How many empty records are named, before the rest are only counted.
const LISTED_EMPTY_RECORDS: usize = 100;

#[derive(clap::Args)]
pub struct ReadingArgs {
    /// The format of a file of text [default: by its name, or else its first character]
    #[arg(long)]
    format: Option<Format>,
    /// The file's encoding, if the guess is wrong
    #[arg(long, value_parser = super::parse_encoding)]
    pub encoding: Option<&'static Encoding>,
    /// The CSV delimiter, if the guess is wrong
    #[arg(long, value_name = "CHARACTER", value_parser = delimited::parse_delimiter)]
    delimiter: Option<u8>,
    /// The line of a table's header, if the guess is wrong
    #[arg(long, value_name = "N")]
    header_line: Option<NonZeroUsize>,
    /// The sheet of a workbook [default: the first that is shown and holds anything]
    #[arg(long, value_name = "NAME")]
    sheet: Option<String>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Csv,
    Jsonl,
}

pub struct RecordFile {
    /// As messages give it.
    pub name: String,
    pub records: Vec<Record>,
    /// Every column or field that the records have.
    pub columns: IndexSet<String>,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Json,
    Delimited(u8),
    Workbook,
}

impl RecordFile {
    pub fn read(path: &Path, args: &ReadingArgs) -> Result<Self> {
        let name = super::name(path);
        let bytes = super::read_bytes(path)?;
        let header_line = args.header_line.map(usize::from);
        let file = if workbook::is_one(&bytes) {
            let table = workbook::parse(&name, &bytes, args.sheet.as_deref(), header_line);
            Self::of_table(table.context(name.clone())?, name, Kind::Workbook)
        } else {
            ensure!(args.sheet.is_none(), "--sheet: {name} is not a workbook");
            let text = super::decode_records(&name, &bytes, args.encoding)?;
            ensure!(!text.trim().is_empty(), "{name} holds no rows");
            let guessed = if text.trim_start().starts_with(['{', '[']) { Format::Jsonl } else { Format::Csv };
            match args.format.or(Format::named_by(path)).unwrap_or(guessed) {
                Format::Jsonl => Self::of_json(&text, name),
                Format::Csv => {
                    let (table, delimiter) =
                        delimited::parse(&text, args.delimiter, header_line).context(name.clone())?;
                    Self::of_table(table, name, Kind::Delimited(delimiter))
                }
            }
        };
        ensure!(!file.records.is_empty(), "{} holds no rows", file.name);
        Ok(file)
    }

    fn of_json(text: &str, name: String) -> Self {
        let records = json::records(text);
        let mut columns = IndexSet::new();
        for record in &records {
            if let Content::Object(fields) = &record.content {
                columns.extend(fields.keys().cloned());
            }
        }
        Self { name, records, columns, kind: Kind::Json }
    }

    fn of_table(table: Table, name: String, kind: Kind) -> Self {
        if let Some(line) = table.guessed_header {
            note(format!("{name}: taking line {line} as the header; --header-line names another"));
        }
        let mut file =
            Self { name, records: table.records, columns: table.columns.into_iter().collect(), kind };
        if kind != Kind::Workbook && file.has_answers() {
            file.unescape_formulas();
        }
        file
    }

    /// Whether `gavel ask` wrote this table.
    pub fn has_answers(&self) -> bool {
        self.columns.iter().any(|column| holds_answers(&self.columns, column))
    }

    /// Takes away the marks that `ask` added. In anyone else's file an apostrophe is part of the text.
    fn unescape_formulas(&mut self) {
        self.columns = self.columns.iter().map(|name| formula::unescape(name)).collect();
        for record in &mut self.records {
            if let Content::Object(cells) = &mut record.content {
                let unescape = |(name, cell): (&String, &Content)| {
                    (formula::unescape(name), Content::String(formula::unescape(&text(cell))))
                };
                *cells = cells.iter().map(unescape).collect();
            }
        }
    }

    /// Prefers the exact name, and otherwise takes one that differs only in case.
    pub fn find_column(&self, flag: &str, wanted: &str) -> Result<&str> {
        let alike = || self.columns.iter().find(|column| column.to_lowercase() == wanted.to_lowercase());
        let Some(column) = self.columns.get(wanted).or_else(alike) else {
            let listed = self.columns.iter().take(LISTED_COLUMNS);
            let known: Vec<_> = listed.map(|column| format!("`{}`", excerpt(column))).collect();
            bail!("{flag}: the input has no `{}`; it has [{}]", excerpt(wanted), known.join(", "));
        };
        Ok(column)
    }

    /// The columns that `--column` names.
    pub fn state_columns(&self, wanted: &[String]) -> Result<Vec<&str>> {
        wanted.iter().map(|wanted| self.find_column("--column", wanted)).collect()
    }

    /// Warns of each record that has nothing in these columns, since its answer will be about nothing.
    pub fn warn_of_empty_states<'a>(&self, records: impl Iterator<Item = &'a Record>, columns: &[&str]) {
        if columns.is_empty() {
            return;
        }
        let is_blank = |cell: &Content| match cell {
            Content::String(text) => text.trim().is_empty(),
            other => other.is_blank(),
        };
        let mut empty = records
            .filter(|record| columns.iter().all(|name| field(&record.content, name).is_some_and(is_blank)));
        let names = excerpt(&columns.join("`, `"));
        for record in empty.by_ref().take(LISTED_EMPTY_RECORDS) {
            note(format!("warning: {}, line {}: `{names}` is empty", self.name, record.line));
        }
        let more = empty.count();
        if more > 0 {
            note(format!("warning: `{names}` is also empty in {}", counted(more, "later row")));
        }
    }
}

impl Record {
    /// The state to send: all of the record, the one chosen cell, or an object of the chosen cells.
    pub fn state(&self, columns: &[&str]) -> Result<Content, String> {
        let cell = |name: &str| {
            field(&self.content, name).cloned().ok_or_else(|| format!("the row has no `{}`", excerpt(name)))
        };
        match (&self.problem, columns) {
            (Some(problem), _) => Err(problem.clone()),
            (None, []) => Ok(self.content.clone()),
            (None, [only]) => cell(only),
            (None, several) => {
                let mut cells = IndexMap::new();
                for &name in several {
                    cells.insert(name.to_owned(), cell(name)?);
                }
                Ok(Content::Object(cells))
            }
        }
    }
}

impl Format {
    fn named_by(path: &Path) -> Option<Self> {
        match path.extension()?.to_ascii_lowercase().to_str()? {
            "csv" | "tsv" => Some(Self::Csv),
            "jsonl" | "ndjson" | "json" => Some(Self::Jsonl),
            _ => None,
        }
    }
}
