//! Input is refused, never cut, and `/health` tells the limits that hold.

use serde_json::{Value, json};

use crate::cases::{Checkpoint, LAYOUTS, cases};
use crate::harness::{Server, about, assert_contains, example};

#[test]
fn a_prompt_of_exactly_max_tokens_passes_and_one_more_is_refused() {
    for variant in LAYOUTS {
        let checkpoint = Checkpoint::variant(variant);
        let expected = cases(variant).swap_remove(1).expected.unwrap();
        let length = expected.longest_prompt;
        let [fits, short] = [length, length - 1]
            .map(|limit| checkpoint.serve().flags(&format!("--max-tokens {limit}")).start());
        assert_eq!(fits.ask(&example()).ok()["usage"]["input_tokens"], expected.input_tokens, "{variant}");
        let message = short.ask(&example()).error(422, "too_long");
        for words in [
            &format!("has {length} tokens"),
            &format!("maximum context length of {}", length - 1),
            "--max-tokens",
        ] {
            assert_contains(&message, words);
        }
    }
}

#[test]
fn a_state_past_deciders_own_cut_is_counted_whole() {
    // Its own server keeps the first 32,768 tokens. Each digit is one token.
    let server = Server::real("decider").start();
    let count = |digits| {
        let message = server.ask(&about("7".repeat(digits))).error(422, "too_long");
        message.split(' ').find_map(|word| word.parse::<usize>().ok()).unwrap()
    };
    assert_eq!(count(50_000) - count(40_000), 10_000);
}

#[test]
fn a_small_state_that_a_layout_spells_in_megabytes_is_refused_before_it_is_tokenized() {
    let deep = (0..60).fold(json!(vec![0; 60_000]), |inner, _| json!([inner]));
    for fixture in ["decider", "intern", "knowline"] {
        let message = Server::real(fixture).start().ask(&about(deep.clone())).error(422, "too_long");
        assert_contains(&message, "bytes or more as the model reads it, far past the maximum context length");
    }
}

#[test]
fn a_request_of_exactly_max_rows_passes_and_one_more_is_refused_before_any_is_built() {
    // Two orders of the choice, the noul, and three levels.
    let mut request = example();
    request["orderings"] = 16.into();
    let server = Server::real("decider").flags("--max-rows 6 --max-tokens 200").start();
    server.ask(&request).ok();
    request["questions"]["more"] = request["questions"]["urgent"].clone();
    // Had the first row been built, it would have been refused for its tokens.
    request["state"] = "7".repeat(500).into();
    let message = server.ask(&request).error(422, "too_long");
    assert_contains(&message, "7 prompts");
    assert_contains(&message, "--max-rows");
}

#[test]
fn health_reports_the_limits_that_each_layout_enforces() {
    let same = |rule: Value| json!({"choice": rule, "noul": rule, "score": rule});
    let by_options = json!({"by_options": {"a": 2.0, "b": -0.4, "min": 0.6}});
    let by_questions =
        json!({"by_questions": {"max_questions": [1, 4, 16], "temperature": [1.046, 1.2, 0.9, 1.4]}});
    let decider = json!({"choice": 1.164, "noul": 1.624, "score": 1.124});
    let instruct = json!({"choice": 0.68, "noul": 0.56, "score": 1.96});
    let knowline = json!({"choice": 1.0, "noul": 1.0, "score": 0.6944});
    for (variant, layout, [tokens, questions, options], siblings, temperatures) in [
        ("decider", "decider", [36864, 64, 255], false, decider),
        ("decider-chat", "decider-chat", [36864, 64, 255], false, same(by_options)),
        ("instruct", "instruct", [8192, 64, 255], false, instruct),
        ("intern", "intern", [8192, 16, 62], true, same(json!(2.747760550703))),
        ("knowline", "knowline", [36864, 64, 255], true, knowline),
        ("d3-header", "d3", [32768, 64, 255], true, same(by_questions)),
        ("d3-prefix", "d3", [32768, 64, 255], false, same(json!(0.95))),
    ] {
        let checkpoint = Checkpoint::variant(variant);
        let server = checkpoint.serve().start();
        let health = server.get("/health").ok();
        let limits =
            ["max_tokens", "max_questions", "max_options"].map(|name| health["limits"][name].clone());
        assert_eq!(
            json!([health["layout"], limits, health["depends_on_siblings"], health["temperatures"]]),
            json!([layout, [tokens, questions, options], siblings, temperatures])
        );

        let criteria = Value::from_iter((0..=options).map(|option| (option.to_string(), Value::Null)));
        let wide = json!({"state": "", "questions": {"q": {"type": "choice", "criteria": criteria}}});
        server.ask(&wide).error_saying(422, "invalid_request", &format!("{options} options per choice"));
        let noul = &example()["questions"]["urgent"];
        let many = Value::from_iter((0..=questions).map(|question| (question.to_string(), noul.clone())));
        let message = server.ask(&json!({"state": "", "questions": many})).error(422, "invalid_request");
        assert_contains(&message, &format!("questions: has {}", questions + 1));

        let urgent = |request: &Value| server.ask(request).ok()["answers"]["urgent"].clone();
        let mut beside = example();
        beside["questions"]["long"] = json!({"type": "noul", "instructions": "7".repeat(3000)});
        assert_eq!(urgent(&example()) != urgent(&beside), siblings, "{variant}");
    }
}

#[test]
fn max_tokens_cannot_pass_the_smaller_of_d3s_own_lengths() {
    let checkpoint = Checkpoint::fixture("d3").with("decision_config.json", json!({"max_length": 900}));
    assert_eq!(checkpoint.serve().start().get("/health").ok()["limits"]["max_tokens"], 900);
    assert_contains(&checkpoint.serve().flags("--max-tokens 901").fail(), "900");
}
