use nix::sys::signal::Signal;

use crate::harness::{Server, assert_contains, example, printed, process};
use crate::mock_hub::{COMMIT, MockHub};
use crate::{assert_says, flip_a_bit};

const MODEL: &str = "acme/tiny";

fn weights(hub: &MockHub) -> std::path::PathBuf {
    hub.cached(&format!("snapshots/{COMMIT}/model.safetensors"))
}

/// Files asked for since the last call, each with its first byte.
fn downloads(hub: &MockHub) -> Vec<(String, usize)> {
    let requests =
        std::mem::take(&mut hub.state().requests).into_iter().filter(|(path, _)| path.contains("/resolve/"));
    requests.map(|(path, first)| (path.rsplit('/').next().unwrap().into(), first)).collect()
}

#[test]
fn only_the_needed_files_are_downloaded_and_only_once() {
    let hub = MockHub::serving("decider");
    hub.state().files.push(("pytorch_model.bin".into(), vec![0; 10]));
    let answer = hub.launch(MODEL).start().ask(&example()).ok();
    assert_eq!(answer["model"], "tiny@0123456789ab");
    assert_eq!(answer["answers"], Server::real("decider").start().ask(&example()).ok()["answers"]);
    let names: Vec<_> = downloads(&hub).into_iter().map(|(name, _)| name).collect();
    assert_eq!(names.last().unwrap(), "model.safetensors");
    assert!(!names.iter().any(|name| name == "pytorch_model.bin" || name == "logits.json"), "{names:?}");
    assert_eq!(std::fs::read_to_string(hub.cached("refs/main")).unwrap(), COMMIT);

    hub.launch(&format!("{MODEL}@{COMMIT}")).start();
    assert_eq!(downloads(&hub), []);
}

#[test]
fn a_respawn_and_an_offline_start_ask_the_hub_nothing() {
    let hub = MockHub::serving("decider");
    let server = hub.launch(MODEL).start();
    hub.state().requests.clear();
    process::signal(server.backend_pid(), Signal::SIGKILL);
    server.wait_for_recovery(&["crash"]);
    let offline = hub.launch(MODEL).env("HF_HUB_OFFLINE", "1").start();
    assert_eq!(offline.ask(&example()).ok(), server.ask(&example()).ok());
    assert_eq!(hub.state().requests, []);
}

#[test]
fn an_interrupted_download_is_never_served_and_resumes() {
    let hub = MockHub::serving("decider");
    let length = hub.state().files.iter().find(|(name, _)| name == "model.safetensors").unwrap().1.len();
    hub.state().cut_at = Some(length - 1000);
    assert_says(&hub.launch(MODEL).fail(), "model.safetensors could not be downloaded", "check the network");
    assert!(!weights(&hub).exists());

    downloads(&hub);
    hub.state().cut_at = None;
    hub.launch(MODEL).start().ask(&example()).ok();
    assert_eq!(downloads(&hub), [("model.safetensors".into(), length - 1000)]);
}

#[test]
fn weights_are_checked_as_they_arrive_and_in_the_cache() {
    let hub = MockHub::serving("decider");
    hub.state().garbles = Some("model.safetensors");
    assert_says(&hub.launch(MODEL).fail(), "SHA-256", "start again");
    assert!(!weights(&hub).exists());

    hub.state().garbles = None;
    hub.launch(MODEL).start();
    flip_a_bit(&weights(&hub));
    assert_says(&hub.launch(MODEL).fail(), "does not match the hub's SHA-256", "delete");
    std::fs::remove_file(weights(&hub).canonicalize().unwrap()).unwrap();
    hub.launch(MODEL).start().ask(&example()).ok();
}

#[test]
fn a_gated_repository_asks_for_a_token_and_takes_one() {
    let hub = MockHub::serving("decider");
    hub.state().gate = Some("hf_secret");
    assert_says(&hub.launch(MODEL).fail(), "is gated", "HF_TOKEN");
    let server = hub.launch(MODEL).env("HF_TOKEN", "hf_secret").start();
    assert!(!server.log().contains("hf_secret"));
}

#[test]
fn what_the_hub_does_not_have_is_explained() {
    let hub = MockHub::serving("decider");
    assert_says(&hub.launch("acme/absent").fail(), "spelling", "HF_TOKEN");
    assert_says(&hub.launch("acme/tiny@v9").fail(), "no revision", "v9");
    assert_says(&hub.launch(MODEL).env("HF_HUB_OFFLINE", "1").fail(), "not in the cache", "HF_HUB_OFFLINE");
    hub.state().files.retain(|(name, _)| name != "model.safetensors");
    assert_says(&hub.launch(MODEL).fail(), "has no model.safetensors", "as safetensors");
}

#[test]
fn an_unsupported_model_is_refused_before_its_weights_are_downloaded() {
    let hub = MockHub::serving("decider");
    hub.state().files.iter_mut().find(|(name, _)| name == "config.json").unwrap().1 =
        br#"{"model_type":"t5"}"#.into();
    assert_says(&hub.launch(MODEL).fail(), "`t5` is not supported", "llama");
    assert!(downloads(&hub).iter().all(|(name, _)| name != "model.safetensors"));
}

#[test]
fn an_unreachable_hub_stops_a_first_start_but_not_a_later_one() {
    let hub = MockHub::serving("decider");
    hub.state().down = true;
    assert_says(&hub.launch(MODEL).fail(), "cannot be reached", "give --model a folder");
    hub.state().down = false;
    hub.launch(MODEL).start();
    hub.state().down = true;
    hub.launch(MODEL).start().ask(&example()).ok();
}

#[test]
fn a_pull_needs_no_server_and_leaves_nothing_for_a_start_to_download() {
    let hub = MockHub::serving("decider");
    let pulled = hub.run("pull acme/tiny");
    assert!(pulled.status.success(), "{}", printed(&pulled));
    let folder = hub.cached(&format!("snapshots/{COMMIT}"));
    assert_contains(&printed(&pulled), &format!("tiny@0123456789ab is in {}\n", folder.display()));

    hub.state().requests.clear();
    hub.launch(MODEL).env("HF_HUB_OFFLINE", "1").start().ask(&example()).ok();
    assert!(hub.run("pull acme/tiny").status.success());
    assert_eq!(downloads(&hub), []);
}

#[test]
fn a_pull_fails_on_a_wrong_name_and_on_weights_that_are_damaged_on_the_way_or_in_the_cache() {
    let hub = MockHub::serving("decider");
    let failure = |args| {
        let output = hub.run(args);
        assert_eq!(output.status.code(), Some(1), "{}", printed(&output));
        printed(&output)
    };
    assert_says(&failure("pull acme/tiyn"), "spelling", "HF_TOKEN");
    hub.state().garbles = Some("model.safetensors");
    assert_says(&failure("pull acme/tiny"), "SHA-256", "again");
    hub.state().garbles = None;
    assert!(hub.run("pull acme/tiny").status.success());
    flip_a_bit(&weights(&hub));
    assert_says(&failure("pull acme/tiny"), "does not match the hub's SHA-256", "delete");
}

#[test]
fn a_check_downloads_the_model_and_names_its_revision() {
    let hub = MockHub::serving("decider");
    assert_contains(&printed(&hub.run("check --model acme/tiny")), "model     tiny@0123456789ab\n");
    assert!(weights(&hub).exists());
}
