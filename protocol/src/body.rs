//! The bodies that the decision routes send: the answers, each marked with the fitted file that gave it.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Serialize;

use crate::hosted::HostedAnswer;
use crate::link::Served;
use crate::{Answer, DecideResponse, DecideResult, Distribution, Error, Outcome, Request};
use crate::{Response, Route, SharedResponse, Usage};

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

/// What an answer says of the head that gave it. It is empty for the model's own.
#[derive(Clone, Default, Serialize, JsonSchema)]
pub(crate) struct Mark {
    /// The name and hash of the fitted file whose head gave this answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    x_fitted: Option<String>,
    /// The share of the head's held-out labelled texts that lie further from the labelled ones than this state.
    #[serde(skip_serializing_if = "Option::is_none")]
    x_familiarity: Option<f64>,
}

/// One state's answers, checked and ready to be written.
pub(crate) struct MarkedResponse {
    pub response: Response,
    /// By question.
    marks: Vec<Mark>,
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
    #[serde(flatten)]
    mark: Mark,
}

impl MarkedResponse {
    pub fn new(request: &Request, model: &str, served: &Served, outcome: &Outcome) -> Result<Self, Error> {
        let mark = |distribution: &Distribution| {
            let Some(answer) = distribution.fitted else { return Ok(Mark::default()) };
            let head =
                served.fitting.heads.get(answer.head).filter(|head| answer.option < head.options.len());
            let head = head.ok_or_else(|| Error::internal("the backend answered with no head of its own"))?;
            Ok(Mark { x_fitted: Some(head.file.clone()), x_familiarity: answer.familiarity })
        };
        let marks = outcome.distributions.iter().map(mark).collect::<Result<_, Error>>()?;
        Ok(Self { response: Response::new(request, model, outcome)?, marks })
    }
}

impl Answered {
    pub fn new(MarkedResponse { response, marks }: MarkedResponse, hosted: bool) -> Self {
        let show = |((id, plain), mark): ((String, Answer), _)| {
            (id, if hosted { Shown::Hosted(plain.into()) } else { Shown::Whole(Marked { plain, mark }) })
        };
        Self { answers: response.answers.into_iter().zip(marks).map(show).collect(), usage: response.usage }
    }
}

pub(crate) fn write_body(route: Route, mut marked: MarkedResponse, hosted: bool) -> Result<Vec<u8>, Error> {
    match route {
        Route::SystemOne => to_json(&SystemOneBody {
            model: marked.response.model.clone(),
            answered: Answered::new(marked, hosted),
        }),
        Route::Decide => to_json(&DecideBody {
            plain: marked.response.into(),
            mark: marked.marks.pop().unwrap_or_default(),
        }),
        Route::DecideShared => {
            let SharedResponse { model, results, usage } = marked.response.into();
            let results = results.into_iter().zip(marked.marks).map(|(plain, mark)| Marked { plain, mark });
            to_json(&SharedBody { model, results: results.collect(), usage })
        }
    }
}

pub(crate) fn to_json(body: &impl Serialize) -> Result<Vec<u8>, Error> {
    serde_json::to_vec(body)
        .map_err(|error| Error::internal(format!("the answer could not be written: {error}")))
}
