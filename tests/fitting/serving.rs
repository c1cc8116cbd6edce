//! Which questions a head answers, and with what.

use gavel_protocol::fitted::Fitted;
use serde_json::{Value, json};

use crate::harness::{Call, Server, assert_same_answers, example, fixture};
use crate::{FITTABLE, asking, stored, team, team_answer, with_file};

fn features(server: &Server) -> Vec<f32> {
    let mut reply = server.post("/v1/features", asking(json!({"team": team()})).to_string()).ok();
    serde_json::from_value(reply["features"]["team"].take()).unwrap()
}

/// A stored file is only good while the bare prompts stay as they were, which the recorded features show.
#[test]
fn a_stored_head_answers_from_the_features_that_it_was_fitted_on_in_every_layout() {
    let recorded: Value =
        serde_json::from_slice(&std::fs::read(fixture("stored/features-1.json")).unwrap()).unwrap();
    for model in FITTABLE {
        let server = with_file(model, &stored(model)).start();
        let features = features(&server);
        for (&now, then) in features.iter().zip(recorded[model].as_array().unwrap()) {
            assert!((f64::from(now) - then.as_f64().unwrap()).abs() < 1e-3, "{model}: {now} was {then}");
        }
        let logits = Fitted::parse(&stored(model)).unwrap().heads[0].read(&features).logits;
        let weights: Vec<_> = logits.iter().map(|&logit| f64::from(logit).exp()).collect();
        let answer = team_answer(&server);
        for (weight, p) in weights.iter().zip(answer["probabilities"].as_object().unwrap().values()) {
            assert!((weight / weights.iter().sum::<f64>() - p.as_f64().unwrap()).abs() < 1e-12, "{model}");
        }
        let name = format!("team.fitted@{}", &gavel_protocol::sha256_hex(stored(model))[..12]);
        assert_eq!(answer["x_fitted"], name);
        assert_eq!(server.get("/health").ok()["fitted"], json!([name]));
    }
}

#[test]
fn a_head_changes_no_other_answer_and_no_other_question_changes_its_own() {
    for model in FITTABLE {
        let mut request = example();
        request["state"] = asking(json!({}))["state"].take();
        request["questions"].as_object_mut().unwrap().shift_insert(1, "team".into(), team());
        let mut expected = Server::real(model).start().ask(&request).ok()["answers"].take();
        let server = with_file(model, &stored(model)).start();
        let bypassing = server.call(&Call::ask(&request).header("x-gavel-unfitted", "true"));
        assert_same_answers(&bypassing.ok()["answers"], &expected);
        expected["team"] = team_answer(&server);
        assert_same_answers(&server.ask(&request).ok()["answers"], &expected);
    }
}

#[test]
fn a_question_matches_whatever_its_id_order_and_route() {
    let server = with_file("decider", &stored("decider")).start();
    let usual = team_answer(&server);
    let names: Vec<_> = team()["criteria"].as_object().unwrap().keys().rev().cloned().collect();
    let mut reversed = team();
    reversed["criteria"] = names.iter().map(|name| (name, "")).collect();
    let mut request = asking(json!({"other": reversed}));
    request["orderings"] = 4.into();
    let answers = &server.ask(&request).ok()["answers"];
    assert_eq!(answers["other"]["probabilities"], usual["probabilities"]);
    assert!(answers["other"]["probabilities"].as_object().unwrap().keys().eq(&names));
    assert_eq!(answers["other"]["x_agreement"], 1.0);

    let options: Vec<_> = names.iter().map(|name| json!({"id": name})).collect();
    let decision = json!({"id": "d", "question": team()["instructions"], "options": options});
    let shared = json!({"state": request["state"], "decisions": [decision]});
    let result = &server.post("/decide/shared", shared.to_string()).ok()["results"][0];
    assert_eq!(result["x_fitted"], usual["x_fitted"]);
    assert_eq!(result["probabilities"][0], usual["probabilities"]["trade"]);
}

#[test]
fn a_fitted_question_is_read_without_its_options() {
    let server = with_file("decider", &stored("decider")).start();
    let request = asking(json!({"team": team()}));
    let tokens = |reply: Value| reply["usage"]["input_tokens"].as_u64().unwrap();
    let fitted = tokens(server.ask(&request).ok());
    let unfitted = tokens(server.call(&Call::ask(&request).header("x-gavel-unfitted", "true")).ok());
    assert!(fitted + 12 < unfitted, "{fitted} and {unfitted}");
    let tight = with_file("decider", &stored("decider"))
        .flags(&format!("--max-tokens {fitted} --max-rows 1"))
        .start();
    assert_eq!(team_answer(&tight), team_answer(&server));
}

#[test]
fn features_need_the_key_and_are_bounded() {
    let server = Server::real("decider").key("secret").flags("--max-tokens 200").start();
    let with = |count: usize| asking((0..count).map(|id| (id.to_string(), team())).collect()).to_string();
    server.call(&Call::post("/v1/features", with(1))).error(401, "unauthorized");
    assert_eq!(server.post("/v1/features", with(16)).ok()["features"].as_object().unwrap().len(), 16);
    server.post("/v1/features", with(17)).error_saying(422, "invalid_request", "at most 16");
    let long = with(1).replace("Where", &"word ".repeat(500));
    server.post("/v1/features", long).error_saying(422, "too_long", "--max-tokens");
}

#[test]
fn the_fingerprint_follows_all_that_decides_an_answer() {
    let fingerprint = |server: Server| {
        let in_health = server.get("/health").ok()["fingerprint"].as_str().unwrap().to_owned();
        assert_eq!(server.ask(&example()).header("x-gavel-fingerprint"), Some(&*in_health));
        in_health
    };
    let plain = fingerprint(Server::real("decider").start());
    assert_eq!(fingerprint(Server::real("decider").flags("--max-queue 9 --threads 1").start()), plain);
    assert_ne!(fingerprint(with_file("decider", &stored("decider")).start()), plain);
    for flags in ["--temperature 2", "--precision int8", "--layout instruct"] {
        assert_ne!(fingerprint(Server::real("decider").flags(flags).start()), plain, "{flags}");
    }
}
