//! OpenAI's `Decision`.

use schemars::JsonSchema;
use serde::Serialize;

use super::Asked;
use crate::{Answer, Content, Response, first_maximum};

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "OpenAiDecision")]
pub struct DecisionBody {
    model: String,
    /// In the order of the questions.
    answers: Vec<OpenAiAnswer>,
    usage: OpenAiUsage,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum OpenAiAnswer {
    Predicate {
        name: Option<String>,
        probability: f64,
    },
    Choice {
        name: Option<String>,
        #[schemars(with = "ChoiceValue")]
        choice: Content,
        confidence: f64,
        probabilities: Vec<ValueProbability>,
    },
    Score {
        name: Option<String>,
        score: f64,
        confidence: f64,
        probabilities: Vec<LevelProbability>,
    },
}

#[derive(JsonSchema)]
#[schemars(untagged)]
#[expect(dead_code, reason = "only its schema is used")]
enum ChoiceValue {
    Text(String),
    Truth(bool),
}

#[derive(Serialize, JsonSchema)]
struct ValueProbability {
    #[schemars(with = "ChoiceValue")]
    value: Content,
    probability: f64,
}

#[derive(Serialize, JsonSchema)]
struct LevelProbability {
    /// The level's index.
    value: usize,
    #[schemars(with = "String")]
    label: Content,
    probability: f64,
}

/// The details are always 0, so that a hit in the prefix cache changes no response.
#[derive(Default, Serialize, JsonSchema)]
struct OpenAiUsage {
    input_tokens: usize,
    input_tokens_details: InputDetails,
    output_tokens: usize,
    output_tokens_details: OutputDetails,
    total_tokens: usize,
}

#[derive(Default, Serialize, JsonSchema)]
struct InputDetails {
    cached_tokens: usize,
    cache_write_tokens: usize,
}

#[derive(Default, Serialize, JsonSchema)]
struct OutputDetails {
    reasoning_tokens: usize,
}

impl DecisionBody {
    pub(crate) fn new(response: Response, asked: Vec<Asked>) -> Self {
        let Response { model, answers, usage } = response;
        let tokens = usage.input_tokens;
        Self {
            model,
            answers: answers
                .into_values()
                .zip(asked)
                .map(|(answer, asked)| OpenAiAnswer::new(answer, asked))
                .collect(),
            usage: OpenAiUsage { input_tokens: tokens, total_tokens: tokens, ..OpenAiUsage::default() },
        }
    }
}

impl OpenAiAnswer {
    fn new(answer: Answer, Asked { name, values }: Asked) -> Self {
        match answer {
            Answer::Noul { noul, .. } => Self::Predicate { name, probability: noul },
            Answer::Choice { probabilities, confidence, .. } => {
                let probabilities: Vec<_> = probabilities.into_values().collect();
                let choice = values[first_maximum(&probabilities)].clone();
                let pairs = values.into_iter().zip(probabilities);
                let probabilities =
                    pairs.map(|(value, probability)| ValueProbability { value, probability }).collect();
                Self::Choice { name, choice, confidence, probabilities }
            }
            Answer::Score { score, probabilities, confidence, .. } => {
                let levels = values.into_iter().zip(probabilities.into_values()).enumerate();
                let level = |(value, (label, probability))| LevelProbability { value, label, probability };
                Self::Score { name, score, confidence, probabilities: levels.map(level).collect() }
            }
        }
    }
}
