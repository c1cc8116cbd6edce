//! Every layout on every request of reference/: 2 to 255 options, control tokens in every field, chats.

use serde_json::json;

use crate::cases::{
    Checkpoint, FORM_LAYOUTS, LAYOUTS, assert_close, cases, normalised, numbers, probabilities,
};
use crate::harness::{Call, Server, example};

/// In a log-probability. The expected values have five digits.
const TOLERANCE: f64 = 3e-4;

fn check_server(server: &Server, variant: &str) {
    for case in cases(variant) {
        let reply = server.post("/v1/systemone", case.body);
        let Some(expected) = case.expected else {
            // Laya's makers cut what is too long, which the record counts as a refusal.
            let is_too_long = variant == "laya" && reply.text.contains("max_tokens_exceeded");
            reply.error(422, if is_too_long { "too_long" } else { "invalid_request" });
            continue;
        };
        let reply = reply.ok();
        assert_eq!(reply["usage"]["input_tokens"], expected.input_tokens, "{}", case.origin);
        let actual = probabilities(&reply);
        assert_close(&actual.concat(), &expected.probabilities.concat(), TOLERANCE, &case.origin);
        assert!(actual.iter().all(|p| (p.iter().sum::<f64>() - 1.0).abs() < 1e-12), "{}", case.origin);
        for (name, answer) in reply["answers"].as_object().unwrap() {
            let fit = answer.get("level_fit").map(numbers).unwrap_or_default();
            assert_close(&fit, expected.level_fit.get(name).unwrap_or(&vec![]), TOLERANCE, &case.origin);
        }
    }
    assert_eq!(server.status()["restarts"], 0);
}

fn check(variants: &[&str]) {
    for variant in variants {
        check_server(&Checkpoint::variant(variant).serve().start(), variant);
    }
}

#[test]
fn decider_answers_as_its_own_code_does() {
    check(&["decider"]);
}

#[test]
fn deciders_chat_form_answers_as_its_own_code_does_on_qwen_and_gemma() {
    check(&["decider-chat", "decider-chat-gemma", "decider-chat-unified"]);
}

#[test]
fn the_layout_flag_reads_a_stock_model_as_deciders_own_code_would() {
    check_server(&Server::real("llama3").flags("--layout decider-chat").start(), "decider-chat-llama");
}

#[test]
fn stock_chat_models_answer_as_transformers_does() {
    check(&["instruct", "instruct-qwen", "instruct-llama3", "instruct-qwen2", "instruct-smollm3"]);
}

#[test]
fn intern_decision_answers_as_its_own_code_does() {
    check(&["intern"]);
}

#[test]
fn knowline_answers_as_the_references_do_in_three_templates() {
    check(&["knowline", "knowline-qwen", "knowline-alternating"]);
}

#[test]
fn older_knowlines_are_read_once_and_a_launcher_s_flag_adds_the_header() {
    check(&["knowline-older", "knowline-header"]);
}

#[test]
fn d3_answers_as_transformers_does_in_every_attention_mode() {
    check(&["d3-header", "d3-prefix", "d3-noncausal", "d3-causal"]);
}

#[test]
fn laya_answers_as_its_own_code_does() {
    check(&["laya"]);
}

#[test]
fn kev_answers_as_its_own_code_does_with_an_adapter_and_with_whole_weights() {
    check(&["kev", "kev-full"]);
}

#[test]
fn clef_answers_as_its_own_code_does() {
    check(&["clef"]);
}

#[test]
fn a_bf16_readout_moves_d3s_answer_by_its_rounding_alone() {
    let answer = |dtype| {
        let checkpoint =
            Checkpoint::fixture("d3").with("decision_config.json", json!({"readout_dtype": dtype}));
        probabilities(&checkpoint.serve().start().ask(&example()).ok()).concat()
    };
    let (rounded, exact) = (answer("bfloat16"), answer("float32"));
    assert_ne!(rounded, exact);
    assert_close(&rounded, &exact, 3e-2, "bfloat16");
}

#[test]
fn the_temperature_flag_replaces_the_checkpoints_for_its_type_alone() {
    let expected = cases("decider").swap_remove(1).expected.unwrap().probabilities;
    let server = Server::real("decider").flags("--temperature noul=3.248").start();
    let actual = probabilities(&server.ask(&example()).ok());
    // The checkpoint's own is half of that.
    let flatter = normalised(expected[1].iter().map(|p| p.sqrt()));
    assert_close(&actual.concat(), &[&expected[0][..], &flatter, &expected[2]].concat(), TOLERANCE, "noul");
    assert_eq!(
        server.get("/health").ok()["temperatures"],
        json!({"choice": 1.164, "noul": 3.248, "score": 1.124})
    );
}

#[test]
fn an_answer_has_the_same_bits_alone_in_a_crowd_and_after_a_restart() {
    for variant in LAYOUTS.into_iter().chain(FORM_LAYOUTS) {
        let checkpoint = Checkpoint::variant(variant);
        let server = checkpoint.serve().start();
        let answered = cases(variant).into_iter().filter(|case| case.expected.is_some());
        let calls: Vec<_> = answered.take(11).map(|case| Call::post("/v1/systemone", case.body)).collect();
        let alone = || calls.iter().map(|call| server.call(call).ok()).collect::<Vec<_>>();
        let first = alone();
        let crowd: Vec<_> = calls.iter().map(|call| server.begin(call)).collect();
        let crowded: Vec<_> = crowd.into_iter().map(|mut connection| connection.reply().ok()).collect();
        assert_eq!(crowded, first, "{variant}");
        assert!(server.run("restart").status.success());
        assert_eq!(alone(), first, "{variant}");
    }
}
