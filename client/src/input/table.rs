//! A table's rows as records: each an object of text by column name, without titles, footers or a repeated header.

use anyhow::{Context, Result, ensure};
use gavel_protocol::Content;
use indexmap::{IndexMap, IndexSet};

use super::records::Emit;
use super::{Record, header};
use crate::aspect::has_answers;
use crate::sheet::formula;
use crate::terminal::counted;

/// A longer run of lone cells is data, not a footer.
const MAX_FOOTER_ROWS: usize = 20;
/// A cell further than this beyond the header is a stray one, and does not widen the other rows.
const MAX_UNNAMED_COLUMNS: usize = 16;
const FOOTER_OPENINGS: [&str; 7] =
    ["confidential", "copyright", "©", "exported", "generated", "printed", "report generated"];
const TOTAL_WORDS: [&str; 4] = ["total", "totals", "grand total", "sum"];

/// A row that is not empty, before it is known to be a title, the header or data.
#[derive(Clone, Default)]
pub struct RawRow {
    pub line: usize,
    pub last_line: usize,
    /// As a file of text has it.
    pub text: String,
    /// They are trimmed, and never read as numbers.
    pub cells: Vec<String>,
    /// A cell opens with a quote and does not end with one. `cells` is then empty.
    pub has_stray_quote: bool,
    /// The indices of the cells that are formulas with no stored result.
    pub uncomputed: Vec<usize>,
}

#[derive(Clone)]
pub struct Table {
    header: RawRow,
    /// By each cell of the header: a name that no other column has, and the name as it was written.
    pub names: IndexMap<String, String>,
    /// The columns after these have no name and were empty in the sample. A record has them only if it fills them.
    pub width: usize,
    pub has_titles: bool,
    /// Whether the first column is one that the user has named.
    is_first_wanted: bool,
    /// Whether `ask` wrote it as CSV, and so marked what looks like a formula.
    is_escaped: bool,
    /// In CSV, a row that is wider than the header has a delimiter that should have been quoted.
    is_text: bool,
}

impl RawRow {
    /// The number of cells up to the last that holds something.
    pub fn extent(&self) -> usize {
        let filled = self.cells.iter().rposition(|cell| !cell.is_empty());
        filled.max(self.uncomputed.last().copied()).map_or(0, |last| last + 1)
    }

    pub fn follows_a_gap_after(&self, above: &Self) -> bool {
        self.line > above.last_line + 1
    }

    pub fn has_cells_named(&self, names: &[String]) -> bool {
        names.iter().all(|name| self.cells.iter().any(|cell| cell.to_lowercase() == name.to_lowercase()))
    }

    /// Cuts off a lone cell that lies beyond a long run of empty ones.
    fn drop_strays(&mut self) {
        let gap =
            self.cells.windows(MAX_UNNAMED_COLUMNS + 1).position(|run| run.iter().all(String::is_empty));
        if let Some(gap) = gap
            .filter(|&gap| gap > 0 && self.cells[gap..].iter().filter(|cell| !cell.is_empty()).count() == 1)
        {
            self.cells.truncate(gap + MAX_UNNAMED_COLUMNS);
        }
    }

    fn is_about_a_report(&self) -> bool {
        self.cells
            .first()
            .is_some_and(|cell| FOOTER_OPENINGS.iter().any(|words| cell.to_lowercase().starts_with(words)))
    }

    /// Whether it reads like `Total,,4`.
    fn is_total(&self) -> bool {
        let mut filled = self.cells.iter().filter(|cell| !cell.is_empty());
        let is_word = |cell: &String| {
            TOTAL_WORDS.iter().any(|word| cell.trim_end_matches(':').eq_ignore_ascii_case(word))
        };
        let is_number = |cell: &String| {
            cell.contains(|c: char| c.is_ascii_digit()) && !cell.contains(char::is_alphabetic)
        };
        filled.next().is_some_and(is_word) && filled.next().is_some_and(is_number) && filled.all(is_number)
    }
}

impl Table {
    /// `sample` is the first rows, and `wanted` the columns that the user has named.
    pub fn new(
        sample: &[RawRow],
        begins_with_header: bool,
        wanted: &[String],
        is_text: bool,
    ) -> Result<Self> {
        let titles = if begins_with_header { 0 } else { header::count_titles(sample, wanted) };
        let mut header = sample.get(titles).context("there is no header row")?.clone();
        header.drop_strays();
        ensure!(!header.has_stray_quote, "line {}: a quote in the header is not closed", header.line);
        let is_escaped = is_text && has_answers(&header.cells.iter().cloned().collect());
        let written = |(index, cell): (usize, &String)| match cell.as_str() {
            "" => unnamed(index),
            name if is_escaped => formula::unescape(name),
            name => name.to_owned(),
        };
        let extents = sample[titles..].iter().map(RawRow::extent);
        let used =
            extents.filter(|&extent| extent <= header.extent() + MAX_UNNAMED_COLUMNS).max().unwrap_or(0);
        let names = with_unique_keys(header.cells.iter().enumerate().map(written).collect());
        let first = names.keys().next().map(|name| name.to_lowercase());
        Ok(Self {
            width: used.min(names.len()),
            has_titles: titles > 0,
            is_first_wanted: wanted.iter().any(|name| Some(name.to_lowercase()) == first),
            names,
            header,
            is_escaped,
            is_text,
        })
    }

    pub fn header(&self) -> &RawRow {
        &self.header
    }

    /// Emits the records among the rows, and gives the lines below the header that hold none.
    pub fn read(&self, rows: impl Iterator<Item = Result<RawRow>>, emit: Emit) -> Result<Vec<usize>> {
        let mut skipped = Vec::new();
        // These are a footer if nothing else follows them.
        let mut held: Vec<RawRow> = Vec::new();
        let mut last_line = self.header.last_line;
        let mut has_lone_cells = false;
        for row in rows {
            let row = row?;
            if row.line <= self.header.line {
                continue;
            }
            let is_apart = row.line > last_line + 1 || !held.is_empty();
            last_line = row.last_line;
            if self.repeats_header(&row) {
                skipped.push(row.line);
                continue;
            }
            let may_be_footer = row.is_total() || (is_apart && !has_lone_cells && self.is_remark(&row));
            held.push(row);
            if !may_be_footer || held.len() > MAX_FOOTER_ROWS {
                for row in held.drain(..) {
                    has_lone_cells |= self.is_remark(&row);
                    if !emit(self.record(row)) {
                        return Ok(Vec::new());
                    }
                }
            }
        }
        // In the column of the text, a lone cell may as well be a row that has no label yet.
        if self.is_first_wanted && !held.iter().any(|row| row.is_total() || row.is_about_a_report()) {
            held.into_iter().all(|row| emit(self.record(row)));
        } else {
            skipped.extend(held.iter().map(|row| row.line));
        }
        Ok(skipped)
    }

    /// Whether only the first cell is filled, and is not plainly the text of a row whose other cells are empty.
    fn is_remark(&self, row: &RawRow) -> bool {
        self.width > 1 && row.extent() == 1 && (!self.is_first_wanted || row.cells.len() < self.width)
    }

    /// Joined exports each have a header, which may follow a byte order mark.
    fn repeats_header(&self, row: &RawRow) -> bool {
        let extent = self.header.extent();
        let is_same = |(cell, name): (&String, &String)| cell.trim_matches(['\u{feff}', '"']) == name;
        extent > 1 && row.extent() == extent && row.cells.iter().zip(&self.header.cells).all(is_same)
    }

    fn record(&self, mut row: RawRow) -> Record {
        let (extent, columns) = (row.extent(), self.names.len());
        if row.has_stray_quote {
            let problem =
                "a cell opens with a quote and does not end with one; inside quotes, write \" as \"\"";
            return Record::new(row.line, &row.text, Err(problem.into()));
        }
        if self.is_text && extent > columns {
            let advice = "quote any cell that holds the delimiter";
            let problem =
                format!("the header has {} and this row has {extent}; {advice}", counted(columns, "column"));
            return Record::new(row.line, &row.text, Err(problem));
        }
        row.cells.resize(self.width.max(extent), String::new());
        let name_of =
            |index: usize| self.names.get_index(index).map_or_else(|| unnamed(index), |(key, _)| key.clone());
        let mut cells = IndexMap::with_capacity(self.width);
        for (index, cell) in row.cells.into_iter().enumerate() {
            if index < self.width || !cell.is_empty() {
                let text = if self.is_escaped { formula::unescape(&cell) } else { cell };
                cells.insert(name_of(index), Content::String(text));
            }
        }
        let uncomputed = row.uncomputed.into_iter().map(name_of).collect();
        Record { line: row.line, content: Content::Object(cells), problem: None, uncomputed }
    }
}

fn unnamed(index: usize) -> String {
    format!("column {}", index + 1)
}

/// Gives each name a key of its own. A repeated one gets a number, as in `Comment (2)`.
pub fn with_unique_keys(names: Vec<String>) -> IndexMap<String, String> {
    let written = IndexSet::<_>::from_iter(names.iter().cloned());
    let mut counts = IndexMap::<&String, usize>::new();
    let mut keyed = IndexMap::new();
    for name in &names {
        let count = counts.entry(name).or_insert(1);
        let mut key = name.clone();
        while keyed.contains_key(&key) || (key != *name && written.contains(&key)) {
            *count += 1;
            key = format!("{name} ({count})");
        }
        keyed.insert(key, name.clone());
    }
    keyed
}
