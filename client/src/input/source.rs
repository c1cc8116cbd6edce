//! A file of records in any format: its columns, and its records as often as they are wanted.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Result, bail, ensure};
use gavel_protocol::{Content, excerpt};
use indexmap::{IndexMap, IndexSet};

use super::args::Format;
use super::delimited::{Layout, Rows};
use super::file::Container;
use super::header::SAMPLE_SIZE;
use super::origin::Reading;
use super::records::{Emit, failure_of};
use super::table::Table;
use super::text::Text;
use super::workbook::Sheet;
use super::{ParquetFile, ReadingArgs, Record, Records, UserFile, json};
use crate::sheet::Column;
use crate::terminal::{counted, note};

/// The column of a decision log that holds the text.
pub const STATE: &str = "state";
/// The rest of a decision log's line is of no use in a table.
const LOG_COLUMNS: [&str; 3] = ["time", "id", STATE];
/// How many columns or lines a message lists.
const LISTED: usize = 20;

pub struct Input {
    /// As messages give it.
    pub name: Arc<str>,
    /// The columns that are known so far. A later record may have more.
    pub columns: IndexSet<String>,
    /// The first records.
    pub sample: Vec<Record>,
    /// No fewer than there are records, unless one line of JSON holds several. It is unknown for a pipe.
    pub most_records: Option<usize>,
    /// By column: its name in the file, which two columns may share.
    written_names: IndexMap<String, String>,
    reader: Reader,
}

#[derive(Clone)]
pub enum Kind {
    Json,
    DecisionLog,
    Delimited(Layout, Table),
    Workbook(Sheet, Table),
    Parquet(ParquetFile),
}

#[derive(Clone)]
struct Reader {
    file: UserFile,
    kind: Kind,
    has_noted_skipped: Arc<AtomicBool>,
}

impl Input {
    /// `wanted` are the columns that the user has named. They help to find the sheet and the header.
    pub fn new(file: UserFile, args: &ReadingArgs, wanted: &[String]) -> Result<Self> {
        let name = file.name.clone();
        ensure!(
            args.sheet.is_none() || file.container == Container::Workbook,
            "--sheet: {name} is not a workbook"
        );
        ensure!(!file.is_text() || !file.opening.trim().is_empty(), "{name} holds no rows");
        let lines = if file.is_text() { file.check_text()? } else { None };
        let kind = match file.is_decision_log()? {
            true => Kind::DecisionLog,
            false => Kind::of(&file, args, wanted).map_err(|error| failure_of(&name, &error))?,
        };
        let (written_names, width, most_records) = match &kind {
            Kind::Json | Kind::DecisionLog => (IndexMap::new(), 0, lines.map(|lines| lines + 1)),
            Kind::Delimited(_, table) => (table.names.clone(), table.width, lines),
            Kind::Workbook(sheet, table) => (table.names.clone(), table.width, Some(sheet.bounds.rows)),
            Kind::Parquet(parquet) => (parquet.names(), usize::MAX, Some(parquet.row_count())),
        };
        if let Kind::Delimited(_, table) | Kind::Workbook(_, table) = &kind
            && table.has_titles
        {
            let line = table.header().line;
            note(format!("{name}: taking line {line} as the header; --header-line names another"));
        }
        let reader = Reader { file, kind, has_noted_skipped: Arc::default() };
        let sample = reader.sample()?;
        ensure!(!sample.is_empty(), "{name} holds no rows");
        let known = written_names.keys().take(width).chain(sample.iter().flat_map(Record::columns));
        let columns = known.cloned().collect();
        let mut input = Self { name, columns, sample, most_records, written_names, reader };
        input.look_further_for(wanted)?;
        Ok(input)
    }

    pub fn kind(&self) -> &Kind {
        &self.reader.kind
    }

    pub fn records(&self) -> Records {
        self.reader.spawn(self.reader.file.origin.reading())
    }

    /// Gives the records of an input that is not read again.
    pub fn last_records(&self) -> Records {
        self.reader.spawn(self.reader.file.origin.last_reading())
    }

    /// Reads every record into memory, and learns all the columns.
    pub fn read_all(&mut self) -> Result<Vec<Record>> {
        let records = self.last_records().collect::<Result<Vec<_>>>()?;
        self.columns.extend(records.iter().flat_map(Record::columns).cloned());
        Ok(records)
    }

    /// Describes one of its columns for a table that is written.
    pub fn column(&self, key: &str) -> Column {
        let name = self.written_names.get(key).map_or(key, String::as_str);
        Column { name: name.into(), ..Column::of_text(key) }
    }

    /// Finds the column with this name, or else one whose name differs only in case.
    pub fn column_named(&self, wanted: &str) -> Option<&String> {
        let alike = || self.columns.iter().find(|column| column.to_lowercase() == wanted.to_lowercase());
        self.columns.get(wanted).or_else(alike)
    }

    /// Finds the one column that a flag names.
    pub fn find_column(&self, flag: &str, wanted: &str) -> Result<String> {
        let Some(column) = self.column_named(wanted) else {
            if let Some(Record { line, problem: Some(problem), .. }) =
                self.sample.first().filter(|_| self.columns.is_empty())
            {
                bail!("{}, line {line}: {problem}", self.name);
            }
            let known = Vec::from_iter(
                self.columns.iter().take(LISTED).map(|column| format!("`{}`", excerpt(column))),
            );
            bail!("{flag}: {} has no `{}`; it has [{}]", self.name, excerpt(wanted), known.join(", "));
        };
        let namesakes = self.written_names.values().filter(|name| *name == column).count();
        ensure!(
            namesakes < 2,
            "{flag}: {} has {namesakes} columns named `{}`; rename one",
            self.name,
            excerpt(column)
        );
        Ok(column.clone())
    }

    /// Finds the columns that `--column` names. A decision log has only one to offer.
    pub fn state_columns(&self, wanted: &[String]) -> Result<Vec<String>> {
        if matches!(self.kind(), Kind::DecisionLog) {
            return Ok(vec![STATE.into()]);
        }
        wanted.iter().map(|wanted| self.find_column("--column", wanted)).collect()
    }

    /// The same for one of several files, some of which may have been picked from a decision log.
    pub fn state_columns_or_state(&self, wanted: &[String]) -> Result<Vec<String>> {
        let lacks_all = !wanted.is_empty() && wanted.iter().all(|name| self.column_named(name).is_none());
        if lacks_all && self.columns.contains(STATE) && self.columns.contains("time") {
            return Ok(vec![STATE.into()]);
        }
        self.state_columns(wanted)
    }

    /// In JSON, a field may first appear in any record.
    fn look_further_for(&mut self, wanted: &[String]) -> Result<()> {
        let has_all = |input: &Self| wanted.iter().all(|name| input.column_named(name).is_some());
        if !matches!(self.kind(), Kind::Json) || has_all(self) {
            return Ok(());
        }
        for record in self.records() {
            self.columns.extend(record?.columns().cloned());
            if has_all(self) {
                break;
            }
        }
        Ok(())
    }
}

impl Kind {
    fn of(file: &UserFile, args: &ReadingArgs, wanted: &[String]) -> Result<Self> {
        match file.container {
            Container::Workbook => {
                let (sheet, table) = Sheet::choose(file, args, wanted)?;
                return Ok(Self::Workbook(sheet, table));
            }
            Container::Parquet => return Ok(Self::Parquet(ParquetFile::open(file.origin.clone())?)),
            Container::Plain | Container::Gzip | Container::Zstd => {}
        }
        let guessed =
            if file.opening.trim_start().starts_with(['{', '[']) { Format::Jsonl } else { Format::Csv };
        if args.format.or(Format::named_by(&file.name)).unwrap_or(guessed) == Format::Jsonl {
            return Ok(Self::Json);
        }
        let layout = Layout::of(&file.opening, args.delimiter, args.header_line.map(usize::from), wanted);
        let table = Table::new(&layout.sample(&file.opening), args.header_line.is_some(), wanted, true)?;
        Ok(Self::Delimited(layout, table))
    }

    pub fn delimiter(&self) -> Option<u8> {
        if let Self::Delimited(layout, _) = self { Some(layout.delimiter) } else { None }
    }
}

impl Reader {
    fn spawn(&self, reading: Reading) -> Records {
        let reader = self.clone();
        Records::spawn(self.file.name.clone(), move |emit| {
            let skipped = reader.read(reader.file.text(reading)?, emit)?;
            let may_grow = matches!(reader.kind, Kind::DecisionLog | Kind::Workbook(..));
            ensure!(
                may_grow || !reader.file.origin.has_changed()?,
                "it changed while it was being read; run again"
            );
            reader.note_skipped(&skipped);
            Ok(())
        })
    }

    /// Gives the first records. Text is sampled from its opening, since a pipe may not have more yet.
    fn sample(&self) -> Result<Vec<Record>> {
        let mut sample = Vec::new();
        if self.file.is_text() {
            // The opening may end in the middle of a record. The run itself reports a real mistake.
            let _ = self.read(Text::of(&self.file.opening), &mut |record| {
                sample.push(record);
                sample.len() < SAMPLE_SIZE
            });
        }
        if sample.is_empty() {
            let most = if self.file.is_text() { 1 } else { SAMPLE_SIZE };
            sample = self.spawn(self.file.origin.reading()).take(most).collect::<Result<_>>()?;
        }
        Ok(sample)
    }

    /// Emits the records, and gives the lines of a table that hold none. Only a file of text uses `text`.
    fn read(&self, text: Text, emit: Emit) -> Result<Vec<usize>> {
        match &self.kind {
            Kind::Delimited(layout, table) => {
                return table.read(Rows::new(text, *layout).map(|row| Ok(row?)), emit);
            }
            Kind::Workbook(sheet, table) => return table.read(sheet.rows(), emit),
            Kind::Parquet(parquet) => parquet.read(emit)?,
            Kind::Json => json::read(text, &self.file.opening, emit)?,
            Kind::DecisionLog => json::read(text, &self.file.opening, &mut |mut record| {
                if let Content::Object(fields) = &mut record.content {
                    fields.retain(|name, _| LOG_COLUMNS.contains(&name.as_str()));
                }
                emit(record)
            })?,
        }
        Ok(Vec::new())
    }

    fn note_skipped(&self, lines: &[usize]) {
        if lines.is_empty() || self.has_noted_skipped.swap(true, Relaxed) {
            return;
        }
        let listed = Vec::from_iter(lines.iter().take(LISTED).map(usize::to_string)).join(", ");
        let more = if lines.len() > LISTED { " and later" } else { "" };
        let (name, count) = (&self.file.name, counted(lines.len(), "line"));
        note(format!(
            "{name}: skipped {count} as a footer, totals or a repeated header: line {listed}{more}"
        ));
    }
}
