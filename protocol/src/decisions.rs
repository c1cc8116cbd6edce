//! The lines of the decision log, which `gavel serve --decision-log` writes. docs/fit.md describes the format.

use indexmap::IndexMap;
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};

use crate::body::{Answered, MarkedResponse, to_json};
use crate::link::{Served, Wanted, Work};
use crate::{Content, Error, Outcome, Question, Style};

pub const FORMAT: &str = "gavel-decisions";
pub const VERSION: u32 = 1;

/// What the front knows of an answered request, beside its work.
pub struct Occasion<'a> {
    /// RFC 3339, in UTC.
    pub time: &'a str,
    pub id: &'a str,
    /// The key's name, never the key.
    pub key: &'a str,
    pub served: &'a Served,
}

#[derive(Serialize)]
struct Line<'a> {
    format: &'static str,
    version: u32,
    time: &'a str,
    id: &'a str,
    key: &'a str,
    model: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    model_name: Option<&'a str>,
    fingerprint: &'a str,
    state: &'a RawValue,
    questions: &'a RawValue,
    #[serde(skip_serializing_if = "Option::is_none")]
    orderings: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    unfitted: Option<bool>,
    #[serde(flatten)]
    answered: Answered,
}

/// Gives a line for each state of `work` that has an outcome. `outcomes` are by state.
pub fn lines<'a>(
    occasion: &'a Occasion,
    work: &'a Work,
    outcomes: &'a [Option<Outcome>],
) -> Result<impl Iterator<Item = Result<String, Error>>, Error> {
    let Occasion { time, id, key, served } = *occasion;
    let request = &work.request;
    let written = |question: &'a Question| (&question.id, question.written());
    let questions: IndexMap<_, Content> = request.questions.iter().map(written).collect();
    let questions = to_raw_value(&questions).map_err(unwritable)?;
    let states = work.states.clone().unwrap_or_else(|| vec![request.state.to_json(Style::Compact)]);
    let answered =
        states.into_iter().zip(outcomes).filter_map(|(state, outcome)| Some((state, outcome.as_ref()?)));
    Ok(answered.map(move |(state, outcome)| {
        let json = to_json(&Line {
            format: FORMAT,
            version: VERSION,
            time,
            id,
            key,
            model: &served.model,
            model_name: served.name.as_deref(),
            fingerprint: &served.fingerprint,
            state: &RawValue::from_string(state).map_err(unwritable)?,
            questions: &questions,
            orderings: request.orderings,
            unfitted: (work.wanted == Wanted::UnfittedAnswers).then_some(true),
            answered: Answered::new(MarkedResponse::new(request, &served.model, served, outcome)?, false),
        })?;
        Ok(escape_controls(String::from_utf8(json).map_err(unwritable)?) + "\n")
    }))
}

/// Escapes what JSON allows as it is, but a terminal obeys or a reader of lines takes for a line's end.
fn escape_controls(json: String) -> String {
    let is_special = |c: char| c.is_control() || matches!(c, '\u{2028}' | '\u{2029}');
    if json.is_ascii() && !json.contains('\x7f') {
        return json;
    }
    let mut escaped = String::with_capacity(json.len());
    for c in json.chars() {
        if is_special(c) {
            escaped.push_str(&format!("\\u{:04x}", u32::from(c)));
        } else {
            escaped.push(c);
        }
    }
    escaped
}

fn unwritable(error: impl std::fmt::Display) -> Error {
    Error::internal(format!("a decision could not be written: {error}"))
}
