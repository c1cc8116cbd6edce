//! Fitted files that are wrong, damaged or replaced.

use gavel_protocol::fitted::Fitted;
use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::{Server, assert_contains, changed_fixture, fixture, gavel, printed, process};
use crate::{asking, stored, stored_path, team, team_answer, with_file};

/// The stored head for `decider`, made sure of its last option.
fn sure_of_trade() -> String {
    let mut fitted = Fitted::parse(&stored("decider")).unwrap();
    fitted.heads[0].biases = [0.0, 0.0, 0.0, 0.0, 0.0, 50.0].into_iter().collect();
    fitted.to_json()
}

fn kill_and_await_respawn(server: &Server) {
    let pid = server.backend_pid();
    process::signal(pid, Signal::SIGKILL);
    server.wait_for_status("a respawn", |status| {
        status["backend"]["state"] == "ready" && status["backend"]["pid"] != pid
    });
}

#[test]
fn a_start_refuses_a_wrong_file_and_says_why() {
    let good = stored("decider");
    let mut misshapen = Fitted::parse(&good).unwrap();
    misshapen.heads[0].weights = [1.0].into_iter().collect();
    for (text, cause) in [
        (stored("llama"), "made for other weights, those of llama@"),
        (good[..good.len() / 2].into(), "damaged"),
        (good.replace("billing", "bulling"), "do not match its SHA-256"),
        (good.replace("\"version\": 1", "\"version\": 3"), "format version 3"),
        (misshapen.to_json(), "the numbers for `team` do not fit"),
        (String::new(), "not a file that `gavel fit` wrote"),
        (team().to_string(), "not a file that `gavel fit` wrote"),
    ] {
        let log = with_file("decider", &text).fail();
        assert_contains(&log, "--fitted team.fitted: ");
        assert_contains(&log, cause);
    }
    assert_contains(
        &with_file("decider", &good).flags("--layout instruct").fail(),
        "made for the `decider` layout",
    );
    assert_contains(
        &with_file("decider", &good).flags("--fitted team.fitted").fail(),
        "already has a head for `team`",
    );
    assert_contains(
        &Server::real("decider").flags("--fitted missing").fail(),
        "--fitted missing: No such file",
    );
}

#[test]
fn a_change_of_any_one_character_is_noticed() {
    let good = stored("decider-chat");
    for (at, character) in good.char_indices().filter(|(_, character)| !character.is_whitespace()) {
        let other = if character == 'B' { "C" } else { "B" };
        assert!(Fitted::parse(&[&good[..at], other, &good[at + 1..]].concat()).is_err(), "at {at}");
    }
}

#[test]
fn a_file_survives_an_editor_and_a_model_survives_a_move() {
    let resaved = format!("\u{feff}{}", stored("decider").replace('\n', "\r\n"));
    let expected = team_answer(&with_file("decider", &stored("decider")).start());
    let moved = tempfile::tempdir().unwrap();
    for file in std::fs::read_dir(fixture("decider")).unwrap().flatten() {
        std::fs::copy(file.path(), moved.path().join(file.file_name())).unwrap();
    }
    let server = with_file(moved.path().to_str().unwrap(), &resaved).start();
    assert_eq!(team_answer(&server)["probabilities"], expected["probabilities"]);
}

#[test]
fn check_judges_a_file_as_a_start_does() {
    let check = |model: &std::path::Path| {
        gavel()
            .args(["check", "--model"])
            .arg(model)
            .arg("--fitted")
            .arg(stored_path("decider"))
            .output()
            .unwrap()
    };
    assert!(check(&fixture("decider")).status.success());
    let changed = changed_fixture("decider", "config.json", json!({"rms_norm_eps": 0.5}));
    assert_contains(&printed(&check(changed.path())), "made for other weights");
}

#[test]
fn a_model_that_cannot_be_fitted_says_so_by_name() {
    let ensemble = || {
        Server::real("decider").arg("--model").arg(fixture("decider")).arg("--model").arg(fixture("llama"))
    };
    for (launch, cause) in [
        (&(|| Server::real("intern")) as &dyn Fn() -> _, "the `intern` layout"),
        (&ensemble, "an ensemble (`decider+instruct`)"),
    ] {
        assert_contains(&launch().arg("--fitted").arg(stored_path("decider")).fail(), cause);
        let reply = launch().start().post("/v1/features", asking(json!({"team": team()})).to_string());
        reply.error_saying(422, "invalid_request", cause);
    }
}

#[test]
fn only_a_restart_that_succeeds_takes_a_new_file() {
    let server = with_file("decider", &stored("decider")).start();
    let first = team_answer(&server);
    server.write("team.fitted", "{\"format\": \"gavel-fitted\"");
    assert_contains(&printed(&server.run("restart")), "damaged");
    server.remove("team.fitted");
    assert_contains(&printed(&server.run("restart")), "No such file");
    server.write("team.fitted", &sure_of_trade());
    kill_and_await_respawn(&server);
    assert_eq!(team_answer(&server), first);

    assert!(server.run("restart").status.success());
    let second = team_answer(&server);
    assert_eq!(second["choice"], "trade");
    assert_ne!(second["x_fitted"], first["x_fitted"]);
    server.remove("team.fitted");
    kill_and_await_respawn(&server);
    assert_eq!(team_answer(&server), second);
}

#[test]
fn a_large_file_of_another_kind_is_refused_without_being_read() {
    let zeros = tempfile::NamedTempFile::new().unwrap();
    zeros.as_file().set_len(400 << 20).unwrap();
    let launch = Server::real("decider").under("prlimit --data=100000000").arg("--fitted").arg(zeros.path());
    assert_contains(&launch.fail(), "not a file that `gavel fit` wrote");
}
