//! The models that a backend serves, and which of them a request is for.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Precision;
use crate::fitted::{Basis, Training};
use crate::hints::about_value;
use crate::{Code, Error, QuestionType, excerpt};

/// Every alias of TypeSafe's hosted model holds this. Its clients send one unless told otherwise.
const HOSTED_MODEL: &str = "jev";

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
    pub heads: Vec<ServedHead>,
}

/// What the front needs to mark a head's answers and to count them. All of it comes from the fitted file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ServedHead {
    /// The name and hash of its file.
    pub file: String,
    /// The id that its question was fitted under.
    pub question: String,
    pub kind: QuestionType,
    pub options: Vec<String>,
    /// A file of version 1 has neither of these.
    pub training: Option<Training>,
    pub expected_unfamiliar_share: Option<f64>,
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
    /// Whether the model is shown a question's instructions. An embedding model is not.
    pub reads_instructions: bool,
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

    /// Gives the index of the model that a request's `model` means. The first is the main one, and wins a tie.
    ///
    /// Where there is a choice, a slip in a name must not get another model's answer, so it is refused.
    pub fn choose(models: &[Self], asked: Option<&str>) -> Result<usize, Error> {
        let asked = asked.unwrap_or_default();
        let find = |is_meant: &dyn Fn(&Self) -> bool| models.iter().position(is_meant);
        let found = if asked.contains('@') {
            find(&|served| is_revision(asked, &served.model))
        } else {
            let means_any =
                models.len() == 1 || asked.is_empty() || asked.to_lowercase().contains(HOSTED_MODEL);
            find(&|served| served.name.as_deref() == Some(asked))
                .or_else(|| find(&|served| served.is_checkpoint(asked)))
                .or(means_any.then_some(0))
        };
        found.ok_or_else(|| {
            let names: Vec<_> = models.iter().map(Self::label).collect();
            let checkpoints: Vec<_> = models.iter().map(|served| served.model.as_str()).collect();
            let known = if asked.contains('@') { checkpoints } else { names };
            let hint = if known.len() > 1 { about_value(asked, &known) } else { String::new() };
            let (asked, known) = (excerpt(asked), known.join("`, `"));
            Error::new(
                Code::ModelNotFound,
                format!("model: `{asked}` is not served here; this server has `{known}`{hint}"),
            )
        })
    }

    /// Whether `asked` is its checkpoint's name, with or without the owner.
    fn is_checkpoint(&self, asked: &str) -> bool {
        self.model.rsplit_once('@').map(|(name, _)| name) == asked.rsplit('/').next()
    }
}

/// Whether a caller's `name@revision` means the one that is served.
fn is_revision(asked: &str, served: &str) -> bool {
    let Some((name, revision)) = asked.rsplit_once('@') else { return false };
    // `--model` takes an owner and a full commit, so a caller may pin with those too.
    let name = name.rsplit('/').next().unwrap_or(name);
    let is_longer_form =
        format!("{name}@{revision}").starts_with(served) && revision.bytes().all(|b| b.is_ascii_hexdigit());
    asked == served || is_longer_form
}
