//! A hub that errs, limits requests, hangs or refuses a token, with a cold cache and a warm one.

use std::fs;
use std::process::Command;

use crate::assert_says;
use crate::harness::{assert_contains, example, printed};
use crate::mock_hub::{COMMIT, Fault, MockHub};

const CALLS: [&str; 4] = ["/revision/", "/tree/", "/config.json", "/model.safetensors"];
/// Each with what a start that has nothing cached then says.
const STATUSES: [(Option<&str>, &str); 9] = [
    (Some("200 OK"), "check"),
    (Some("401 Unauthorized"), "HF_TOKEN"),
    (Some("403 Forbidden"), "refused access"),
    (Some("404 Not Found"), "not found"),
    (Some("429 Too Many Requests\r\nretry-after: 86400"), "86400 s"),
    (Some("500 Internal Server Error"), "answered 500"),
    (Some("502 Bad Gateway"), "answered 502"),
    (Some("503 Service Unavailable"), "answered 503"),
    (None, "timed out"),
];
const CHECK: &str = "check --model acme/tiny";
const LATER_COMMIT: &str = "fedcba9876543210fedcba9876543210fedcba98";

/// Gives whether it succeeded, and what it printed.
fn outcome(command: &mut Command) -> (bool, String) {
    let output =
        command.env("HF_HUB_ETAG_TIMEOUT", "1").env("HF_HUB_DOWNLOAD_TIMEOUT", "1").output().unwrap();
    (output.status.success(), printed(&output))
}

/// Runs `test` for every status at every call. Most of its time is waiting, so the statuses go side by side.
fn for_each_fault(test: impl Fn(Fault, &str) + Sync) {
    std::thread::scope(|scope| {
        for (status, cause) in STATUSES {
            let test = &test;
            scope.spawn(move || CALLS.map(|call| test(Fault { call, status, times: usize::MAX }, cause)));
        }
    });
}

#[test]
fn with_a_cold_cache_every_fault_is_named_and_leaves_nothing_in_the_way() {
    for_each_fault(|fault, cause| {
        let hub = MockHub::serving("decider");
        hub.state().fault = Some(fault);
        let (started, log) = outcome(&mut hub.command(CHECK));
        assert!(!started && log.contains(cause) && !log.contains("panicked"), "{fault:?}: {log}");
        hub.state().fault = None;
        let mended = hub.run(CHECK);
        assert!(mended.status.success(), "{fault:?}: {}", printed(&mended));
    });
}

#[test]
fn with_a_warm_cache_every_fault_ends_in_the_cached_commit_and_a_warning() {
    for_each_fault(|fault, _| {
        let hub = MockHub::serving("decider");
        assert!(hub.run(CHECK).status.success());
        // Files are asked for only if `main` has moved and they have changed.
        hub.state().commit = LATER_COMMIT;
        for (_, bytes) in &mut hub.state().files {
            bytes.push(b' ');
        }
        hub.state().fault = Some(fault);
        let (started, log) = outcome(&mut hub.command(CHECK));
        let warns = log.contains(&format!("the cached copy of acme/tiny at {COMMIT} is used, because"));
        assert!(started && warns && log.contains("tiny@0123456789ab"), "{fault:?}: {log}");
        assert_eq!(fs::read_to_string(hub.cached("refs/main")).unwrap(), COMMIT);
    });
}

#[test]
fn a_hub_that_hangs_for_longer_than_the_stall_timeout_does_not_fail_a_cached_start() {
    let hub = MockHub::serving("decider");
    hub.launch("acme/tiny").start();
    hub.state().fault = Some(Fault { call: "/revision/", status: None, times: 1 });
    let server = hub.launch("acme/tiny").flags("--stall-timeout 2s").env("HF_HUB_ETAG_TIMEOUT", "3").start();
    server.ask(&example()).ok();
    assert_eq!(server.status()["restarts"], 0);
}

#[test]
fn a_pinned_commit_that_is_cached_asks_the_hub_nothing() {
    let hub = MockHub::serving("decider");
    hub.launch("acme/tiny").start();
    hub.state().requests.clear();
    assert!(!hub.launch(&format!("acme/tiny@{COMMIT}")).start().log().contains("WARN"));
    assert_eq!(hub.state().requests, []);
}

#[test]
fn a_first_download_waits_as_long_as_the_hub_asks_and_is_no_stall() {
    for (call, status) in [
        ("/tree/", "429 Too Many Requests\r\nratelimit: \"api\";r=0;t=3"),
        ("/model.safetensors", "429 Too Many Requests\r\nretry-after: 3"),
    ] {
        let hub = MockHub::serving("decider");
        hub.state().fault = Some(Fault { call, status: Some(status), times: 1 });
        let pulled = hub.run("pull acme/tiny --stall-timeout 2s");
        assert!(pulled.status.success(), "{}", printed(&pulled));
        assert_contains(&printed(&pulled), "waiting 3 s");
    }
}

#[test]
fn an_expired_token_is_left_out_for_a_public_repository_and_named_for_a_gated_one() {
    let hub = MockHub::serving("decider");
    hub.state().expired = Some("hf_old");
    let file = hub.home().join("elsewhere");
    fs::write(&file, "hf_old\n").unwrap();
    let refusal = format!("refused the token in {}", file.display());

    hub.state().gate = Some("hf_new");
    assert_says(&hub.launch("acme/tiny").env("HF_TOKEN_PATH", &file).fail(), &refusal, "expired");
    hub.state().gate = None;
    let log = hub.launch("acme/tiny").env("HF_TOKEN_PATH", &file).start().log();
    assert_says(&log, &refusal, "without it");
    assert!(!log.contains("hf_old"));
}

#[test]
fn a_first_start_tries_again_after_a_passing_fault_of_the_api() {
    for call in ["/revision/", "/tree/"] {
        for status in ["500 Internal Server Error", "502 Bad Gateway", "504 Gateway Timeout"] {
            let hub = MockHub::serving("decider");
            hub.state().fault = Some(Fault { call, status: Some(status), times: 2 });
            let output = hub.run(CHECK);
            assert!(output.status.success(), "{status} at {call}: {}", printed(&output));
            assert_eq!(hub.state().fault.unwrap().times, 0);
        }
    }
}

#[test]
fn a_start_whose_cached_copy_is_not_whole_tries_again_too() {
    let hub = MockHub::serving("decider");
    assert!(hub.run(CHECK).status.success());
    fs::remove_file(hub.cached(&format!("snapshots/{COMMIT}/decider_config.json"))).unwrap();
    hub.state().fault = Some(Fault { call: "/revision/", status: Some("502 Bad Gateway"), times: 2 });
    assert_contains(&printed(&hub.run(CHECK)), "layout    decider");
}

#[test]
fn a_hub_that_redirects_for_ever_is_given_up() {
    let hub = MockHub::serving("decider");
    hub.state().redirects = vec![("/api", "/api".into())];
    assert_says(&printed(&hub.run(CHECK)), "redirects more than", "HF_ENDPOINT");
}

#[test]
fn a_small_file_that_changed_on_the_way_is_not_kept() {
    let hub = MockHub::serving("decider");
    hub.state().garbles = Some("decider_config.json");
    assert_says(&hub.launch("acme/tiny").fail(), "git hash", "decider_config.json");
    assert!(!hub.cached(&format!("snapshots/{COMMIT}/decider_config.json")).exists());
}
