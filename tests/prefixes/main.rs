//! The prefix cache, as a caller sees it: less work, and the very same responses.

#[path = "../harness/mod.rs"]
mod harness;
mod layouts;
mod limits;

use harness::{Call, Server};
use serde_json::{Value, json};

/// The first `count` sentences about one topic. Topics differ from their first word.
fn sentences(topic: usize, count: usize) -> Vec<String> {
    (0..count).map(|number| format!("{topic} parcel {} arrived late.", number * 7 + topic)).collect()
}

fn text(topic: usize, count: usize) -> Value {
    sentences(topic, count).join(" ").into()
}

fn question_about(state: &Value, number: usize) -> Value {
    json!({"state": state, "questions": {"q": {"type": "noul", "instructions": format!("Is {number} late?")}}})
}

/// The response, and how many tokens the server computed for it.
#[track_caller]
fn measure(server: &Server, call: &Call) -> (Value, f64) {
    let before = computed_tokens(server);
    let response = server.call(call).ok();
    (response, computed_tokens(server) - before)
}

/// The share of a request's tokens that the server computes.
#[track_caller]
fn computed_share(server: &Server, call: &Call) -> f64 {
    let (response, computed) = measure(server, call);
    computed / response["usage"]["input_tokens"].as_f64().unwrap()
}

fn computed_tokens(server: &Server) -> f64 {
    let metrics = server.get("/metrics").text;
    metrics.lines().find_map(|line| line.strip_prefix("gavel_pass_tokens_sum ")?.parse().ok()).unwrap()
}
