//! Under any cap that the start accepts, no request ends the backend.

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use serde_json::{Value, json};

use crate::changed_fixture;
use crate::harness::{Call, Reply, Server, about, example, fixture, under_smallest_cap};

fn ask_at_once(server: &Server, requests: &[Value]) -> Vec<Reply> {
    let callers: Vec<_> = requests.iter().map(|request| server.begin(&Call::ask(request))).collect();
    callers.into_iter().map(|mut caller| caller.reply()).collect()
}

fn choices(state: Value, questions: usize, options: usize, orderings: usize) -> Value {
    let criteria = Value::from_iter((0..options).map(|option| (option.to_string(), Value::Null)));
    let question =
        |number| json!({"type": "choice", "instructions": format!("{number}?"), "criteria": criteria});
    let questions = Value::from_iter((0..questions).map(|number| (format!("q{number}"), question(number))));
    json!({"state": state, "questions": questions, "orderings": orderings})
}

/// Within the front's limits, and as costly as it can be to parse, to spell or to tokenize.
fn hostile_state(rng: &mut TestRng) -> Value {
    let size: usize = [3_000, 20_000, 120_000][rng.random_range(0..3)];
    let nested = |inner| (0..60).fold(inner, |inner, _| json!([inner]));
    match rng.random_range(0..10) {
        0 => json!(vec![json!({}); size / 3]),
        1 => json!(vec![0; size / 2]),
        2 => nested(json!(vec![0; size / 2])),
        3 => nested(json!("a\n".repeat(size / 3))),
        4 => json!("7".repeat(size)),
        5 => json!(" ".repeat(size)),
        6 => json!("😀\u{301}".repeat(size / 2)),
        7 => json!("<|".repeat(size / 2)),
        8 => json!(vec![json!({"role": "user", "content": "a"}); size / 30]),
        _ => json!(String::from_iter((0..size).map(|at| if at % 200 == 0 {
            ' '
        } else {
            rng.random_range('a'..='z')
        }))),
    }
}

fn valid_request(rng: &mut TestRng) -> Value {
    let state =
        json!(format!("Parcel {} ", rng.random::<u32>()) + &"is late. ".repeat(rng.random_range(0..60)));
    choices(state, rng.random_range(1..4), rng.random_range(2..20), rng.random_range(1..4))
}

#[test]
fn a_state_of_42000_empty_objects_is_refused_under_the_smallest_cap() {
    let server = under_smallest_cap(&fixture("decider"), "--max-tokens 2048", 0);
    server.ask(&about(vec![json!({}); 42_000])).error_saying(422, "too_long", "maximum context length");
    server.ask(&example()).ok();
    server.wait_for_recovery(&[]);
}

#[test]
fn sixteen_requests_of_a_thousand_whole_blocks_each_wait_under_the_smallest_cap() {
    let settings = json!({"attention_mode": "noncausal_full_attention", "prompt_layout": null});
    let model = changed_fixture("d3", "decision_config.json", settings);
    let server = under_smallest_cap(model.path(), "--max-tokens 2048 --request-timeout 24h", 0);
    let large = |number| Call::ask(&choices(json!(format!("{number} {}", "7".repeat(1600))), 64, 8, 16));
    let callers: Vec<_> = (0..16).map(|number| server.begin(&large(number))).collect();
    // Each is two million tokens, so the test sees only that all of them wait while the work goes on.
    server.wait_for_status("all to be admitted", |status| {
        status["queue"]["waiting"].as_u64().unwrap() + status["queue"]["running"].as_u64().unwrap() == 16
    });
    crate::harness::wait_until("many passes", || crate::passes(&server) > 300);
    assert_eq!(server.status()["requests"]["total"], 0);
    drop(callers);
    server.ask(&example()).ok();
    server.wait_for_recovery(&[]);
}

#[test]
fn seeded_hostile_and_valid_requests_kill_nothing_under_any_cap_that_is_accepted() {
    let mut rng = TestRng::from_seed(RngAlgorithm::ChaCha, &[10; 32]);
    for model in ["decider", "decider-chat", "llama", "intern", "knowline", "d3", "kev"] {
        for extra in [0, rng.random_range(1 << 20..200 << 20)] {
            let server = under_smallest_cap(&fixture(model), "--max-tokens 4096", extra);
            let mut requests = Vec::new();
            for _ in 0..12 {
                requests.push(valid_request(&mut rng));
                requests.push(choices(hostile_state(&mut rng), 1, 2, 1));
            }
            for (number, reply) in ask_at_once(&server, &requests).into_iter().enumerate() {
                let allowed: &[u16] = if number % 2 == 0 { &[200] } else { &[200, 422] };
                assert!(
                    allowed.contains(&reply.status),
                    "{model} with {extra} to spare, {number}: {}",
                    reply.text
                );
            }
            server.wait_for_recovery(&[]);
        }
    }
}
