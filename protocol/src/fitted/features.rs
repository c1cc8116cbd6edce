//! The response of `POST /v1/features`, which takes a body of `POST /v1/systemone`.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Basis;
use crate::Usage;

/// This bounds the response.
pub const MAX_FEATURE_QUESTIONS: usize = 16;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct FeaturesResponse {
    pub basis: Basis,
    /// By question id: the model's last hidden state on the state and the instructions, without options.
    pub features: IndexMap<String, Vec<f32>>,
    pub usage: Usage,
}
