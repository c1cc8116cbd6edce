//! One body on any route that reaches a model: what the backend is asked, and how its result is written.

use crate::batch::{self, BatchBody};
use crate::body::{Answered, MarkedResponse, to_json, write_body};
use crate::count::{COUNTED_MULTIPLE, Count, CountBody};
use crate::fitted::{FeaturesResponse, MAX_FEATURE_QUESTIONS};
use crate::form::AnswerForm;
use crate::link::{Extras, Served};
use crate::openai::{self, DecisionBody};
use crate::{Distribution, Error, Outcome, Question, Request, Route, Rules, Usage};
use crate::{decide, systemone};

/// So many numbers fit the longest line that a backend may write.
const MOST_NUMBERS: usize = 150_000;
/// What an answer takes on that line beside its probabilities, counted as numbers.
const NUMBERS_AROUND_AN_ANSWER: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    SystemOne,
    Batch,
    Count,
    Decide,
    DecideShared,
    Features,
    OpenAi,
}

pub struct Call {
    /// It has only the questions that need the model, which may be none. In a batch its state is null.
    pub request: Request,
    /// For a batch, the JSON of each state that passed the size proxy.
    pub states: Option<Vec<String>>,
    pub form: CallForm,
}

/// All that is kept of a call while it waits.
pub struct CallForm {
    answers: AnswerForm,
    shape: Shape,
    hosted: bool,
}

enum Shape {
    Answers,
    Features,
    /// By state: why the size proxy refused it, if it did.
    Batch(Vec<Option<Error>>),
    Count {
        passes_proxy: bool,
    },
    OpenAi(Vec<openai::Asked>),
}

impl Call {
    pub fn parse(api: Api, body: &[u8], rules: &Rules) -> Result<Self, Error> {
        let mut states = None;
        let (mut request, shape) = match api {
            Api::SystemOne => (systemone::parse(body, rules)?, Shape::Answers),
            Api::Decide => (decide::parse(Route::Decide, body, rules.max_proxy_tokens)?, Shape::Answers),
            Api::DecideShared => {
                (decide::parse(Route::DecideShared, body, rules.max_proxy_tokens)?, Shape::Answers)
            }
            Api::Features => (parse_for_features(body, rules)?, Shape::Features),
            Api::Batch => {
                let (request, each) = batch::parse(body, rules)?;
                let refusals = each.iter().map(|state| state.as_ref().err().cloned()).collect();
                states = Some(Vec::from_iter(each.into_iter().flatten()));
                (request, Shape::Batch(refusals))
            }
            Api::Count => {
                let max_proxy_tokens = rules.max_proxy_tokens.saturating_mul(COUNTED_MULTIPLE);
                let request = systemone::parse(body, &Rules { max_proxy_tokens, ..*rules })?;
                let passes_proxy = request.proxy_tokens <= rules.max_proxy_tokens;
                (request, Shape::Count { passes_proxy })
            }
            Api::OpenAi => {
                let (request, asked) = openai::parse(body, rules)?;
                (request, Shape::OpenAi(asked))
            }
        };
        check_answer_size(&request, states.as_ref().map_or(1, Vec::len))?;
        let form = CallForm { answers: AnswerForm::new(&request), shape, hosted: rules.hosted };
        request.questions.retain(needs_the_model);
        Ok(Self { request, states, form })
    }

    /// Reads one of Gavel's own bodies for `/v1/systemone`, which no operator's limit applies to.
    pub fn unlimited(body: &str) -> Result<Self, Error> {
        Self::parse(Api::SystemOne, body.as_bytes(), &Rules::new(usize::MAX))
    }
}

impl CallForm {
    /// The memory that it holds, and that its response takes at the least.
    pub fn bytes(&self) -> usize {
        match &self.shape {
            Shape::Batch(states) => states.len() * self.answers.bytes(),
            Shape::OpenAi(asked) => {
                self.answers.bytes() + asked.iter().map(openai::Asked::bytes).sum::<usize>()
            }
            _ => self.answers.bytes(),
        }
    }

    /// Checks what the backend made of the call, and writes the JSON body.
    pub fn respond(self, served: &Served, outcome: Outcome, extras: Extras) -> Result<Vec<u8>, Error> {
        let outline = self.answers.into_outline()?;
        let model = outline.model.clone().filter(|_| self.hosted).unwrap_or(served.model.clone());
        let response_to =
            |outcome| MarkedResponse::new(&outline, &model, served, &with_certainties(&outline, outcome));
        let missing = || Error::internal("the model's result is missing");
        match self.shape {
            Shape::Answers => write_body(outline.route, response_to(outcome)?, self.hosted),
            Shape::OpenAi(asked) => to_json(&DecisionBody::new(response_to(outcome)?.response, asked)),
            Shape::Count { passes_proxy } => {
                let count = extras.count.ok_or_else(missing)?;
                let count = Count { fits: count.fits && passes_proxy, ..count };
                to_json(&CountBody { model, count, x_estimated: None })
            }
            Shape::Batch(refusals) => {
                let mut outcomes = extras.batch.into_iter();
                let mut results = Vec::new();
                for refusal in refusals {
                    let outcome = match refusal {
                        Some(refusal) => Err(refusal),
                        None => outcomes.next().ok_or_else(missing)?,
                    };
                    results.push(match outcome {
                        Ok(outcome) => Ok(Answered::new(response_to(outcome)?, self.hosted)),
                        Err(refusal) => Err(refusal),
                    });
                }
                to_json(&BatchBody::new(model, results))
            }
            Shape::Features => {
                let basis = served
                    .fitting
                    .basis
                    .clone()
                    .ok_or_else(|| Error::invalid("this model cannot be fitted"))?;
                if extras.features.len() != outline.questions.len() {
                    return Err(missing());
                }
                let features =
                    outline.questions.into_iter().map(|question| question.id).zip(extras.features).collect();
                let usage = Usage { input_tokens: outcome.input_tokens, output_tokens: 0 };
                to_json(&FeaturesResponse { basis, features, usage })
            }
        }
    }
}

fn parse_for_features(body: &[u8], rules: &Rules) -> Result<Request, Error> {
    let request = systemone::parse(body, &Rules::new(rules.max_proxy_tokens))?;
    match request.questions.len() {
        ..=MAX_FEATURE_QUESTIONS => Ok(request),
        count => Err(Error::invalid(format!(
            "questions: has {count}; this route takes at most {MAX_FEATURE_QUESTIONS} in a request"
        ))),
    }
}

fn check_answer_size(request: &Request, states: usize) -> Result<(), Error> {
    let numbers =
        request.questions.iter().map(|question| question.criteria.option_count() + NUMBERS_AROUND_AN_ANSWER);
    if states * numbers.sum::<usize>() > MOST_NUMBERS {
        return Err(Error::too_long(
            "the answer would be too large; send fewer states, questions or options",
        ));
    }
    Ok(())
}

fn needs_the_model(question: &Question) -> bool {
    question.criteria.option_count() > 1
}

/// Puts in the answer to each question that has only one.
fn with_certainties(outline: &Request, mut outcome: Outcome) -> Outcome {
    for (index, question) in outline.questions.iter().enumerate() {
        if !needs_the_model(question) && index <= outcome.distributions.len() {
            outcome
                .distributions
                .insert(index, Distribution { probabilities: vec![1.0], ..Distribution::default() });
        }
    }
    outcome
}
