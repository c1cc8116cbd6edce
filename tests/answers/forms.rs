//! What is particular to Laya, Kev and Clef.

use serde_json::{Value, json};

use crate::cases::{Checkpoint, rows};
use crate::harness::{Call, Server, about, assert_contains, example, fixture, under_smallest_cap};

fn choice(instructions: &str, criteria: Value) -> Value {
    json!({"state": "Late.", "questions": {"q": {"type": "choice", "instructions": instructions, "criteria": criteria}}})
}

fn fits(server: &Server, request: &Value) -> Value {
    server.post("/v1/systemone/count", request.to_string()).ok()["fits"].clone()
}

/// Each digit is one token.
fn digits(count: usize) -> String {
    "7".repeat(count)
}

#[test]
fn laya_refuses_what_its_makers_would_cut_and_names_it() {
    let server = Server::real("laya").start();
    let options =
        |count: usize, length| Value::from_iter((1..=count).map(|name| (name.to_string(), digits(length))));
    for (request, words) in [
        (
            choice("Which?", options(2, 60)),
            "questions.q.criteria: `1` has 64 tokens, and this model reads 48",
        ),
        (choice("Which?", options(8, 30)), "questions.q.criteria: the options have 280 tokens together"),
        (choice(&digits(250), options(2, 3)), "questions.q.instructions: they have"),
        (about(digits(1024)), "state: has 1024 tokens, and the maximum context length of 1024 leaves"),
    ] {
        assert_contains(&server.ask(&request).error(422, "too_long"), words);
        assert_eq!(fits(&server, &request), false, "{words}");
    }
    server.ask(&choice("Which?", options(2, 44))).ok();
    server.ask(&choice(" ", options(2, 3))).error_saying(422, "invalid_request", "questions.q.instructions");
}

#[test]
fn max_tokens_raises_layas_window_as_far_as_the_encoders_own() {
    let server = Server::real("laya").flags("--max-tokens 8192").start();
    assert!(server.ask(&about(digits(3000))).ok()["usage"]["input_tokens"].as_u64().unwrap() > 3000);
    assert_contains(&Server::real("laya").flags("--max-tokens 8193").fail(), "its context is 8192 tokens");
}

#[test]
fn layas_text_may_spell_its_placeholders_but_no_control_token() {
    let checkpoint = Checkpoint::fixture("laya");
    let request = choice("[SEP] or [CLS]?", json!({"[MASK]": "|||EMAIL_ADDRESS|||", "b": "[PAD]  x"}));
    let added = checkpoint.tokenizer().get_added_tokens_decoder();
    let row = rows(&checkpoint.prompter(), &request.to_string()).unwrap().remove(0);
    let spelled: Vec<_> = row.tokens().filter_map(|id| Some(added.get(&id)?.content.as_str())).collect();
    assert_eq!(
        spelled,
        ["[CLS]", "[SEP]", "[MASK]", "  ", "|||EMAIL_ADDRESS|||", "[MASK]", "  ", "[SEP]", "[SEP]"]
    );
}

#[test]
fn health_gives_layas_temperatures_as_they_are_clamped() {
    let by_count = |values: [f64; 4]| json!({"by_option_count": Value::from_iter(["2", "3-5", "6-10", "11+"].into_iter().zip(values))});
    assert_eq!(
        Server::real("laya").start().get("/health").ok()["temperatures"],
        json!({
            "choice": by_count([1.9064, 1.6369, 1.6369, 0.5]),
            "noul": 1.9834,
            "score": by_count([1.2514, 5.0, 1.2514, 1.2514]),
        })
    );
}

#[test]
fn kev_refuses_a_state_over_its_makers_limit() {
    let server = Server::real("kev").flags("--max-tokens 73728").start();
    assert_eq!(fits(&server, &about(digits(65_535))), true);
    server.ask(&about(digits(65_536))).error_saying(422, "too_long", "state: has 65537 tokens");
}

#[test]
fn clef_sorts_its_options_so_that_no_order_changes_an_answer() {
    let server = Server::real("clef").start();
    let answer = |request: &Value| server.ask(request).ok()["answers"]["q"]["probabilities"].clone();
    let mut reversed = choice("Which?", json!({"é": null, "b": "Two", "B": null}));
    assert_eq!(answer(&reversed), answer(&choice("Which?", json!({"B": null, "b": "Two", "é": null}))));
    let once = answer(&reversed);
    reversed["orderings"] = 6.into();
    assert_eq!(answer(&reversed), once);
}

#[test]
fn kev_and_clef_compose_characters_as_their_loaders_do_whatever_the_tokenizer_says() {
    for name in ["kev-full", "clef"] {
        let checkpoint = Checkpoint::fixture(name).with("tokenizer.json", json!({"normalizer": null}));
        assert_eq!(
            checkpoint.prompts(&about("cafe\u{301}")),
            checkpoint.prompts(&about("caf\u{e9}")),
            "{name}"
        );
    }
}

#[test]
fn only_kev_uses_the_prefix_cache_and_it_changes_no_bit() {
    for (name, is_cached) in [("laya", false), ("kev", true), ("clef", false)] {
        let server = Server::real(name).start();
        let request = about("The parcel is late. ".repeat(40));
        assert_eq!(server.ask(&request).ok(), server.ask(&request).ok(), "{name}");
        assert_eq!(server.status()["tokens"]["cached"] != 0, is_cached, "{name}");
    }
}

#[test]
fn each_answers_its_longest_prompts_at_once_under_the_smallest_cap_that_it_accepts() {
    for name in ["laya", "kev", "clef"] {
        let server = under_smallest_cap(&fixture(name), "--max-tokens 4096", 0);
        let ask = |number: usize| Call::ask(&about(format!("{number}{}", digits(3500))));
        for mut caller in Vec::from_iter((0..4).map(|number| server.begin(&ask(number)))) {
            caller.reply().ok();
        }
        assert_eq!(server.status()["restarts"], 0, "{name}");
    }
}

#[test]
fn they_are_served_side_by_side_as_named_models() {
    let names = ["laya", "kev", "clef"];
    let tables = names.map(|name| format!("[models.own-{name}]\nmodel = {:?}\n", fixture(name))).concat();
    let server = Server::real("decider").file("gavel.toml", &tables).flags("--config gavel.toml").start();
    for name in names {
        let mut request = example();
        request["model"] = format!("own-{name}").into();
        assert_eq!(server.ask(&request).ok(), Server::real(name).start().ask(&example()).ok());
    }
}

#[test]
fn laya_and_kev_give_features_for_fitted_heads_and_clef_says_why_it_cannot() {
    let features = |name| Server::real(name).start().post("/v1/features", example().to_string());
    for (name, width) in [("laya", 48), ("kev", 40)] {
        assert_eq!(features(name).ok()["features"]["urgent"].as_array().unwrap().len(), width);
    }
    features("clef").error_saying(422, "invalid_request", "cannot be fitted");
}
