//! The caller's clock cancels one request. Only the operator's kills the backend.

use std::time::Duration;

use nix::sys::signal::Signal;

use crate::harness::process::{freeze, signal};
use crate::harness::{Call, Server, about, example, send_at_once, wait_until};
use crate::{SHORT_STALL, assert_each_gets_its_own_answer, begin_numbered, gated, open_gate};

#[track_caller]
fn assert_health_answers(server: &Server) {
    for path in ["/livez", "/healthz", "/health", "/status", "/metrics", "/v1/models"] {
        assert_eq!(server.get(path).status, 200, "{path}");
    }
}

#[test]
fn work_far_longer_than_the_stall_timeout_restarts_nothing() {
    let server = gated(SHORT_STALL);
    let callers = begin_numbered(&server, 0..1);
    server.wait_for_queue(0, 1);
    let since = server.status()["uptime_seconds"].as_f64().unwrap();
    server.wait_for_status("three timeouts to pass", |status| {
        status["uptime_seconds"].as_f64() > Some(since + 6.0)
    });
    assert_health_answers(&server);
    open_gate(&server);
    assert_each_gets_its_own_answer(callers);
    server.wait_for_recovery(&[]);
}

#[test]
fn a_backend_that_only_refuses_while_one_job_stays_stuck_has_stalled() {
    let server = Server::scripted().flags(SHORT_STALL).start();
    let mut stuck = server.begin(&Call::ask(&about("stick")));
    wait_until("the job to stick", || server.journal("run").len() == 1);
    server.ask(&example()).error(422, "too_long");
    wait_until("the refusals to stop", || server.ask(&example()).status != 422);
    stuck.reply().error(503, "engine_unavailable");
    server.wait_for_status("the stall", |status| status["history"][0]["cause"] == "stall");
}

#[test]
fn a_backend_that_only_logs_has_stalled() {
    let server = Server::scripted().flags(SHORT_STALL).start();
    server.ask(&about("chatter")).error(503, "engine_unavailable");
    server.wait_for_recovery(&["stall"]);
}

#[test]
fn nothing_but_refusals_for_longer_than_the_stall_timeout_restarts_nothing() {
    let server = Server::scripted().flags(SHORT_STALL).start();
    let since = server.status()["uptime_seconds"].as_f64().unwrap();
    wait_until("two timeouts to pass", || {
        for reply in send_at_once(&server, &Call::ask(&about("refuse")), 16) {
            reply.error(422, "too_long");
        }
        server.status()["uptime_seconds"].as_f64() > Some(since + 4.0)
    });
    server.wait_for_recovery(&[]);
}

#[test]
fn a_pause_of_both_processes_is_not_a_stall() {
    let server = gated(SHORT_STALL);
    let callers = begin_numbered(&server, 0..1);
    server.wait_for_queue(0, 1);
    let backend = server.backend_pid();
    freeze(server.pid());
    freeze(backend);
    std::thread::sleep(Duration::from_secs(4));
    signal(server.pid(), Signal::SIGCONT);
    server.get("/healthz").ok();
    signal(backend, Signal::SIGCONT);
    open_gate(&server);
    assert_each_gets_its_own_answer(callers);
    server.wait_for_recovery(&[]);
}

#[test]
fn a_full_queue_refuses_with_503_and_restarts_nothing() {
    let server = gated("--max-queue 10");
    let callers = begin_numbered(&server, 0..10);
    server.wait_for_queue(2, 8);
    server.ask(&example()).error_saying(503, "overloaded", "--max-queue");
    assert_health_answers(&server);
    open_gate(&server);
    assert_each_gets_its_own_answer(callers);
    server.wait_for_recovery(&[]);
}

#[test]
fn expired_deadlines_cancel_their_work_and_restart_nothing() {
    let server = gated("--request-timeout 1s");
    for (_, mut caller) in begin_numbered(&server, 0..12) {
        caller.reply().error_saying(503, "deadline_exceeded", "--request-timeout");
    }
    server.wait_for_queue(0, 0);
    assert!(server.journal("cancel").len() >= 8 && server.journal("run").is_empty());
    assert_health_answers(&server);
    server.wait_for_recovery(&[]);
}

#[test]
fn no_get_route_waits_on_a_frozen_backend() {
    let server = Server::scripted().flags("--stall-timeout 1h").start();
    let backend = server.backend_pid();
    freeze(backend);
    // Together they overfill the link, which must not block the front.
    let large = |n| Call::ask(&about(format!("{} {n}", "é".repeat(100_000))));
    let callers: Vec<_> = (0..8).map(|n| (n, server.begin(&large(n)))).collect();
    server.wait_for_queue(0, 8);
    assert_health_answers(&server);
    signal(backend, Signal::SIGCONT);
    assert_each_gets_its_own_answer(callers);
}

#[test]
fn twenty_queued_callers_hang_up_and_their_work_never_runs_and_nobody_elses_is_cancelled() {
    let server = gated("");
    let mut staying = begin_numbered(&server, 0..8);
    server.wait_for_queue(0, 8);
    let leave = |n: usize| Call::ask(&about("left")).header("connection", ["keep-alive", "close"][n % 2]);
    let leaving: Vec<_> = (0..20).map(|n| server.begin(&leave(n))).collect();
    staying.extend(begin_numbered(&server, 8..12));
    server.wait_for_queue(24, 8);

    drop(leaving);
    server.wait_for_queue(4, 8);
    open_gate(&server);
    assert_each_gets_its_own_answer(staying);
    assert_eq!((server.journal("run").len(), server.journal("cancel").len()), (12, 0));
    assert_eq!(server.status()["requests"]["abandoned"], 20);
    server.wait_for_recovery(&[]);
}

#[test]
fn a_caller_that_hangs_up_on_running_work_cancels_only_that() {
    let server = gated("");
    let leaving = server.begin(&Call::ask(&about("left")));
    let staying = begin_numbered(&server, 0..3);
    server.wait_for_queue(0, 4);
    drop(leaving);
    server.wait_for_queue(0, 3);
    open_gate(&server);
    assert_each_gets_its_own_answer(staying);
    assert_eq!(server.journal("cancel"), ["left"]);
    server.wait_for_recovery(&[]);
}
