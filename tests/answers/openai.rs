//! `/v1/decisions` gives the answers of the `/v1/systemone` request that asks the same.

use serde_json::{Value, json};

use crate::harness::{Reply, Server};

fn decide(server: &Server, input: Value, questions: Value) -> Reply {
    server.post("/v1/decisions", json!({"model": "any", "input": input, "questions": questions}).to_string())
}

fn predicate() -> Value {
    json!([{"type": "predicate", "instructions": "Late?"}])
}

#[test]
fn all_three_types_are_answered_in_order_with_the_same_numbers() {
    let server = Server::real("decider").start();
    let questions = json!([
        {"type": "score", "name": "mood", "instructions": "Mood?", "levels": [{"label": "bad", "description": "Cross"}, {"label": "good"}]},
        {"type": "predicate", "instructions": "Late?"},
        {"type": "choice", "name": "mood", "instructions": "Team?", "choices": [{"value": "post", "description": "Parcels"}, {"value": true}]},
    ]);
    let decision = decide(&server, json!("It is late."), questions).ok();
    let plain = server.ask(&json!({"state": "It is late.", "questions": {
        "a": {"type": "score", "instructions": "Mood?", "criteria": ["bad: Cross", "good"]},
        "b": {"type": "noul", "instructions": "Late?"},
        "c": {"type": "choice", "instructions": "Team?", "criteria": {"post": "Parcels", "true": null}},
    }}));
    let plain = plain.ok();
    let [score, noul, choice] = ["a", "b", "c"].map(|id| &plain["answers"][id]);
    let chosen = if choice["choice"] == "true" { json!(true) } else { json!("post") };
    let expected = json!([
        {"type": "score", "name": "mood", "score": score["score"], "confidence": score["confidence"], "probabilities": [
            {"value": 0, "label": "bad", "probability": score["probabilities"]["0"]},
            {"value": 1, "label": "good", "probability": score["probabilities"]["1"]},
        ]},
        {"type": "predicate", "name": null, "probability": noul["noul"]},
        {"type": "choice", "name": "mood", "choice": chosen, "confidence": choice["confidence"], "probabilities": [
            {"value": "post", "probability": choice["probabilities"]["post"]},
            {"value": true, "probability": choice["probabilities"]["true"]},
        ]},
    ]);
    assert_eq!(decision["answers"], expected);
    assert_eq!(decision["usage"]["total_tokens"], plain["usage"]["input_tokens"]);
}

#[test]
fn a_lone_message_is_its_content_and_a_conversation_is_a_chat() {
    let server = Server::real("decider").start();
    let text = |text: &str| json!({"type": "input_text", "text": text});
    let chat = json!([{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Sorry"}]);
    for (input, state) in [
        (json!([{"role": "user", "content": [text("One"), text("Two")]}]), json!("One\nTwo")),
        (json!([{"role": "user", "content": [{"type": "input_json", "data": {"a": 1}}]}]), json!({"a": 1})),
        (chat.clone(), chat),
    ] {
        let plain = server
            .ask(&json!({"state": state, "questions": {"q": {"type": "noul", "instructions": "Late?"}}}));
        let decision = decide(&server, input, predicate()).ok();
        assert_eq!(decision["answers"][0]["probability"], plain.ok()["answers"]["q"]["noul"]);
    }
}

#[test]
fn a_mistake_is_named_by_its_own_path() {
    let server = Server::real("decider").start();
    let image = json!([{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]);
    let twice = json!([{"type": "choice", "instructions": "?", "choices": [{"value": "a"}, {"value": "a"}]}]);
    for (input, questions, words) in [
        (image, predicate(), "input[0].content[0]"),
        (json!("x"), json!([{"type": "noul", "instructions": "?"}]), "questions[0].type"),
        (json!("x"), twice, "questions[0].choices[1].value: `a` is used twice"),
        (json!("x"), json!([]), "questions"),
    ] {
        decide(&server, input, questions).error_saying(422, "invalid_request", words);
    }
}
