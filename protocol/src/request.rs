//! A valid request, whichever route it came by.

use serde::{Deserialize, Serialize};

use crate::body::{Manner, write_body};
use crate::{Content, Error, Outcome, Response, Rules, decide, excerpt, systemone};

pub const MAX_QUESTIONS: usize = 64;
pub const MAX_OPTIONS: usize = 255;
pub const MAX_LEVELS: usize = 10;
pub const MAX_ORDERINGS: usize = 16;
pub const MAX_DECISIONS: usize = 256;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub route: Route,
    /// The model that the caller named; see [`Request::check_model`].
    pub model: Option<String>,
    pub state: Content,
    pub questions: Vec<Question>,
    pub orderings: Option<usize>,
    /// The size proxy: the code points of the request's compact JSON, divided by 4.
    pub proxy_tokens: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Route {
    SystemOne,
    Decide,
    DecideShared,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Question {
    pub id: String,
    /// `None` when absent. Some layouts show an explicit null differently.
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "present")]
    pub instructions: Option<Content>,
    pub criteria: Criteria,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Criteria {
    /// Names and descriptions, in the caller's order.
    Choice(Vec<(String, Content)>),
    Noul {
        #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "present")]
        no: Option<Content>,
        #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "present")]
        yes: Option<Content>,
    },
    /// Levels, lowest first. A null level has become `""`.
    Score(Vec<Content>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum QuestionType {
    Choice,
    Noul,
    Score,
}

impl Request {
    pub fn parse(route: Route, body: &[u8], max_proxy_tokens: usize) -> Result<Self, Error> {
        match route {
            Route::SystemOne => systemone::parse(body, &Rules::new(max_proxy_tokens)),
            Route::Decide | Route::DecideShared => decide::parse(route, body, max_proxy_tokens),
        }
    }

    /// Any model name passes, except a `name@revision` other than the one served.
    pub fn check_model(&self, served: &str) -> Result<(), Error> {
        match self.model.as_deref() {
            Some(asked) if asked.contains('@') && !is_revision(asked, served) => {
                Err(not_served(asked, served))
            }
            _ => Ok(()),
        }
    }

    /// Checks the backend's outcome and writes the JSON body for this request's route.
    pub fn respond(&self, model: &str, outcome: &Outcome) -> Result<Vec<u8>, Error> {
        write_body(self.route, Response::new(self, model, outcome)?, Manner::default())
    }

    /// Where question `index` stands in the body, for a message.
    pub fn field_of(&self, index: usize) -> String {
        match self.route {
            Route::SystemOne => format!("questions.{}", excerpt(&self.questions[index].id)),
            Route::Decide => "question".into(),
            Route::DecideShared => format!("decisions[{index}]"),
        }
    }
}

impl Question {
    /// `None` if they are absent, null or `""`.
    pub fn filled_instructions(&self) -> Option<&Content> {
        self.instructions.as_ref().filter(|instructions| !instructions.is_blank())
    }
}

impl Criteria {
    pub fn question_type(&self) -> QuestionType {
        match self {
            Self::Choice(_) => QuestionType::Choice,
            Self::Noul { .. } => QuestionType::Noul,
            Self::Score(_) => QuestionType::Score,
        }
    }

    /// How many probabilities answer this question. A noul's are false, then true.
    pub fn option_count(&self) -> usize {
        match self {
            Self::Choice(options) => options.len(),
            Self::Noul { .. } => 2,
            Self::Score(levels) => levels.len(),
        }
    }
}

impl QuestionType {
    pub const ALL: [Self; 3] = [Self::Choice, Self::Noul, Self::Score];

    pub fn name(self) -> &'static str {
        match self {
            Self::Choice => "choice",
            Self::Noul => "noul",
            Self::Score => "score",
        }
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.name() == name)
    }
}

/// Whether a caller's `name@revision` means the one that is served.
pub(crate) fn is_revision(asked: &str, served: &str) -> bool {
    let Some((name, revision)) = asked.rsplit_once('@') else { return false };
    // `--model` takes an owner and a full commit, so a caller may pin with those too.
    let name = name.rsplit('/').next().unwrap_or(name);
    let is_longer_form =
        format!("{name}@{revision}").starts_with(served) && revision.bytes().all(|b| b.is_ascii_hexdigit());
    asked == served || is_longer_form
}

pub(crate) fn not_served(asked: &str, served: &str) -> Error {
    let message = format!("model: `{}` is not served here; this server has `{served}`", excerpt(asked));
    Error::new(crate::Code::ModelNotFound, message)
}

/// Keeps an explicit null apart from an absent field.
fn present<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<Content>, D::Error> {
    Content::deserialize(deserializer).map(Some)
}
