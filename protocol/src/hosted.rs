//! An answer with only the fields that TypeSafe's service gives, for clients that refuse any other.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Serialize;

use crate::{Answer, Content};

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum HostedAnswer {
    Choice {
        choice: String,
        probabilities: IndexMap<String, f64>,
        confidence: f64,
    },
    Noul {
        noul: f64,
    },
    Score {
        score: f64,
        probabilities: IndexMap<String, f64>,
        legend: IndexMap<String, Content>,
        confidence: f64,
    },
}

impl From<Answer> for HostedAnswer {
    fn from(answer: Answer) -> Self {
        match answer {
            Answer::Choice { choice, probabilities, confidence, .. } => {
                Self::Choice { choice, probabilities, confidence }
            }
            Answer::Noul { noul, .. } => Self::Noul { noul },
            Answer::Score { score, probabilities, legend, confidence, .. } => {
                Self::Score { score, probabilities, legend, confidence }
            }
        }
    }
}
