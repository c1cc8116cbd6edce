//! `gavel check` agrees with the start that it stands for.

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::Path;
use std::process::Output;

use serde_json::{Value, json};

use crate::harness::{Server, assert_contains, changed_fixture, fixture, gavel, printed};
use crate::{copy_of, flip_a_bit, sha256};

const WEIGHTS: &str = "model.safetensors";

fn check(model: &Path, flags: &str) -> Output {
    gavel().arg("check").arg("--model").arg(model).args(flags.split_whitespace()).output().unwrap()
}

#[track_caller]
fn findings(model: &Path, flags: &str) -> Value {
    let output = check(model, &format!("--json {flags}"));
    assert!(output.status.success(), "{}", printed(&output));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// The message that a command ends with.
fn last_error(stderr: &str) -> &str {
    stderr.split_once("error: ").unwrap_or_else(|| panic!("no error in: {stderr}")).1
}

#[track_caller]
fn assert_fails_as_a_start_does(model: &Path, flags: &str, cause: &str) {
    let output = check(model, flags);
    assert_eq!(output.status.code(), Some(1), "{}", printed(&output));
    assert!(output.stdout.is_empty());
    let message = printed(&output);
    assert_contains(&message, cause);
    assert_eq!(last_error(&message), last_error(&Server::real(model).flags(flags).fail()));
}

#[test]
fn it_finds_the_layout_and_the_limits_that_the_server_then_has() {
    for checkpoint in ["decider", "llama", "d3", "laya", "kev", "clef"] {
        let flags = "--max-tokens 512 --max-rows 7";
        let found = findings(&fixture(checkpoint), flags);
        let health = Server::real(checkpoint).flags(flags).start().get("/health").ok();
        for field in ["layout", "limits", "device"] {
            assert_eq!(found[field], health[field], "{field}");
        }
        assert_eq!(found["family"], health["parts"][0]["architecture"]);
        let text = printed(&check(&fixture(checkpoint), flags));
        assert_contains(&text, &format!("layout    {}", health["layout"].as_str().unwrap()));
        assert_contains(&text, "512 tokens a prompt, 7 prompts");
    }
}

#[test]
fn what_it_needs_is_the_sum_of_its_plan_and_a_cap_that_a_start_accepts() {
    let model = fixture("decider");
    let found = findings(&model, "--max-tokens 2048");
    let needs = found["needs_bytes"].as_u64().unwrap();
    let shares = ["program", "weights", "pass", "largest_job", "planning", "scratch"];
    assert_eq!(shares.iter().map(|share| found["memory"][share].as_u64().unwrap()).sum::<u64>(), needs);

    // The program's own share varies a little from run to run.
    let enough = needs + (1 << 20);
    Server::real(&model).flags(&format!("--max-tokens 2048 --memory-cap {enough}")).start();
    let short = needs - (1 << 20);
    let flags = format!("--max-tokens 2048 --memory-cap {short}");
    for message in [printed(&check(&model, &flags)), Server::real(&model).flags(&flags).fail()] {
        assert_contains(last_error(&message), "raise the cap or lower --max-tokens");
    }
}

#[test]
fn it_fails_with_the_starts_own_message() {
    let model = fixture("decider");
    assert_fails_as_a_start_does(Path::new("/no/such/model"), "", "no such folder");
    assert_fails_as_a_start_does(&model, "--layout nonesuch", "no layout `nonesuch`");
    assert_fails_as_a_start_does(&model, "--max-tokens 262145", "--max-tokens");
    assert_fails_as_a_start_does(&model, "--host 0.0.0.0", "--no-auth");
    assert_fails_as_a_start_does(&model, "--api-key-file /no/such/keys", "--api-key-file");
    assert_fails_as_a_start_does(&model, "--backend /bin/true", "may not be gavel-backend");
    assert_fails_as_a_start_does(&model, "--device cuda --precision int8", "int8");
}

#[test]
fn it_checks_the_shapes_of_the_tensors() {
    let folder = changed_fixture("decider", "config.json", json!({"intermediate_size": 7}));
    let output = check(folder.path(), "");
    assert_eq!(output.status.code(), Some(1));
    assert_contains(&printed(&output), "config.json implies");
}

#[test]
fn it_verifies_the_weights_that_have_a_published_hash() {
    let folder = copy_of("decider");
    let weights = folder.path().join(WEIGHTS);
    let sums = format!("{}  {WEIGHTS}\n", sha256(&fs::read(&weights).unwrap()));
    fs::write(folder.path().join("SHA256SUMS"), sums).unwrap();
    let served = Server::real(folder.path()).start().get("/health").ok();
    assert_eq!(findings(folder.path(), "")["model"], served["model"]);
    flip_a_bit(&weights);
    assert_fails_as_a_start_does(folder.path(), "", "does not match its SHA-256");
}

#[test]
fn it_opens_no_port_and_reads_no_other_weights() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let folder = copy_of("decider");
    // The hole takes no disk, and reading it would take longer than any test may.
    File::options().write(true).open(folder.path().join(WEIGHTS)).unwrap().set_len(1 << 40).unwrap();
    let found = findings(folder.path(), &format!("--port {}", taken.local_addr().unwrap().port()));
    assert_eq!(found["model"], folder.path().file_name().unwrap().to_str().unwrap());
}

#[test]
fn any_build_plans_for_a_card_by_its_cap() {
    let model = fixture("decider");
    let found = findings(&model, "--device cuda --memory-cap 80GiB");
    assert_eq!(found["device"], "cuda:0");
    assert_eq!(found["memory"]["cap"], 80_u64 << 30);
    assert_eq!(found["memory"]["free"], Value::Null);
    assert_eq!(found["memory"]["planning"], 0);
    let output = check(&model, "--device cuda --memory-cap 1MiB");
    assert_eq!(output.status.code(), Some(1));
    assert_contains(&printed(&output), "raise the cap");
}
