//! `gavel status`, `gavel restart`, SIGHUP and the control socket.

use std::os::unix::fs::PermissionsExt;

use gavel_protocol::link::{DeviceId, Pin, Settings};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::process::signal;
use crate::harness::{Server, about, assert_contains, example, gavel, printed};

#[track_caller]
fn check(server: &Server, command: &str, succeeds: bool, phrases: &[&str]) {
    let output = server.run(command);
    assert_eq!(output.status.success(), succeeds, "{}", printed(&output));
    for phrase in phrases {
        assert_contains(&printed(&output), phrase);
    }
}

/// The pin, `accept_changes` and device of each start.
fn starts(server: &Server) -> Vec<(Option<Pin>, bool, Option<DeviceId>)> {
    let settings = server.journal("start").into_iter().map(|line| serde_json::from_str(&line).unwrap());
    settings.map(|settings: Settings| (settings.pin, settings.accept_changes, settings.device)).collect()
}

fn pin() -> Option<Pin> {
    Some(Pin(json!("model@0123456789ab")))
}

#[test]
fn status_exits_0_only_when_ready() {
    let server = Server::scripted().file("model/slow-load", "").spawn();
    server.wait_for_status("the download", |status| status["backend"]["phase"] == "downloading");
    check(&server, "status", false, &["starting (downloading)"]);
    server.remove("model/slow-load");
    server.wait_for_recovery(&[]);

    server.ask(&about("crash")).error(503, "engine_unavailable");
    server.wait_for_recovery(&["crash"]);
    check(&server, "status", true, &["ready", "model@0123456789ab", "crash", "code 3", "my last words"]);
    let json: Value = serde_json::from_slice(&server.run("status --json").stdout).unwrap();
    assert_eq!(
        (&json["history"], &json["backend"]["pid"]),
        (&server.status()["history"], &server.backend_pid().into())
    );
}

#[test]
fn the_control_socket_is_private_is_found_from_the_port_and_is_removed_at_exit() {
    let mut server = Server::scripted().without_env("GAVEL_CONTROL_SOCKET").start();
    let port = server.address.port().to_string();
    let status = || gavel().args(["status", "--port", &port]).output().unwrap();
    assert_contains(&printed(&status()), &format!("pid {}", server.pid()));
    let socket = format!("/tmp/gavel-{}/{port}.sock", nix::unistd::geteuid());
    assert_eq!(std::fs::metadata(&socket).unwrap().permissions().mode() & 0o777, 0o600);

    signal(server.pid(), Signal::SIGTERM);
    assert!(server.wait_for_exit().success());
    assert!(!std::fs::exists(&socket).unwrap() && !status().status.success());
    assert_contains(&printed(&status()), "gavel serve");
}

#[test]
fn a_stale_control_socket_is_replaced_but_a_live_one_or_a_file_is_not() {
    let mut first = Server::scripted().start();
    let socket = first.path("control.sock");
    let second = || Server::scripted().arg("--control-socket").arg(&socket);
    assert_contains(&second().fail(), "another server is using it");
    check(&first, "status", true, &[&format!("pid {}", first.pid())]);

    signal(first.pid(), Signal::SIGKILL);
    first.wait_for_exit();
    check(&first, "status", false, &["no server answers"]);
    let second = second().start();
    check(&first, "status", true, &[&format!("pid {}", second.pid())]);

    let onto_a_file = Server::scripted().flags("--control-socket").arg(first.path("log"));
    assert_contains(&onto_a_file.fail(), "not a socket");
    assert_contains(&first.log(), "listening");
}

#[test]
fn a_respawn_loads_what_was_pinned_and_only_an_operator_accepts_changes() {
    let server = Server::scripted().start();
    check(&server, "restart", true, &["model@0123456789ab"]);
    check(&server, "status", true, &["operator"]);
    signal(server.pid(), Signal::SIGHUP);
    server.wait_for_recovery(&["operator", "operator"]);
    signal(server.backend_pid(), Signal::SIGKILL);
    server.wait_for_recovery(&["operator", "operator", "crash"]);
    let pinned = |accept_changes| (pin(), accept_changes, Some(DeviceId::Cpu));
    assert_eq!(starts(&server), [(None, false, None), pinned(false), pinned(false), pinned(false)]);
    assert_contains(&server.journal("check")[1], r#""accept_changes":true"#);
}

#[test]
fn restart_swaps_the_model_for_a_folder_relative_to_the_caller_and_for_good() {
    let server = Server::scripted().file("elsewhere/other/journal", "").start();
    let output =
        server.command("restart --model other").current_dir(server.path("elsewhere")).output().unwrap();
    assert_contains(&printed(&output), "serving other@");
    assert_contains(&server.read("elsewhere/other/journal"), r#"/elsewhere/other"],"accept_changes":true"#);
    signal(server.backend_pid(), Signal::SIGKILL);
    server.wait_for_recovery(&["operator", "crash"]);
    assert_eq!(server.ask(&example()).ok()["model"], "other@0123456789ab");
}

#[test]
fn a_failed_swap_brings_the_previous_model_back_and_gives_the_cause() {
    let server = Server::scripted().file("other/broken", "the weights are cut short").start();
    check(&server, "restart --model other", false, &["cut short", "model@0123456789ab, is serving again"]);
    assert_eq!(server.ask(&example()).ok()["model"], "model@0123456789ab");
    server.wait_for_recovery(&["operator", "failed_start"]);
    assert_eq!(starts(&server)[1], (pin(), false, Some(DeviceId::Cpu)));
}

#[test]
fn a_swap_rescues_a_server_whose_model_no_longer_starts() {
    let server = Server::scripted().file("other/journal", "").start();
    server.write("model/broken", "the weights are cut short");
    check(&server, "restart", false, &["cut short", "did not come back"]);
    server.ask(&example()).error(503, "engine_unavailable");
    check(&server, "restart --model other", true, &["other@"]);
    server.ask(&example()).ok();
}

#[test]
fn a_real_backend_swaps_checkpoints() {
    let server = Server::real("decider").start();
    let output = server.command("restart --model").arg(crate::harness::fixture("llama")).output().unwrap();
    assert_contains(&printed(&output), "serving llama@");
    check(&server, "restart --model ./absent", false, &["absent", "is still serving"]);
    assert_contains(server.ask(&example()).ok()["model"].as_str().unwrap(), "llama@");
}
