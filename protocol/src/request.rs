//! A valid request, whichever route it came by.

use serde::{Deserialize, Serialize};

use crate::{Content, Style, excerpt};

pub const MAX_QUESTIONS: usize = 64;
pub const MAX_OPTIONS: usize = 255;
pub const MAX_LEVELS: usize = 10;
pub const MAX_ORDERINGS: usize = 16;
pub const MAX_DECISIONS: usize = 256;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub route: Route,
    /// The model that the caller named.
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

    /// Gives the question as a body of `/v1/systemone` has it, whichever route it came by.
    pub fn written(&self) -> Content {
        fn present<const N: usize>(fields: [(&str, Option<Content>); N]) -> Content {
            Content::Object(
                fields.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect(),
            )
        }
        let criteria = match self.criteria.clone() {
            Criteria::Choice(options) => Some(Content::Object(options.into_iter().collect())),
            Criteria::Noul { no: None, yes: None } => None,
            Criteria::Noul { no, yes } => Some(present([("false", no), ("true", yes)])),
            Criteria::Score(levels) => Some(Content::Array(levels)),
        };
        let kind = Some(self.criteria.question_type().name().into());
        present([("type", kind), ("instructions", self.instructions.clone()), ("criteria", criteria)])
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

    /// Gives a choice's names, a score's levels as text, or `no` and `yes`.
    pub fn option_names(&self) -> Vec<String> {
        let text = |level: &Content| match level {
            Content::String(text) => text.clone(),
            other => other.to_json(Style::Line),
        };
        match self {
            Self::Choice(options) => options.iter().map(|(name, _)| name.clone()).collect(),
            Self::Noul { .. } => vec!["no".into(), "yes".into()],
            Self::Score(levels) => levels.iter().map(text).collect(),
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

/// Keeps an explicit null apart from an absent field.
fn present<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<Content>, D::Error> {
    Content::deserialize(deserializer).map(Some)
}
