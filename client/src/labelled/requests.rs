//! Labelled requests: JSON records that each hold a state, its questions and what is expected of them.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use gavel_protocol::{Content, Style, excerpt};

use super::{Case, Entry, Label, label};
use crate::answer::{field, object, text};
use crate::input::{Record, UserFile, json};
use crate::request::Request;

/// The id given to the question of a record that has only `question`.
const SOLE_QUESTION: &str = "decision";
const TABLE_ADVICE: &str = "a table needs --questions FILE, --column NAME and --label QUESTION=COLUMN";

pub fn read_text(file: &UserFile) -> Result<String> {
    ensure!(file.is_text(), "{} is a workbook or Parquet, and {TABLE_ADVICE}", file.name);
    file.whole_text()
}

pub fn parse(file: Arc<str>, text: &str) -> Result<Vec<Entry>> {
    ensure!(!text.trim().is_empty(), "{file} holds no rows");
    let is_json = text.lines().any(|line| line.trim_start().starts_with(['{', '[']));
    ensure!(is_json, "{file} is not JSON, and {TABLE_ADVICE}");
    let records = json::records(text).with_context(|| file.clone())?;
    ensure!(!records.is_empty(), "{file} holds no rows");
    let mut latest = None;
    let entry =
        |record: Record| Entry { file: file.clone(), line: record.line, case: case(&record, &mut latest) };
    Ok(records.into_iter().map(entry).collect())
}

/// `latest` is the last request that was read, with its JSON. Most files repeat it, and then it is shared.
fn case(record: &Record, latest: &mut Option<(String, Arc<Request>)>) -> Result<Case, String> {
    if let Some(problem) = &record.problem {
        return Err(problem.clone());
    }
    let get = |name| field(&record.content, name).cloned();
    let required = |name| get(name).ok_or_else(|| format!("the row has no `{name}`"));
    let state = required("state")?;
    let expected = required("expected")?;
    let (questions, expected) = match (get("question"), expected) {
        (Some(question), expected) if get("questions").is_none() => {
            (Content::Object(object([(SOLE_QUESTION, question)])), object([(SOLE_QUESTION, expected)]))
        }
        (_, Content::Object(expected)) => (required("questions")?, expected),
        _ => return Err("`expected` must be an object of labels by question id".into()),
    };
    let mut fields = object([("questions", questions)]);
    if let Some(orderings) = get("orderings") {
        fields.insert("orderings".to_owned(), orderings);
    }
    // JSON is compared because it also shows the order of the options.
    let json = Content::Object(fields.clone()).to_json(Style::Compact);
    let request = match latest {
        Some((latest_json, request)) if *latest_json == json => request.clone(),
        _ => latest.insert((json, Arc::new(Request::of_fields(fields)?))).1.clone(),
    };

    let mut labels = Vec::new();
    for (id, label) in expected.iter().filter(|(_, label)| **label != Content::Null) {
        let question = request.questions.iter().position(|question| question.id == *id);
        let question = question.ok_or_else(|| format!("expected.{}: no such question", excerpt(id)))?;
        labels.push(Label { question, option: label::of_json(&request.questions[question], label)? });
    }
    if labels.is_empty() {
        return Err("`expected` labels no question".into());
    }
    Ok(Case { id: get("id").as_ref().map(text), state, request, labels })
}
