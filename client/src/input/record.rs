//! One entry of a user's file, and the state that it makes.

use gavel_protocol::{Content, excerpt};
use indexmap::IndexMap;

use crate::answer::field;

/// The error of a record whose chosen columns hold nothing. It is no fault, and the record is not asked about.
pub const EMPTY: &str = "empty";

#[derive(Clone)]
pub struct Record {
    /// Where the record begins, counting from 1 as an editor does. In Parquet it is the row's number.
    pub line: usize,
    /// The record's value, or its text if it could not be read.
    pub content: Content,
    /// Why the record could not be read.
    pub problem: Option<String>,
    /// The columns that hold a formula with no stored result.
    pub uncomputed: Vec<String>,
}

impl Record {
    pub(super) fn new(line: usize, text: &str, content: Result<Content, String>) -> Self {
        let (content, problem) = match content {
            Ok(content) => (content, None),
            Err(problem) => (text.into(), Some(problem)),
        };
        Self { line, content, problem, uncomputed: Vec::new() }
    }

    /// Gives the state to send: all of the record, the one chosen cell, or an object of the chosen cells.
    pub fn state(&self, columns: &[String]) -> Result<Content, String> {
        if let Some(problem) = &self.problem {
            return Err(problem.clone());
        }
        if columns.is_empty() {
            self.uncomputed.iter().try_for_each(|name| self.cell(name).map(drop))?;
            return Ok(self.content.clone());
        }
        let mut cells = IndexMap::new();
        for name in columns {
            let cell = self.cell(name)?.ok_or_else(|| format!("the row has no `{}`", excerpt(name)))?;
            cells.insert(name.clone(), cell.clone());
        }
        if cells.values().all(is_blank) {
            return Err(EMPTY.into());
        }
        Ok(if columns.len() == 1 {
            cells.swap_remove_index(0).expect("it has one").1
        } else {
            Content::Object(cells)
        })
    }

    /// Gives a cell, if the record has it. It fails if the workbook does not say what the cell holds.
    pub fn cell(&self, column: &str) -> Result<Option<&Content>, String> {
        if self.uncomputed.iter().any(|name| name == column) {
            return Err(format!(
                "`{}` is a formula with no stored result; open the workbook in a spreadsheet and save it",
                excerpt(column)
            ));
        }
        Ok(field(&self.content, column))
    }

    pub fn columns(&self) -> impl Iterator<Item = &String> {
        let cells = if let Content::Object(cells) = &self.content { Some(cells) } else { None };
        cells.into_iter().flat_map(IndexMap::keys)
    }

    /// Roughly the memory that it takes.
    pub(super) fn bytes(&self) -> usize {
        fn bytes_of(content: &Content) -> usize {
            size_of::<Content>()
                + match content {
                    Content::String(text) => text.len(),
                    Content::Array(items) => items.iter().map(bytes_of).sum(),
                    Content::Object(entries) => {
                        entries.iter().map(|(key, value)| key.len() + bytes_of(value)).sum()
                    }
                    _ => 0,
                }
        }
        bytes_of(&self.content)
    }
}

fn is_blank(cell: &Content) -> bool {
    match cell {
        Content::String(text) => text.trim().is_empty(),
        other => other.is_blank(),
    }
}
