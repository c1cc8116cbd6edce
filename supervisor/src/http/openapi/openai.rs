//! The shape of a request to `/v1/decisions`, for its schema only.

#![expect(dead_code, reason = "only their schemas are used")]

use gavel_protocol::{Content, MAX_LEVELS, MAX_OPTIONS};
use schemars::JsonSchema;
use serde_json::Value;

use super::requests::{FEWEST_OPTIONS, MOST_QUESTIONS, closed};

#[derive(JsonSchema)]
#[schemars(transform = closed)]
pub struct OpenAiRequest {
    /// The state: text, or a conversation.
    input: Input,
    /// Answers keep this order.
    #[schemars(length(min = 1), extend("maxItems" = MOST_QUESTIONS))]
    questions: Vec<OpenAiQuestion>,
    /// As for `/v1/systemone`.
    model: Option<String>,
    /// Ignored, as are the next two.
    prompt_cache_key: Option<Value>,
    prompt_cache_options: Option<Value>,
    safety_identifier: Option<Value>,
}

#[derive(JsonSchema)]
#[schemars(untagged, inline)]
enum Input {
    Text(String),
    Items(Vec<InputItem>),
}

#[derive(JsonSchema)]
#[schemars(untagged)]
enum InputItem {
    Message(Message),
    Tool(ToolItem),
}

#[derive(JsonSchema)]
#[schemars(transform = closed)]
struct Message {
    #[schemars(extend("enum" = ["user", "assistant", "system", "developer"]))]
    role: String,
    content: Parts,
    #[schemars(default, extend("enum" = ["message"], "default" = "message"))]
    r#type: String,
    /// Ignored.
    phase: Option<Value>,
}

#[derive(JsonSchema)]
#[schemars(tag = "type", rename_all = "snake_case")]
enum ToolItem {
    #[schemars(transform = closed)]
    FunctionCall {
        arguments: String,
        #[schemars(flatten)]
        call: ToolCall,
    },
    #[schemars(transform = closed)]
    CustomToolCall {
        input: String,
        #[schemars(flatten)]
        call: ToolCall,
    },
    #[schemars(transform = closed)]
    FunctionCallOutput { call_id: String, output: Parts, id: Option<Value>, status: Option<Value> },
    #[schemars(transform = closed)]
    CustomToolCallOutput { call_id: String, output: Parts, id: Option<Value>, status: Option<Value> },
}

#[derive(JsonSchema)]
struct ToolCall {
    call_id: String,
    name: String,
    id: Option<Value>,
    namespace: Option<Value>,
    status: Option<Value>,
}

/// Text, whole or in parts. Images are refused.
#[derive(JsonSchema)]
#[schemars(untagged)]
enum Parts {
    Text(String),
    Parts(Vec<InputPart>),
}

#[derive(JsonSchema)]
#[schemars(tag = "type", rename_all = "snake_case")]
enum InputPart {
    #[schemars(transform = closed)]
    InputText { text: String, prompt_cache_breakpoint: Option<Value> },
    #[schemars(transform = closed)]
    OutputText { text: String, prompt_cache_breakpoint: Option<Value> },
    #[schemars(transform = closed)]
    Refusal { refusal: String, prompt_cache_breakpoint: Option<Value> },
    #[schemars(transform = closed)]
    InputJson { data: Content, prompt_cache_breakpoint: Option<Value> },
}

#[derive(JsonSchema)]
#[schemars(tag = "type", rename_all = "snake_case")]
enum OpenAiQuestion {
    /// Yes or no: a noul. Its instructions must not be empty.
    #[schemars(transform = closed)]
    Predicate { name: Option<String>, instructions: Parts },
    #[schemars(transform = closed)]
    Choice {
        name: Option<String>,
        instructions: Parts,
        /// Their values must be distinct.
        #[schemars(length(max = MAX_OPTIONS), extend("minItems" = FEWEST_OPTIONS))]
        choices: Vec<OpenAiChoice>,
    },
    #[schemars(transform = closed)]
    Score {
        name: Option<String>,
        instructions: Parts,
        /// Lowest first.
        #[schemars(length(max = MAX_LEVELS), extend("minItems" = FEWEST_OPTIONS))]
        levels: Vec<OpenAiLevel>,
    },
}

#[derive(JsonSchema)]
#[schemars(transform = closed)]
struct OpenAiChoice {
    #[schemars(extend("type" = ["string", "boolean"]))]
    value: String,
    description: Option<String>,
}

#[derive(JsonSchema)]
#[schemars(transform = closed)]
struct OpenAiLevel {
    label: String,
    description: Option<String>,
}
