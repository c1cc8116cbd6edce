//! The bodies that the decision routes send: the answers, each marked with the fitted file that gave it.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Serialize;

use crate::{Answer, DecideResponse, DecideResult, Error, Response, Route, SharedResponse, Usage};

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Response")]
pub struct SystemOneBody {
    model: String,
    answers: IndexMap<String, Marked<Answer>>,
    usage: Usage,
}

pub type DecideBody = Marked<DecideResponse>;

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "SharedResponse")]
pub struct SharedBody {
    model: String,
    results: Vec<Marked<DecideResult>>,
    usage: Usage,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "{Plain}")]
pub struct Marked<Plain> {
    #[serde(flatten)]
    plain: Plain,
    /// The name and hash of the fitted file whose head gave this answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    x_fitted: Option<String>,
}

/// `fitted` is by question, and may be empty if no head answered.
pub(crate) fn write_body(
    route: Route,
    response: Response,
    fitted: &[Option<String>],
) -> Result<Vec<u8>, Error> {
    let mut files = fitted.iter().cloned().chain(std::iter::repeat(None));
    match route {
        Route::SystemOne => {
            let Response { model, answers, usage } = response;
            let answers = answers
                .into_iter()
                .zip(files)
                .map(|((id, plain), x_fitted)| (id, Marked { plain, x_fitted }));
            to_json(&SystemOneBody { model, answers: answers.collect(), usage })
        }
        Route::Decide => to_json(&DecideBody { plain: response.into(), x_fitted: files.next().flatten() }),
        Route::DecideShared => {
            let SharedResponse { model, results, usage } = response.into();
            let results = results.into_iter().zip(files).map(|(plain, x_fitted)| Marked { plain, x_fitted });
            to_json(&SharedBody { model, results: results.collect(), usage })
        }
    }
}

pub(crate) fn to_json(body: &impl Serialize) -> Result<Vec<u8>, Error> {
    serde_json::to_vec(body)
        .map_err(|error| Error::internal(format!("the answer could not be written: {error}")))
}
