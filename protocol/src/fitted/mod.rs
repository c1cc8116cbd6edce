//! Fitted heads: what `gavel fit` writes and `gavel serve --fitted` reads. docs/fit.md describes the format.
//!
//! A head answers one question from the model's last hidden state, its *features*, on a *bare* prompt: one that
//! holds the state and the instructions, and no options.

mod expectation;
mod familiarity;
mod features;
mod floats;
mod head;
mod key;
mod space;
mod states;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Content, Error, Question, sha256_hex, systemone};
pub use expectation::Expectation;
pub use familiarity::{Familiarity, Formula, Landmarks, Signs, UNFAMILIAR_BELOW, flattened_softmax};
pub use features::{FeaturesResponse, MAX_FEATURE_QUESTIONS};
pub use floats::Floats;
pub use head::{Head, Reading, Training};
pub use key::QuestionKey;
pub use space::{Point, Space};
pub use states::{StateForms, plain};

/// A request with this header set to `true` gets the model's own answers, whatever heads are served.
pub const UNFITTED_HEADER: &str = "x-gavel-unfitted";

/// The layout whose features are one vector for a state, whatever the question.
pub const EMBEDDING_LAYOUT: &str = "embedding";

const FORMAT: &str = "gavel-fitted";
const VERSION: u64 = 2;
const SHOWN_HASH_DIGITS: usize = 12;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fitted {
    pub basis: Basis,
    pub heads: Vec<Head>,
}

/// What the features came from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Basis {
    /// `name@revision`. It is for messages: the same files under another name are the same model.
    pub model: String,
    /// A hash of the checkpoint's files.
    pub digest: String,
    pub layout: String,
    pub precision: String,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unreadable {
    #[error("it is not a file that `gavel fit` wrote")]
    OtherFormat,
    #[error("it has format version {0}, and this gavel reads versions up to {VERSION}")]
    OtherVersion(u64),
    #[error("it is damaged ({0}); copy it again, or run `gavel fit` again")]
    Damaged(String),
}

#[derive(Deserialize)]
struct Label {
    format: String,
    version: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct File<Contents> {
    format: String,
    version: u64,
    /// Of `contents` as compact JSON, so that a change of spacing or line ends is no damage.
    sha256: String,
    contents: Contents,
}

impl Fitted {
    pub fn to_json(&self) -> String {
        let (version, sha256) = (self.version(), self.checksum());
        let file = File { format: FORMAT.into(), version, sha256, contents: self };
        serde_json::to_string_pretty(&file).expect("a fitted file has string keys") + "\n"
    }

    pub fn parse(text: &str) -> Result<Self, Unreadable> {
        let damaged = |error: serde_json::Error| Unreadable::Damaged(crate::excerpt(&error.to_string()));
        let text = text.trim_start_matches('\u{feff}');
        match serde_json::from_str::<Label>(text) {
            Ok(label) if label.format != FORMAT => return Err(Unreadable::OtherFormat),
            Ok(label) if label.version > VERSION => return Err(Unreadable::OtherVersion(label.version)),
            Err(_) if !Self::seems_to_be(text) => return Err(Unreadable::OtherFormat),
            _ => {}
        }
        let file: File<Self> = serde_json::from_str(text).map_err(damaged)?;
        if file.sha256 != file.contents.checksum() {
            return Err(Unreadable::Damaged("its contents do not match its SHA-256".into()));
        }
        if file.version != file.contents.version() {
            return Err(Unreadable::Damaged("its contents are not those of its version".into()));
        }
        Ok(file.contents)
    }

    /// Version 1 holds only the heads' biases and weights, and its digest covers fewer of a checkpoint's files.
    pub fn version(&self) -> u64 {
        if self.heads.iter().all(Head::is_of_version_1) { 1 } else { VERSION }
    }

    /// Whether the text is a fitted file, whole or damaged.
    pub fn seems_to_be(text: &str) -> bool {
        text.contains(&format!("\"{FORMAT}\""))
    }

    fn checksum(&self) -> String {
        sha256_hex(serde_json::to_vec(self).expect("a fitted file has string keys"))
    }
}

/// Reads one entry of a request's `questions`.
pub fn parse_question(id: &str, written: &Content) -> Result<Question, Error> {
    systemone::question(id.into(), written.clone(), &crate::Rules::new(usize::MAX))
}

/// What answers call a file: its name, and the start of the SHA-256 of its bytes.
pub fn name_with_hash(name: &str, text: &str) -> String {
    format!("{name}@{}", &sha256_hex(text)[..SHOWN_HASH_DIGITS])
}
