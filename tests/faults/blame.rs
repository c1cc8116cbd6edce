//! Which requests a death is held against.

use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::process::{freeze, signal};
use crate::harness::{Server, about, assert_contains, printed, wait_until};
use crate::{
    SHORT_STALL, assert_each_gets_its_own_answer, begin_numbered, gated, open_gate, run_beside_seven,
};

#[test]
fn a_request_that_always_kills_it_ends_at_422_after_two_restarts_and_seven_beside_it_succeed() {
    for (cue, cause) in [("crash", "crash"), ("hang", "stall"), ("device-oom", "oom")] {
        let server = Server::scripted().flags(SHORT_STALL).start();
        let (mut poison, good) = run_beside_seven(&server, cue);
        poison.reply().error(503, "engine_unavailable");
        assert_each_gets_its_own_answer(good);
        for _ in 0..3 {
            let good = crate::begin_numbered(&server, 0..7);
            server.ask(&about(cue)).error_saying(422, "quarantined", "gavel restart");
            assert_each_gets_its_own_answer(good);
        }
        server.wait_for_recovery(&[cause, cause]);
    }
}

#[test]
fn a_changing_trace_id_does_not_save_a_request_from_quarantine_and_an_operator_lifts_that() {
    for command in ["reload", "restart"] {
        let server = Server::scripted().start();
        let ask = |trace_id: &str| {
            let mut request = about("crash");
            request["x_trace_id"] = json!(trace_id);
            server.ask(&request)
        };
        for (trace_id, causes) in [("a", &["crash"][..]), ("a longer one", &["crash", "crash"])] {
            ask(trace_id).error(503, "engine_unavailable");
            let incident = server.wait_for_recovery(causes);
            assert_eq!(incident["exit_code"], 3);
            assert_eq!(incident["last_words"][0], "these are my last words");
        }
        ask("c").error(422, "quarantined");
        let expected = if command == "reload" { "1 quarantine lifted" } else { "Restarted" };
        assert_contains(&printed(&server.run(command)), expected);
        ask("d").error(503, "engine_unavailable");
    }
}

#[test]
fn a_request_that_meets_a_kill_and_a_freeze_from_outside_is_answered() {
    let server = gated(SHORT_STALL);
    let caller = begin_numbered(&server, 0..1);
    wait_until("the job to begin", || server.journal("begin").len() == 1);
    signal(server.backend_pid(), Signal::SIGKILL);
    wait_until("the replay to begin", || server.journal("begin").len() == 2);
    freeze(server.backend_pid());
    server.wait_for_recovery(&["crash", "stall"]);
    open_gate(&server);
    assert_each_gets_its_own_answer(caller);
}

#[test]
fn a_backend_that_dies_under_every_request_quarantines_none() {
    let server = Server::scripted().start();
    for (deaths, state) in (1..).zip(["crash 1", "crash 2", "crash 1"]) {
        server.ask(&about(state)).error(503, "engine_unavailable");
        server.wait_for_recovery(&vec!["crash"; deaths]);
    }
    server.ask(&about("crash 1")).error(503, "engine_unavailable");
}
