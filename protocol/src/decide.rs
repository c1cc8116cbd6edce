//! `POST /decide` and `/decide/shared`: decisions in SemIf's format, each read as a choice.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::fields::{Fields, content_or_null, wrong_kind};
use crate::{
    Answer, Content, Criteria, Error, MAX_DECISIONS, Question, Request, Response, Route, Usage, excerpt,
};

const MAX_DECISION_OPTIONS: usize = 16;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DecideResult {
    pub id: String,
    pub option_ids: Vec<String>,
    /// Parallel to `option_ids`.
    pub probabilities: Vec<f64>,
    pub choice: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub x_agreement: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DecideResponse {
    #[serde(flatten)]
    pub result: DecideResult,
    pub model: String,
    pub usage: Usage,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SharedResponse {
    pub model: String,
    pub results: Vec<DecideResult>,
    pub usage: Usage,
}

pub(crate) fn parse(route: Route, body: &[u8], max_proxy_tokens: usize) -> Result<Request, Error> {
    let known: &[&str] = match route {
        Route::Decide => &["state", "id", "question", "options", "model", "orderings"],
        _ => &["state", "decisions", "model", "orderings"],
    };
    let (mut fields, proxy_tokens) = Fields::from_body(body, known, max_proxy_tokens)?;
    let state = fields.content("state")?;
    let questions = match route {
        Route::Decide => vec![decision(&mut fields)?],
        _ => decisions(fields.required("decisions")?)?,
    };
    Ok(Request {
        route,
        state,
        questions,
        model: fields.model()?,
        orderings: fields.orderings()?,
        proxy_tokens,
    })
}

fn decisions(value: Content) -> Result<Vec<Question>, Error> {
    let Content::Array(items) = value else { return Err(wrong_kind("decisions", "an array", &value)) };
    if !(1..=MAX_DECISIONS).contains(&items.len()) {
        return Err(Error::invalid(format!("decisions: has {}; send 1 to {MAX_DECISIONS}", items.len())));
    }
    let mut questions: Vec<Question> = Vec::new();
    for (index, item) in items.into_iter().enumerate() {
        let mut fields =
            Fields::from_object(&format!("decisions[{index}]"), item, &["id", "question", "options"])?;
        let question = decision(&mut fields)?;
        if questions.iter().any(|earlier| earlier.id == question.id) {
            return Err(repeated_id(&fields, &question.id));
        }
        questions.push(question);
    }
    Ok(questions)
}

fn decision(fields: &mut Fields) -> Result<Question, Error> {
    let id = id(fields)?;
    let instructions = Some(fields.content("question")?);
    let path = fields.path("options");
    let items = match fields.required("options")? {
        Content::Array(items) if (2..=MAX_DECISION_OPTIONS).contains(&items.len()) => items,
        Content::Array(items) => {
            return Err(Error::invalid(format!(
                "{path}: has {}; this route takes 2 to {MAX_DECISION_OPTIONS} options per choice",
                items.len()
            )));
        }
        other => return Err(wrong_kind(&path, "an array of options", &other)),
    };
    let mut options: Vec<(String, Content)> = Vec::new();
    for (index, item) in items.into_iter().enumerate() {
        let mut option = Fields::from_object(&format!("{path}[{index}]"), item, &["id", "description"])?;
        let name = self::id(&mut option)?;
        if options.iter().any(|(earlier, _)| *earlier == name) {
            return Err(repeated_id(&option, &name));
        }
        let description = option.optional("description").unwrap_or(Content::Null);
        options.push((name, content_or_null(|| option.path("description"), description)?));
    }
    Ok(Question { id, instructions, criteria: Criteria::Choice(options) })
}

fn id(fields: &mut Fields) -> Result<String, Error> {
    let id = fields.string("id")?;
    if id.is_empty() {
        return Err(Error::invalid(format!("{}: must not be empty", fields.path("id"))));
    }
    Ok(id)
}

fn repeated_id(fields: &Fields, id: &str) -> Error {
    Error::invalid(format!("{}: `{}` is used twice; ids must be distinct", fields.path("id"), excerpt(id)))
}

impl From<Response> for SharedResponse {
    fn from(Response { model, answers, usage }: Response) -> Self {
        let results = answers.into_iter().filter_map(|(id, answer)| {
            let Answer::Choice { choice, probabilities, x_agreement, .. } = answer else { return None };
            let (option_ids, probabilities) = probabilities.into_iter().unzip();
            Some(DecideResult { id, option_ids, probabilities, choice, x_agreement })
        });
        Self { model, results: results.collect(), usage }
    }
}

impl From<Response> for DecideResponse {
    /// # Panics
    /// If the response has no choice, which a request to `/decide` always has.
    fn from(response: Response) -> Self {
        let SharedResponse { model, mut results, usage } = response.into();
        Self { result: results.swap_remove(0), model, usage }
    }
}
