//! What a head expects of a question and a state, and what becomes of a request that just misses it.

use gavel_protocol::Content;
use gavel_protocol::fitted::{Fitted, StateForms};
use serde_json::{Value, json};

use crate::harness::{Call, Reply, Server, assert_contains, assert_same_answers};
use crate::{asking, stored, team, team_answer, with_file};

fn changed_team(change: impl FnOnce(&mut Value)) -> Value {
    let mut question = team();
    change(&mut question);
    question
}

fn rename(question: &mut Value, old: &str, new: &str) {
    let options = question["criteria"].as_object_mut().unwrap();
    let description = options.shift_remove(old).unwrap();
    options.insert(new.into(), description);
}

/// A server whose head for `team` learned from states like these.
fn having_learned(states: &[Value]) -> Server {
    let plain = Server::real("decider").start();
    let mut fitted = Fitted::parse(&stored("decider")).unwrap();
    let mut features = plain.post("/v1/features", asking(json!({"team": team()})).to_string()).ok();
    fitted.basis = serde_json::from_value(features["basis"].take()).unwrap();
    let mut forms = StateForms::default();
    for state in states {
        forms.include(&Content::parse(state.to_string().as_bytes()).unwrap());
    }
    fitted.heads[0].states = Some(forms);
    with_file("decider", &fitted.to_json()).start()
}

fn ask_about(server: &Server, state: Value) -> Reply {
    server.ask(&json!({"state": state, "questions": {"team": team()}}))
}

#[test]
fn white_space_at_the_ends_of_a_text_changes_no_bit_of_a_heads_answer() {
    let server = with_file("decider", &stored("decider")).start();
    let usual = team_answer(&server);
    let spaced = changed_team(|question| {
        question["instructions"] = format!("\t{} \n", team()["instructions"].as_str().unwrap()).into();
        question["criteria"]["trade"] = " ".into();
        rename(question, "billing", "billing\u{a0}");
    });
    let answer = &server.ask(&asking(json!({"team": spaced}))).ok()["answers"]["team"];
    assert_eq!(answer["x_fitted"], usual["x_fitted"]);
    assert_eq!(answer["probabilities"]["billing\u{a0}"], usual["probabilities"]["billing"]);
    assert_eq!(answer["probabilities"]["trade"], usual["probabilities"]["trade"]);
}

#[test]
fn a_near_miss_is_refused_with_what_differs_unless_the_caller_wants_the_models_own_answer() {
    let server = with_file("decider", &stored("decider")).start();
    let reworded = || changed_team(|question| question["instructions"] = "Which team?".into());
    for (id, question, difference) in [
        ("team", reworded(), "its instructions differ"),
        ("any", changed_team(|question| question["criteria"]["legal"] = Value::Null), "it adds `legal`"),
        (
            "any",
            changed_team(|question| rename(question, "trade", "b2b")),
            "adds `b2b`, and it lacks `trade`",
        ),
        (
            "any",
            changed_team(|question| question["criteria"]["trade"] = "Bulk".into()),
            "description of `trade`",
        ),
        ("team", changed_team(|question| question["criteria"] = json!({"a": "", "b": ""})), "adds `a`, `b`"),
    ] {
        let request = asking(json!({id: question})).to_string();
        for route in ["/v1/systemone", "/v1/systemone/count"] {
            let message = server.post(route, request.clone()).error(422, "not_fitted");
            for words in [difference, "`team` in team.fitted@", "gavel fit", "x-gavel-unfitted: true"] {
                assert_contains(&message, words);
            }
            let unfitted =
                server.call(&Call::post(route, request.clone()).header("x-gavel-unfitted", "True"));
            assert!(!unfitted.ok().to_string().contains("x_fitted"));
        }
    }
}

#[test]
fn a_question_that_shares_only_one_thing_with_a_head_or_has_another_type_is_answered_unfitted() {
    let server = with_file("decider", &stored("decider")).start();
    let half_renamed = changed_team(|question| {
        rename(question, "trade", "b2b");
        rename(question, "billing", "money");
    });
    for questions in [
        json!({"team": {"type": "choice", "instructions": "Who plays?", "criteria": {"a": "", "b": ""}}}),
        json!({"team": {"type": "noul", "instructions": team()["instructions"]}}),
        json!({"second": changed_team(|question| question["instructions"] = "Who else?".into())}),
        json!({"second": half_renamed}),
    ] {
        assert!(!server.ask(&asking(questions)).ok().to_string().contains("x_fitted"));
    }
}

#[test]
fn a_head_of_plain_text_reads_an_object_of_one_string_as_that_string_and_refuses_other_forms() {
    let server = having_learned(&["Some text".into()]);
    let usual = ask_about(&server, "It broke.".into()).ok();
    assert_same_answers(&ask_about(&server, json!({"text": "It broke."})).ok(), &usual);
    let row = json!({"id": "7", "text": "It broke."});
    let refusal = ask_about(&server, row.clone()).error(422, "not_fitted");
    assert_contains(&refusal, "is an object with the keys `id`, `text`");
    assert_contains(&refusal, "learned from plain text");
    ask_about(&server, json!(["It broke."])).error(422, "not_fitted");

    let batch = json!({"states": [row, {"text": "It broke."}], "questions": {"team": team()}});
    let results = &server.post("/v1/systemone/batch", batch.to_string()).ok()["results"];
    assert_eq!(results[0]["error"]["code"], "not_fitted");
    assert_same_answers(&results[1]["answers"], &usual["answers"]);
}

#[test]
fn an_unfitted_question_beside_a_head_still_reads_the_state_as_it_was_sent() {
    let server = having_learned(&["Some text".into()]);
    let urgent = json!({"type": "noul", "instructions": "Is it urgent?"});
    let answer_with = |questions| {
        server.ask(&json!({"state": {"text": "It broke."}, "questions": questions})).ok()["answers"]["urgent"]
            .take()
    };
    assert_same_answers(
        &answer_with(json!({"team": team(), "urgent": urgent})),
        &answer_with(json!({"urgent": urgent})),
    );
}

#[test]
fn a_head_of_objects_takes_their_keys_in_any_order_and_no_others() {
    let server =
        having_learned(&[json!({"title": "a", "body": "b"}), json!({"title": "a", "body": "b", "tag": 1})]);
    let usual = ask_about(&server, json!({"title": "Mug", "body": "It broke."})).ok();
    assert_same_answers(&ask_about(&server, json!({"body": "It broke.", "title": "Mug"})).ok(), &usual);
    ask_about(&server, json!({"title": "Mug", "body": "It broke.", "tag": 2})).ok();
    for state in
        [json!("It broke."), json!({"title": "Mug", "tag": 2}), json!({"title": "", "body": "", "id": 1})]
    {
        ask_about(&server, state).error_saying(422, "not_fitted", "the keys `title`, `body`, `tag`");
    }
}

#[test]
fn a_head_of_version_1_takes_any_form() {
    let server = with_file("decider", &stored("decider")).start();
    let answers = &ask_about(&server, json!({"id": 7, "text": "It broke."})).ok()["answers"];
    assert!(answers["team"]["x_fitted"].is_string());
}
