//! Under any cap or limit that the start accepts, no request ends the backend.

use std::process::{Command, Output};

use bytesize::ByteSize;
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use serde_json::{Value, json};

use crate::changed_fixture;
use crate::harness::{
    Call, Launch, Reply, Server, about, assert_contains, example, fixture, printed, under_smallest_cap,
};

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
            assert_survives_a_mix(&server, &mut rng, &format!("{model} with {extra} to spare"));
        }
    }
}

fn assert_survives_a_mix(server: &Server, rng: &mut TestRng, case: &str) {
    let mut requests = Vec::new();
    for _ in 0..12 {
        requests.push(valid_request(rng));
        requests.push(choices(hostile_state(rng), 1, 2, 1));
    }
    for (number, reply) in ask_at_once(server, &requests).into_iter().enumerate() {
        let allowed: &[u16] = if number % 2 == 0 { &[200] } else { &[200, 422] };
        assert!(allowed.contains(&reply.status), "{case}, {number}: {}", reply.text);
    }
    server.wait_for_recovery(&[]);
}

/// Threads take memory, so their number is the same on every machine.
const TWO_THREADS: &str = "--threads 2";
/// Enough for the programs to run, and less than any plan needs.
const TOO_LITTLE_DATA: &str = "prlimit --data=60000000";

fn launch_under(wrapper: &str, model: &str) -> Launch {
    Server::real(model).flags(TWO_THREADS).env("TOKIO_WORKER_THREADS", "2").under(wrapper)
}

/// Runs `gavel check` on the `decider` fixture, through `wrapper`.
fn check_under(wrapper: &str, flags: &str) -> Output {
    let mut words = wrapper.split_whitespace();
    let mut command = Command::new(words.next().unwrap());
    // The developer's own `GAVEL_` variables must not reach it.
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
    command
        .args(words)
        .args([env!("CARGO_BIN_EXE_gavel"), "check", "--json", "--model"])
        .arg(fixture("decider"));
    command.args(TWO_THREADS.split(' ')).args(flags.split_whitespace()).output().unwrap()
}

fn findings_under(wrapper: &str, flags: &str) -> Value {
    let output = check_under(wrapper, flags);
    assert!(output.status.success(), "{}", printed(&output));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// Reads how much a refusal says is needed.
fn needed_in(refusal: &str) -> u64 {
    let size =
        refusal.split_once(" needs ").and_then(|(_, rest)| rest.split(',').next()?.parse::<ByteSize>().ok());
    size.expect(refusal).as_u64()
}

#[test]
fn a_limit_that_nothing_fits_in_is_named_by_the_check_and_by_the_start() {
    for (wrapper, name) in [(TOO_LITTLE_DATA, "RLIMIT_DATA"), ("prlimit --fsize=20000", "RLIMIT_FSIZE")] {
        let checked = check_under(wrapper, "");
        assert_eq!(checked.status.code(), Some(1));
        for message in [printed(&checked), launch_under(wrapper, "decider").fail()] {
            assert_contains(&message, name);
            assert!(!message.contains("--memory-cap"), "{message}");
        }
    }
}

#[test]
fn a_plan_larger_than_the_free_memory_is_refused() {
    let model = changed_fixture("llama", "config.json", json!({"max_position_embeddings": 1 << 30}));
    // The plain ops take tens of terabytes for so long a prompt.
    let log = Server::real(model.path()).flags("--max-tokens 1000000000 --plain-ops").fail();
    assert!(log.contains("of free memory, but") || log.contains("cgroup's memory limit"), "{log}");
    assert!(!log.contains("--memory-cap"), "{log}");
}

#[test]
fn defaults_shrink_to_a_limit_and_a_given_max_tokens_does_not() {
    let roomy = findings_under("env", "");
    let default = roomy["limits"]["max_tokens"].as_u64().unwrap();
    let given = format!("--max-tokens {default}");
    let needed = needed_in(&printed(&check_under(TOO_LITTLE_DATA, &given)));
    let limit = needed - roomy["memory"]["largest_job"].as_u64().unwrap() / 4;
    let wrapper = format!("prlimit --data={limit}");

    assert_contains(&printed(&check_under(&wrapper, &given)), "raise that limit or lower --max-tokens");
    let shrunk = findings_under(&wrapper, "");
    assert!(shrunk["limits"]["max_tokens"].as_u64().unwrap() < default, "{shrunk}");
    assert!(shrunk["memory"]["prefix_cache"].as_u64().unwrap() < limit / 2, "{shrunk}");

    let server = launch_under(&wrapper, "decider").start();
    assert_contains(&server.log(), "so the default of --max-tokens is");
    let tokens = server.get("/health").ok()["limits"]["max_tokens"].as_u64().unwrap();
    server.ask(&about("7".repeat(tokens as usize))).error(422, "too_long");
    server.ask(&example()).ok();
}

#[test]
fn under_a_limit_on_data_or_addresses_a_filling_cache_and_hostile_requests_kill_nothing() {
    let mut rng = TestRng::from_seed(RngAlgorithm::ChaCha, &[22; 32]);
    for limit in ["--data=85000000", "--as=250000000"] {
        let limited = format!("exec prlimit {limit} '{}'", env!("CARGO_BIN_EXE_gavel-backend"));
        let server = Server::real("llama")
            .flags(TWO_THREADS)
            .flags("--max-tokens 2048")
            .backend_script(&limited)
            .start();
        // Together these states' keys and values take 115 MB, which is more than either limit leaves.
        for number in 0..400 {
            server.ask(&choices(json!(format!("{number} {}", "7".repeat(1000))), 1, 2, 1)).ok();
        }
        assert_survives_a_mix(&server, &mut rng, limit);
    }
}

#[test]
fn the_advice_after_a_failed_allocation_names_the_limit_that_is_set() {
    for (wrapper, flags, name) in
        [("prlimit --data=1000000000", "", "RLIMIT_DATA"), ("env", "--memory-cap 1GiB", "--memory-cap")]
    {
        let server = launch_under(wrapper, "decider").flags(flags).start();
        // No plan can foresee a limit that is lowered under a running backend.
        let lowered = Command::new("prlimit")
            .args(["--data=1000000", "--pid", &server.backend_pid().to_string()])
            .status();
        assert!(lowered.unwrap().success());
        assert!(server.ask(&about("7".repeat(30_000))).status >= 500);
        let incident = server.wait_for_recovery(&["oom"]);
        let advice = incident["message"].as_str().unwrap();
        for limit in ["RLIMIT_DATA", "--memory-cap"] {
            assert_eq!(advice.contains(limit), limit == name, "{advice}");
        }
    }
}
