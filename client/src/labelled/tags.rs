//! `--tags`: one column that labels every noul.

use anyhow::{Result, ensure};
use gavel_protocol::{Content, QuestionType, excerpt};
use indexmap::IndexSet;

use super::Label;
use super::label::{is_placeholder, loosely};
use crate::answer::{Question, field, text};
use crate::input::Record;
use crate::terminal::note;

/// How many unknown tags are named.
const LISTED: usize = 10;

pub struct Tags {
    pub column: String,
    /// Each noul's index, and its id as tags are compared.
    nouls: Vec<(usize, String)>,
}

impl Tags {
    pub fn new(column: String, questions: &[Question]) -> Result<Self> {
        let nouls = questions.iter().enumerate().filter(|(_, question)| question.kind == QuestionType::Noul);
        let nouls = Vec::from_iter(nouls.map(|(index, question)| (index, loosely(&question.id))));
        ensure!(!nouls.is_empty(), "--tags labels yes-or-no questions, one for each tag, and there is none");
        Ok(Self { column, nouls })
    }

    /// Leaves a question to a column of its own.
    pub fn leave_out(&mut self, question: usize) {
        self.nouls.retain(|&(index, _)| index != question);
    }

    pub fn labels(&self, record: &Record) -> Result<Vec<Label>, String> {
        let tags = Vec::from_iter(tags_in(record.cell(&self.column)?).iter().map(|tag| loosely(tag)));
        Ok(self
            .nouls
            .iter()
            .map(|(question, id)| Label { question: *question, option: tags.contains(id).into() })
            .collect())
    }

    /// A misspelt tag counts as a no, so the user should see which tags have no question.
    pub fn note_unknown(&self, file: &str, records: &[Record]) {
        let tags = records.iter().flat_map(|record| tags_in(field(&record.content, &self.column)));
        let unknown =
            IndexSet::<_>::from_iter(tags.filter(|tag| self.nouls.iter().all(|(_, id)| *id != loosely(tag))));
        if !unknown.is_empty() {
            let listed = Vec::from_iter(unknown.iter().take(LISTED).map(|tag| format!("`{}`", excerpt(tag))))
                .join(", ");
            let more = if unknown.len() > LISTED { " and others" } else { "" };
            note(format!("{file}: these tags are the id of no question, and are ignored: {listed}{more}"));
        }
    }
}

/// JSON and Parquet may hold a real list.
fn tags_in(cell: Option<&Content>) -> Vec<String> {
    let tags: Vec<String> = match cell {
        None => Vec::new(),
        Some(Content::Array(items)) => items.iter().map(text).collect(),
        Some(cell) => text(cell).split([',', ';', '\n']).map(String::from).collect(),
    };
    tags.iter().map(|tag| tag.trim().to_owned()).filter(|tag| !is_placeholder(tag)).collect()
}
