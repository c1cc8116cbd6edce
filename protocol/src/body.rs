//! The bodies that the decision routes send: the answers, each marked with the fitted file that gave it.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Serialize;

use crate::hosted::HostedAnswer;
use crate::{Answer, DecideResponse, DecideResult, Error, Response, Route, SharedResponse, Usage};

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Response")]
pub struct SystemOneBody {
    model: String,
    #[serde(flatten)]
    answered: Answered,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Answered {
    #[schemars(with = "IndexMap<String, Marked<Answer>>")]
    answers: IndexMap<String, Shown>,
    pub usage: Usage,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Shown {
    Whole(Marked<Answer>),
    Hosted(HostedAnswer),
}

/// How a request's answers are written.
#[derive(Clone, Copy, Default)]
pub(crate) struct Manner<'a> {
    /// By question: the fitted file that answered it. It may be empty if none did.
    pub fitted: &'a [Option<String>],
    pub hosted: bool,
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

impl Answered {
    pub fn new(response: Response, manner: Manner) -> Self {
        let show = |((id, plain), x_fitted): ((String, Answer), _)| {
            (
                id,
                if manner.hosted {
                    Shown::Hosted(plain.into())
                } else {
                    Shown::Whole(Marked { plain, x_fitted })
                },
            )
        };
        Self {
            answers: response.answers.into_iter().zip(manner.files()).map(show).collect(),
            usage: response.usage,
        }
    }
}

impl Manner<'_> {
    fn files(&self) -> impl Iterator<Item = Option<String>> {
        self.fitted.iter().cloned().chain(std::iter::repeat(None))
    }
}

pub(crate) fn write_body(route: Route, response: Response, manner: Manner) -> Result<Vec<u8>, Error> {
    let mut files = manner.files();
    match route {
        Route::SystemOne => to_json(&SystemOneBody {
            model: response.model.clone(),
            answered: Answered::new(response, manner),
        }),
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
