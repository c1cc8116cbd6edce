//! The shapes of requests, for their schemas only. No type is read in these shapes: a body is parsed straight
//! into a `Request`, for the sake of its messages. tests/deploy/test_openapi.py holds them to what the server does.

#![expect(dead_code, reason = "only their schemas are used")]

use std::collections::BTreeMap;

use gavel_protocol::batch::MAX_STATES;
use gavel_protocol::fitted::MAX_FEATURE_QUESTIONS;
use gavel_protocol::{Content, MAX_DECISIONS, MAX_LEVELS, MAX_OPTIONS, MAX_ORDERINGS};
use schemars::{JsonSchema, Schema};
use serde_json::{Value, json};

// These stand for limits that flags change, until the document is written.
pub const MOST_QUESTIONS: &str = "$most-questions";
pub const FEWEST_OPTIONS: &str = "$fewest-options";

#[derive(JsonSchema)]
#[schemars(transform = closed, example = example())]
pub struct SystemOneRequest {
    /// By any id that is not empty. Answers keep this order.
    #[schemars(extend("minProperties" = 1, "maxProperties" = MOST_QUESTIONS, "propertyNames" = {"minLength": 1}))]
    questions: BTreeMap<String, Question>,
    #[schemars(flatten)]
    subject: Subject,
}

#[derive(JsonSchema)]
#[schemars(transform = closed)]
pub struct BatchRequest {
    /// Each is answered as if it had been sent alone.
    #[schemars(length(min = 1, max = MAX_STATES))]
    states: Vec<Content>,
    #[schemars(extend("minProperties" = 1, "maxProperties" = MOST_QUESTIONS, "propertyNames" = {"minLength": 1}))]
    questions: BTreeMap<String, Question>,
    #[schemars(flatten)]
    options: ModelOptions,
}

#[derive(JsonSchema)]
#[schemars(transform = closed)]
pub struct FeaturesRequest {
    #[schemars(extend("minProperties" = 1, "maxProperties" = MAX_FEATURE_QUESTIONS, "propertyNames" = {"minLength": 1}))]
    questions: BTreeMap<String, Question>,
    #[schemars(flatten)]
    subject: Subject,
}

#[derive(JsonSchema)]
#[schemars(transform = closed)]
pub struct DecideRequest {
    #[schemars(flatten)]
    decision: Decision,
    #[schemars(flatten)]
    subject: Subject,
}

#[derive(JsonSchema)]
#[schemars(transform = closed)]
pub struct SharedRequest {
    // The limit is in words: as `maxItems`, it has schemathesis search without end for so many distinct items.
    #[schemars(description = format!("At most {MAX_DECISIONS}. Their ids must be distinct."))]
    #[schemars(length(min = 1), extend("uniqueItems" = true))]
    decisions: Vec<Decision>,
    #[schemars(flatten)]
    subject: Subject,
}

#[derive(JsonSchema)]
struct Subject {
    /// What the questions are about.
    state: Content,
    #[schemars(flatten)]
    options: ModelOptions,
}

#[derive(JsonSchema)]
struct ModelOptions {
    /// A served model's name or `name@revision`. Any other name means the main model, and any other revision is a 404.
    model: Option<String>,
    /// Read each choice in up to this many option orders, and average them.
    #[schemars(range(min = 1, max = MAX_ORDERINGS))]
    orderings: Option<u8>,
}

#[derive(JsonSchema)]
#[schemars(tag = "type", rename_all = "snake_case")]
enum Question {
    /// One of several named options.
    #[schemars(transform = closed)]
    Choice {
        instructions: Option<Content>,
        /// Each option's name, and its description if it has one.
        #[schemars(extend("minProperties" = FEWEST_OPTIONS, "maxProperties" = MAX_OPTIONS))]
        criteria: BTreeMap<String, Option<Content>>,
    },
    /// Yes or no. It needs instructions, or a description of one side.
    #[schemars(transform = closed, transform = says_something)]
    Noul { instructions: Option<Content>, criteria: Option<Sides> },
    /// A level on a scale.
    #[schemars(transform = closed)]
    Score {
        instructions: Option<Content>,
        /// The levels, lowest first.
        #[schemars(length(max = MAX_LEVELS), extend("minItems" = FEWEST_OPTIONS))]
        criteria: Vec<Option<Content>>,
    },
}

#[derive(JsonSchema)]
#[schemars(transform = closed)]
struct Sides {
    #[schemars(rename = "true")]
    yes: Option<Content>,
    #[schemars(rename = "false")]
    no: Option<Content>,
}

#[derive(JsonSchema)]
#[schemars(transform = closed)]
struct Decision {
    #[schemars(length(min = 1))]
    id: String,
    question: Content,
    /// Their ids must be distinct.
    #[schemars(length(min = 2, max = 16), extend("uniqueItems" = true))]
    options: Vec<DecisionOption>,
}

#[derive(JsonSchema)]
#[schemars(transform = closed)]
struct DecisionOption {
    #[schemars(length(min = 1))]
    id: String,
    description: Option<Content>,
}

/// Allows no other fields, except those that begin `x_`.
pub(super) fn closed(schema: &mut Schema) {
    schema.insert("additionalProperties".into(), false.into());
    schema.insert("patternProperties".into(), json!({"^x_": {}}));
}

fn says_something(schema: &mut Schema) {
    let has = |name: &str, schema: Value| json!({"type": "object", "required": [name], "properties": {name: schema}});
    let filled = |name| has(name, json!({"type": ["string", "object", "array"], "minLength": 1}));
    let ways = [filled("instructions"), has("criteria", filled("true")), has("criteria", filled("false"))];
    schema.insert("anyOf".into(), ways.into());
}

fn example() -> Value {
    serde_json::from_str(include_str!("../../../../examples/ticket.json")).expect("the example is JSON")
}
