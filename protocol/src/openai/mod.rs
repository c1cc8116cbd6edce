//! `POST /v1/decisions`, in the shapes of `types/decision_create_params.py` and `types/decision.py` in the
//! `openai` package (3.76). A request is turned into the `/v1/systemone` one that asks the same.

mod input;
mod response;

use std::collections::HashSet;

use crate::fields::{Fields, wrong_kind};
use crate::systemone::{check_option_count, check_question_count};
use crate::{
    Content, Criteria, Error, MAX_LEVELS, MAX_OPTIONS, Question, Request, Route, Rules, excerpt, hints,
};
pub use response::DecisionBody;

/// The last three mean nothing to a server of one's own, and are passed over.
const FIELDS: [&str; 6] =
    ["input", "questions", "model", "prompt_cache_key", "prompt_cache_options", "safety_identifier"];
const TYPES: [&str; 3] = ["predicate", "choice", "score"];

/// What an answer repeats of its question, and a [`Question`] does not hold.
pub(crate) struct Asked {
    name: Option<String>,
    /// A choice's values, or a score's labels.
    values: Vec<Content>,
}

impl Asked {
    pub fn bytes(&self) -> usize {
        let text = |value: &Content| if let Content::String(text) = value { text.len() } else { 0 };
        let values = self.values.iter().map(|value| size_of::<Content>() + text(value));
        self.name.as_ref().map_or(0, String::len) + values.sum::<usize>()
    }
}

pub(crate) fn parse(body: &[u8], rules: &Rules) -> Result<(Request, Vec<Asked>), Error> {
    let (mut fields, proxy_tokens) = Fields::from_body(body, &FIELDS, rules.max_proxy_tokens)?;
    let state = input::state(fields.required("input")?)?;
    let items = fields.array("questions")?;
    check_question_count(items.len(), rules)?;
    let mut ids = HashSet::new();
    let mut questions = Vec::new();
    let mut all_asked = Vec::new();
    for (index, item) in items.into_iter().enumerate() {
        let (instructions, criteria, asked) = question(&format!("questions[{index}]"), item, rules)?;
        // A name may be absent or repeated, and an id may not.
        let mut id = asked.name.clone().filter(|name| !name.is_empty()).unwrap_or(format!("q{index}"));
        if ids.contains(&id) {
            id = format!("q{index}");
        }
        while !ids.insert(id.clone()) {
            id.push('_');
        }
        questions.push(Question { id, instructions: Some(instructions), criteria });
        all_asked.push(asked);
    }
    let model = fields.model()?;
    Ok((
        Request { route: Route::SystemOne, model, state, questions, orderings: None, proxy_tokens },
        all_asked,
    ))
}

fn question(path: &str, item: Content, rules: &Rules) -> Result<(Content, Criteria, Asked), Error> {
    let known: &[&str] = match type_of(&item) {
        Some("predicate") => &["type", "name", "instructions"],
        Some("choice") => &["type", "name", "instructions", "choices"],
        Some("score") => &["type", "name", "instructions", "levels"],
        _ => &["type", "name", "instructions", "choices", "levels"],
    };
    let mut fields = Fields::from_object(path, item, known)?;
    let kind = fields.string("type")?;
    let instructions = input::parts(&fields.path("instructions"), fields.required("instructions")?)?;
    let (criteria, values) = match kind.as_str() {
        "predicate" if instructions.is_blank() => {
            return Err(Error::invalid(format!("{path}.instructions: a predicate needs some")));
        }
        "predicate" => (Criteria::Noul { no: None, yes: None }, Vec::new()),
        "choice" => choice(&fields.path("choices"), fields.array("choices")?, rules)?,
        "score" => score(&fields.path("levels"), fields.array("levels")?, rules)?,
        other => {
            let hint = hints::about_value(other, &TYPES);
            let problem = format!("`{}` is not predicate, choice or score{hint}", excerpt(other));
            return Err(Error::invalid(format!("{path}.type: {problem}")));
        }
    };
    Ok((instructions, criteria, Asked { name: fields.optional_string("name")?, values }))
}

fn choice(path: &str, items: Vec<Content>, rules: &Rules) -> Result<(Criteria, Vec<Content>), Error> {
    check_option_count(path, items.len(), MAX_OPTIONS, "options per choice", rules)?;
    let mut values = Vec::new();
    let mut options: Vec<(String, Content)> = Vec::new();
    for (index, item) in items.into_iter().enumerate() {
        let mut fields = Fields::from_object(&format!("{path}[{index}]"), item, &["value", "description"])?;
        let value = fields.required("value")?;
        let mut name = match &value {
            Content::String(text) => text.clone(),
            Content::Bool(truth) => truth.to_string(),
            other => return Err(wrong_kind(&fields.path("value"), "a string or a boolean", other)),
        };
        if values.contains(&value) {
            return Err(Error::invalid(format!(
                "{}: `{}` is used twice",
                fields.path("value"),
                excerpt(&name)
            )));
        }
        // The string "true" and the boolean are two options, which the prompt must tell apart.
        while options.iter().any(|(earlier, _)| *earlier == name) {
            name = format!("\"{name}\"");
        }
        options.push((name, fields.optional_string("description")?.map_or(Content::Null, Content::String)));
        values.push(value);
    }
    Ok((Criteria::Choice(options), values))
}

fn score(path: &str, items: Vec<Content>, rules: &Rules) -> Result<(Criteria, Vec<Content>), Error> {
    check_option_count(path, items.len(), MAX_LEVELS, "levels", rules)?;
    let mut labels = Vec::new();
    let mut levels = Vec::new();
    for (index, item) in items.into_iter().enumerate() {
        let mut fields = Fields::from_object(&format!("{path}[{index}]"), item, &["label", "description"])?;
        let label = fields.string("label")?;
        levels.push(Content::String(match fields.optional_string("description")? {
            Some(description) if !description.is_empty() => format!("{label}: {description}"),
            _ => label.clone(),
        }));
        labels.push(Content::String(label));
    }
    Ok((Criteria::Score(levels), labels))
}

fn type_of(item: &Content) -> Option<&str> {
    let Content::Object(fields) = item else { return None };
    if let Content::String(kind) = fields.get("type")? { Some(kind) } else { None }
}
