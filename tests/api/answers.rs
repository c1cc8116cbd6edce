//! What a caller reads back, and what it is told when its request is wrong.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::{Value, json};

use crate::harness::{Call, Server, about, example};

fn keys(object: &Value) -> Vec<&str> {
    object.as_object().unwrap().keys().map(String::as_str).collect()
}

fn decision(id: &str) -> Value {
    let options = json!([{"id": "z", "description": "Last"}, {"id": "a", "description": "First"}]);
    json!({"id": id, "question": "Which?", "options": options})
}

#[test]
fn a_real_model_answers_the_example_in_the_documented_shape() {
    let server = Server::real("decider").start();
    let reply = server.ask(&example()).ok();
    assert_eq!(keys(&reply), ["model", "answers", "usage"]);
    assert!(reply["model"].as_str().unwrap().starts_with("decider@"), "{reply}");
    assert!(reply["usage"]["input_tokens"].as_u64() > Some(0) && reply["usage"]["output_tokens"] == 0);

    let answers = &reply["answers"];
    assert_eq!(keys(answers), ["route", "urgent", "satisfaction"]);
    for (id, options) in [
        ("route", &["delivery", "billing"][..]),
        ("urgent", &["false", "true"]),
        ("satisfaction", &["0", "1", "2"]),
    ] {
        let probabilities = &answers[id]["probabilities"];
        assert_eq!(keys(probabilities), options);
        let sum: f64 = options.iter().map(|name| probabilities[name].as_f64().unwrap()).sum();
        assert!((sum - 1.0).abs() <= 1e-9, "{id} sums to {sum}");
    }
    assert_eq!(answers["urgent"]["noul"], answers["urgent"]["probabilities"]["true"]);
    assert_eq!(answers["satisfaction"]["legend"], json!({"0": "poor", "1": "adequate", "2": "good"}));
}

#[test]
fn options_keep_their_order_and_their_unrounded_probabilities() {
    let names = ["zebra", "10", "9", "Apple", "apple", "é"];
    let criteria: serde_json::Map<_, _> = names.iter().map(|name| (name.to_string(), Value::Null)).collect();
    let request = json!({"state": "", "questions": {"q": {"type": "choice", "criteria": criteria}}});
    let answer = &Server::scripted().start().ask(&request).ok()["answers"]["q"];
    assert_eq!(keys(&answer["probabilities"]), names);
    for (index, name) in names.iter().enumerate() {
        assert_eq!(answer["probabilities"][name], (index + 1) as f64 / 21.0);
    }
    assert_eq!(answer["choice"], "é");
}

#[test]
fn decide_gives_one_result_and_decide_shared_a_list_in_order() {
    let server = Server::scripted().start();
    let result = |id| json!({"id": id, "option_ids": ["z", "a"], "probabilities": [1.0 / 3.0, 2.0 / 3.0], "choice": "a"});
    let model = json!("model@0123456789ab");
    let usage = json!({"input_tokens": 7, "output_tokens": 0});

    let mut request = decision("only");
    let mut expected = result("only");
    request["state"] = json!("7");
    expected["model"] = model.clone();
    expected["usage"] = usage.clone();
    assert_eq!(server.post("/decide", request.to_string()).ok(), expected);

    let request = json!({"state": "7", "decisions": [decision("y"), decision("x")]});
    let expected = json!({"model": model, "results": [result("y"), result("x")], "usage": usage});
    assert_eq!(server.post("/decide/shared", request.to_string()).ok(), expected);
}

#[test]
fn any_model_name_passes_but_another_revision_gets_404() {
    let server = Server::scripted().start();
    let naming = |model: &str| {
        let mut request = example();
        request["model"] = model.into();
        server.ask(&request)
    };
    for model in ["jev-latest", "default", "", "model@0123456789ab"] {
        assert_eq!(naming(model).ok()["model"], "model@0123456789ab");
    }
    naming("model@ffffffffffff").error_saying(404, "model_not_found", "model@0123456789ab");
    assert_eq!(server.journal("run").len(), 4);
}

#[test]
fn the_size_proxy_refuses_before_the_backend_sees_the_request() {
    let server = Server::scripted().flags("--max-input-proxy-tokens 92").start();
    assert_eq!(server.ask(&example()).ok()["usage"]["input_tokens"], 92);
    let reply = server.ask(&about(json!({"ticket": "A parcel arrived late.1234"})));
    for words in ["93", "92", "--max-input-proxy-tokens", "maximum context length"] {
        reply.error_saying(422, "too_long", words);
    }
    assert_eq!(server.journal("run").len(), 1);
}

#[test]
fn the_backends_refusal_reaches_the_caller() {
    let server = Server::scripted().start();
    server.ask(&about("refuse")).error_saying(422, "too_long", "maximum context length");
    server.wait_for_recovery(&[]);
}

#[test]
fn a_bad_request_gets_422_even_while_there_is_no_backend() {
    let server = Server::scripted().file("model/slow-load", "").spawn();
    server.ask(&example()).error(503, "engine_unavailable");
    for (body, words) in [
        ("", "not valid JSON"),
        (r#"{"state": "", "question": {}}"#, "`questions`"),
        (r#"{"state": {"a": 1, "a": 2}}"#, "twice"),
        (r#"{"state": "\ud83d"}"#, "surrogate"),
        (r#"{"state": [NaN]}"#, "not finite"),
    ] {
        server.post("/v1/systemone", body).error_saying(422, "invalid_request", words);
    }
}

/// `valid` with a few bytes replaced, inserted or removed.
fn damaged(valid: Vec<u8>) -> impl Strategy<Value = Vec<u8>> {
    let edit = (any::<prop::sample::Index>(), 0..3usize, prop::collection::vec(any::<u8>(), 0..3));
    prop::collection::vec(edit, 1..4).prop_map(move |edits| {
        let mut bytes = valid.clone();
        for (at, removed, inserted) in edits {
            let at = at.index(bytes.len());
            bytes.splice(at..bytes.len().min(at + removed), inserted);
        }
        bytes
    })
}

fn seeded(cases: u32) -> TestRunner {
    TestRunner::new(Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })
}

#[test]
fn any_body_gets_an_answer_or_a_4xx_and_restarts_nothing() {
    let server = Server::scripted().start();
    let json = example().to_string().into_bytes();
    let mut single = decision("d");
    single["state"] = "".into();
    let shared = json!({"state": "", "decisions": [decision("d")]});
    let case = |path, encoding, body| (Just(path), Just(encoding), damaged(body));
    let cases = prop_oneof![
        case("/v1/systemone", "zstd", zstd::encode_all(&json[..], 3).unwrap()),
        case("/v1/systemone", "gzip", crate::bodies::gzip(&json)),
        case("/v1/systemone", "identity", json),
        case("/decide", "identity", single.to_string().into()),
        case("/decide/shared", "identity", shared.to_string().into()),
        (Just("/v1/systemone"), Just("identity"), prop::collection::vec(any::<u8>(), 0..200)),
    ];
    let check = |(path, encoding, body)| {
        let reply = server.call(&Call::post(path, body).header("content-encoding", encoding));
        let is_refusal = reply.status == 422 && reply.json()["error"]["message"].is_string();
        prop_assert!(reply.status == 200 || is_refusal, "{reply:?}");
        Ok(())
    };
    seeded(1000).run(&cases, check).unwrap();
    server.wait_for_recovery(&[]);
}

#[test]
fn any_bytes_on_a_connection_get_a_response_or_a_close_and_never_a_panic() {
    let server =
        Server::scripted().flags("--header-timeout 100ms --body-timeout 100ms --idle-timeout 5s").start();
    let valid =
        Call::post("/decide", "{}").header("content-type", "application/json").header("x-request-id", "a");
    let check = |bytes: Vec<u8>| {
        let mut connection = server.connect();
        connection.write(&bytes).unwrap();
        match connection.try_reply() {
            Ok(reply) => prop_assert!((400..500).contains(&reply.status), "{reply:?}"),
            Err(error) => prop_assert!(connection.is_closed(), "{error}"),
        }
        Ok(())
    };
    seeded(200).run(&damaged(valid.to_bytes()), check).unwrap();
    server.wait_for_recovery(&[]);
    assert!(!server.log().contains("panicked"));
}
