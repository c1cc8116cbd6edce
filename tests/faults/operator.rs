//! Stops under load, and life as PID 1.

use nix::sys::signal::Signal;

use crate::harness::process::{self, signal};
use crate::harness::{Call, Server, about, example, wait_until};
use crate::{assert_each_gets_its_own_answer, begin_numbered, gated, open_gate};

/// Set this variable on a system that allows no user namespace, where nothing can be run as PID 1.
const NO_NAMESPACES: &str = "GAVEL_TEST_NO_NAMESPACES";

#[test]
fn sigterm_under_load_drops_readiness_finishes_admitted_work_and_exits_0() {
    let mut server = gated("");
    let backend = server.backend_pid();
    let admitted = begin_numbered(&server, 0..20);
    let _idle = server.connect();
    server.wait_for_queue(12, 8);
    wait_until("the window to begin", || server.journal("begin").len() == 8);
    signal(server.pid(), Signal::SIGTERM);
    wait_until("readiness to drop", || server.get("/healthz").json()["phase"] == "stopping");
    server.ask(&example()).error_saying(503, "engine_unavailable", "stopping");
    assert!(!server.run("restart").status.success());

    // Neither a repeated signal nor a death during the drain costs an admitted request.
    signal(server.pid(), Signal::SIGTERM);
    signal(backend, Signal::SIGKILL);
    wait_until("the replays to begin", || server.journal("begin").len() == 16);
    let last = server.backend_pid();
    open_gate(&server);
    assert_each_gets_its_own_answer(admitted);
    assert_eq!(server.wait_for_exit().code(), Some(0));
    assert!(!process::exists(last));
}

#[test]
fn sigterm_during_a_load_exits_0() {
    let mut server = Server::scripted().file("model/slow-load", "").spawn();
    let backend = server.backend_pid();
    signal(server.pid(), Signal::SIGTERM);
    assert_eq!(server.wait_for_exit().code(), Some(0));
    assert!(!process::exists(backend));
}

#[test]
fn a_second_ctrl_c_stops_at_once_and_still_answers_each_caller() {
    let mut server = gated("");
    let mut caller = server.begin(&Call::ask(&about("held")));
    server.wait_for_queue(0, 1);
    signal(server.pid(), Signal::SIGINT);
    server.wait_for_status("the drain", |status| status["backend"]["state"] == "stopping");
    signal(server.pid(), Signal::SIGINT);
    caller.reply().error(503, "engine_unavailable");
    assert_eq!(server.wait_for_exit().code(), Some(0));
}

#[test]
fn as_pid_1_it_reaps_orphans_replaces_its_backend_and_obeys_sigterm() {
    let namespace = "unshare --user --map-root-user --pid --fork --kill-child";
    let probe = std::process::Command::new("sh").args(["-c", &format!("{namespace} true")]).status();
    if !probe.unwrap().success() {
        assert!(
            std::env::var_os(NO_NAMESPACES).is_some(),
            "`{namespace}` fails here; allow user namespaces, or set {NO_NAMESPACES}=1 to go without this test"
        );
        return;
    }
    let leaving_an_orphan = format!("(sleep 600 &); exec '{}'", Server::scripted_backend().display());
    let mut server = Server::scripted().backend_script(&leaving_an_orphan).under(namespace).start();
    assert_eq!(server.status()["pid"], 1);
    let front = process::children(server.pid())[0];
    let before = process::children(front);
    assert_eq!(before.len(), 2);

    server.ask(&about("crash")).error(503, "engine_unavailable");
    server.wait_for_recovery(&["crash"]);
    wait_until("the orphan to be reaped", || !before.iter().any(|&pid| process::exists(pid)));
    signal(front, Signal::SIGTERM);
    assert_eq!(server.wait_for_exit().code(), Some(0));
}
