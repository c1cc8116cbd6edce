//! `--compat hosted` and `--max-questions`.

use serde_json::{Map, Value, json};

use crate::harness::{Server, about, example};

fn many_questions(count: usize) -> Value {
    let question =
        |number| (format!("q{number}"), json!({"type": "noul", "instructions": format!("Tag {number}?")}));
    json!({"state": "Late.", "questions": Map::from_iter((0..count).map(question))})
}

fn hosted() -> Server {
    Server::real("decider").flags("--compat hosted").start()
}

fn with_one_option() -> Value {
    let mut request = example();
    request["questions"]["route"]["criteria"] = json!({"only": null});
    request["questions"]["satisfaction"]["criteria"] = json!(["fine"]);
    request
}

#[test]
fn the_default_refusals_name_the_flag_that_lifts_them() {
    let server = Server::real("decider").start();
    server.ask(&many_questions(64)).ok();
    for flag in ["--max-questions", "--compat hosted"] {
        server.ask(&many_questions(65)).error_saying(422, "invalid_request", flag);
    }
    server.ask(&with_one_option()).error_saying(422, "invalid_request", "--compat hosted");
}

#[test]
fn the_limit_on_questions_follows_the_flags_and_leaves_a_familys_own() {
    for (flags, most) in
        [("--max-questions 77", 77), ("--compat hosted", 1024), ("--compat hosted --max-questions 3", 3)]
    {
        let server = Server::real("decider").flags(flags).start();
        assert_eq!(server.ask(&many_questions(most)).ok()["answers"].as_object().unwrap().len(), most);
        server.ask(&many_questions(most + 1)).error(422, "invalid_request");
    }
    let intern = Server::real("intern").flags("--compat hosted").start();
    assert_eq!(intern.ask(&many_questions(17)).status, 422);
    assert!(Server::real("decider").flags("--max-questions 1025").fail().contains("1024"));
}

#[test]
fn a_question_with_one_answer_is_certain_and_changes_no_other() {
    let server = hosted();
    let mut request = with_one_option();
    let answers = server.ask(&request).ok()["answers"].take();
    let choice =
        json!({"type": "choice", "choice": "only", "probabilities": {"only": 1.0}, "confidence": 1.0});
    let score = json!({"type": "score", "score": 0.0, "probabilities": {"0": 1.0}, "legend": {"0": "fine"}, "confidence": 1.0});
    assert_eq!((&answers["route"], &answers["satisfaction"]), (&choice, &score));
    assert_eq!(answers["urgent"], server.ask(&example()).ok()["answers"]["urgent"]);

    request["questions"].as_object_mut().unwrap().remove("urgent");
    let reply = server.ask(&request).ok();
    assert_eq!((&reply["answers"]["route"], &reply["usage"]["input_tokens"]), (&choice, &json!(0)));
}

#[test]
fn answers_hold_only_the_services_fields_with_the_usual_values() {
    let usual = Server::real("decider").start().ask(&example()).ok();
    let reply = hosted().ask(&example()).ok();
    for (id, fields) in [
        ("urgent", &["type", "noul"][..]),
        ("route", &["type", "choice", "probabilities", "confidence"]),
        ("satisfaction", &["type", "score", "probabilities", "legend", "confidence"]),
    ] {
        let expected =
            Value::from_iter(fields.iter().map(|&field| (field, usual["answers"][id][field].clone())));
        assert_eq!(reply["answers"][id], expected);
    }
    assert_eq!(reply["model"], usual["model"]);
}

#[test]
fn the_requests_model_is_echoed_and_an_error_has_a_message_at_the_top() {
    let server = hosted();
    let mut request = example();
    request["model"] = "jev-1.13".into();
    assert_eq!(server.ask(&request).ok()["model"], "jev-1.13");
    for reply in [server.ask(&about(7)), server.get("/nowhere")] {
        let body = reply.json();
        assert!(body["message"].is_string() && body["message"] == body["error"]["message"], "{body}");
    }
    assert!(Server::real("decider").start().ask(&about(7)).json().get("message").is_none());
}
