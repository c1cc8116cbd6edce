//! `POST /v1/systemone/count`: how long a request is, with no forward pass.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::body::to_json;
use crate::link::Served;

/// A request is counted exactly up to this many times the limit on the size proxy. Parsing a longer one would take
/// more memory than the limit is there to allow.
pub(crate) const COUNTED_MULTIPLE: usize = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Count {
    /// What `usage.input_tokens` would be.
    pub input_tokens: usize,
    pub prompts: usize,
    pub longest_prompt: usize,
    /// The most that a prompt may have.
    pub max_tokens: usize,
    /// Whether the request is within every limit on length.
    pub fits: bool,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "CountResponse")]
pub struct CountBody {
    pub(crate) model: String,
    #[serde(flatten)]
    pub(crate) count: Count,
    /// Present if the request is too long to tokenize. The tokens are then a quarter of the body's bytes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) x_estimated: Option<bool>,
}

/// The response to a body of this many bytes that is too long to count.
pub fn estimate(served: &Served, body_bytes: usize) -> Result<Vec<u8>, Error> {
    let tokens = body_bytes / 4;
    let max_tokens = served.parts.iter().map(|part| part.max_tokens).min().unwrap_or(0);
    let count = Count { input_tokens: tokens, prompts: 1, longest_prompt: tokens, max_tokens, fits: false };
    to_json(&CountBody { model: served.model.clone(), count, x_estimated: Some(true) })
}
