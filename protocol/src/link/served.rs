//! The models that a backend serves, and which of them a request is for.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Precision;
use crate::Error;
use crate::fitted::{Basis, QuestionKey};
use crate::request::{is_revision, not_served};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Served {
    /// What requests call it. The main model has none.
    pub name: Option<String>,
    /// `name@revision`; an ensemble's parts are joined with `+`.
    pub model: String,
    pub description: String,
    /// YYYY-MM-DD.
    pub release_date: String,
    /// One for each part of an ensemble.
    pub parts: Vec<Part>,
    pub precision: Precision,
    /// A hash of all that decides the answers.
    pub fingerprint: String,
    pub fitting: Fitting,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Fitting {
    /// `None` if this model gives no features.
    pub basis: Option<Basis>,
    /// The name and hash of each file that is served.
    pub files: Vec<String>,
    /// The questions that their heads answer.
    pub questions: Vec<QuestionKey>,
}

/// One checkpoint and how it is read. It holds no path, so `/health` may show it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Part {
    pub model: String,
    pub architecture: String,
    pub layout: String,
    pub max_tokens: usize,
    pub max_questions: usize,
    pub max_options: usize,
    /// Whether an answer can change with the other questions of its request.
    pub depends_on_siblings: bool,
    /// By question type: a number, or the checkpoint's rule where it varies.
    pub temperatures: serde_json::Value,
}

impl Served {
    /// What the log and the counters call it. Two models may have one checkpoint, but not one name.
    pub fn label(&self) -> &str {
        self.name.as_ref().unwrap_or(&self.model)
    }

    /// An ensemble's are joined with `+`, as its checkpoints are.
    pub fn layout(&self) -> String {
        self.parts.iter().map(|part| part.layout.as_str()).collect::<Vec<_>>().join("+")
    }

    /// The index of the model that a request's `model` means. The first is the main one, and wins a tie.
    pub fn choose(models: &[Self], asked: Option<&str>) -> Result<usize, Error> {
        let Some(asked) = asked.filter(|asked| asked.contains('@')) else {
            return Ok(models.iter().position(|served| served.name.as_deref() == asked).unwrap_or(0));
        };
        models.iter().position(|served| is_revision(asked, &served.model)).ok_or_else(|| {
            not_served(
                asked,
                &models.iter().map(|served| served.model.as_str()).collect::<Vec<_>>().join("`, `"),
            )
        })
    }
}
