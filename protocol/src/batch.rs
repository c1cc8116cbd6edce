//! `POST /v1/systemone/batch`: the same questions about several states.
//!
//! The size proxy judges each state as if it had come alone. States are read one at a time and kept as text, since
//! all of them parsed at once could take gigabytes.

use schemars::JsonSchema;
use serde::Serialize;

use crate::body::Answered;
use crate::fields::{Fields, check_proxy, content};
use crate::reader::Reader;
use crate::{Code, Content, Error, Request, Route, Rules, Style, Usage, systemone};

pub const MAX_STATES: usize = 64;

/// Each state's JSON, or why it is too long.
pub(crate) type States = Vec<Result<String, Error>>;

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "BatchResponse")]
pub struct BatchBody {
    model: String,
    /// In the order of the states.
    results: Vec<StateResult>,
    total_usage: Usage,
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
enum StateResult {
    Answered(Answered),
    Refused { error: StateError },
}

#[derive(Serialize, JsonSchema)]
struct StateError {
    code: Code,
    message: String,
}

/// The request's own state is null.
pub(crate) fn parse(body: &[u8], rules: &Rules) -> Result<(Request, States), Error> {
    let limit = rules.max_proxy_tokens;
    let mut measured = None;
    let mut read_states = |reader: &mut Reader, name: &str| {
        if name == "states" {
            measured = Some(measure_states(reader, limit)?);
        }
        Ok(name == "states")
    };
    let known = ["states", "questions", "model", "orderings"];
    let (mut fields, shared_code_points) = Fields::from_streamed_body(body, &known, limit, &mut read_states)?;
    let measured = measured.ok_or_else(|| Error::invalid("states: this field is required"))?;
    if measured.is_empty() {
        return Err(Error::invalid(format!("states: has 0; send 1 to {MAX_STATES}")));
    }
    let judge = |(json, code_points): (String, usize)| {
        check_proxy((shared_code_points + r#","state":"#.len() + code_points) / 4, limit).map(|()| json)
    };
    let request = Request {
        route: Route::SystemOne,
        state: Content::Null,
        questions: systemone::questions(fields.required("questions")?, rules)?,
        model: fields.model()?,
        orderings: fields.orderings()?,
        proxy_tokens: shared_code_points / 4,
    };
    Ok((request, measured.into_iter().map(judge).collect()))
}

/// Each state's JSON and its code points. The JSON is empty for one that is over the limit by itself.
fn measure_states(reader: &mut Reader, max_proxy_tokens: usize) -> Result<Vec<(String, usize)>, Error> {
    let mut states = Vec::new();
    reader.items(|reader| {
        if states.len() == MAX_STATES {
            return Err(Error::invalid(format!(
                "states: has more than {MAX_STATES}; send 1 to {MAX_STATES}"
            )));
        }
        let (state, code_points) = reader.measured_value(max_proxy_tokens.saturating_mul(4))?;
        let state = state.map(|state| content(&format!("states[{}]", states.len()), state)).transpose()?;
        states.push((state.map(|state| state.to_json(Style::Compact)).unwrap_or_default(), code_points));
        Ok(())
    })?;
    Ok(states)
}

impl BatchBody {
    pub(crate) fn new(model: String, results: Vec<Result<Answered, Error>>) -> Self {
        let input_tokens = results.iter().flatten().map(|answered| answered.usage.input_tokens).sum();
        let results = results.into_iter().map(|result| match result {
            Ok(answered) => StateResult::Answered(answered),
            Err(Error { code, message }) => StateResult::Refused { error: StateError { code, message } },
        });
        Self { model, results: results.collect(), total_usage: Usage { input_tokens, output_tokens: 0 } }
    }
}
