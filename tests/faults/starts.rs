//! Starts that are slow, hang or keep failing, and a front that dies.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::gated;
use crate::harness::process::{self, signal};
use crate::harness::{Call, Server, about, assert_contains, example, fixture, wait_for, wait_until};

#[test]
fn weights_that_go_bad_under_traffic_mean_one_start_at_a_time_backoff_and_an_exit_that_names_the_cause() {
    let weights = tempfile::tempdir().unwrap();
    for file in fs::read_dir(fixture("decider")).unwrap().flatten() {
        fs::copy(file.path(), weights.path().join(file.file_name())).unwrap();
    }
    let mut server = Server::real(weights.path()).start();
    server.ask(&example()).ok();
    let files = fs::read_dir(&weights).unwrap().flatten().map(|file| file.path());
    for file in files.filter(|file| file.extension().is_some_and(|extension| extension == "safetensors")) {
        fs::remove_file(&file).and_then(|()| fs::write(&file, "bad")).unwrap();
    }
    signal(server.backend_pid(), Signal::SIGKILL);
    // A request that came before the front saw the death would be held for a replay.
    server.wait_for_status("the death to be seen", |status| status["history"] != json!([]));

    wait_until("the port to close", || {
        assert!(process::children(server.pid()).len() <= 1);
        server.try_call(&Call::ask(&example())).map(|reply| reply.error(503, "engine_unavailable")).is_err()
    });
    assert_eq!(server.wait_for_exit().code(), Some(1));
    let log = server.log();
    let message = log.split_once("error: 5 starts in a row never got ready; the last: ").expect("a cause").1;
    assert!(message.contains("safetensors") || message.contains("changed"), "{message}");

    // A wait is never shorter than asked for, however loaded the machine is.
    let failures = log.lines().filter(|line| line.contains(r#"cause="failed_start""#));
    let times: Vec<_> =
        failures.map(|line| humantime::parse_rfc3339(line.split_once(' ').unwrap().0).unwrap()).collect();
    assert_eq!(times.len(), 5, "{log}");
    for (pair, backoff) in times.windows(2).zip([500, 1000, 2000, 4000]) {
        assert!(pair[1].duration_since(pair[0]).unwrap().as_millis() + 10 >= backoff, "{log}");
    }
}

#[test]
fn during_a_slow_load_the_port_is_open_livez_is_200_and_healthz_is_503_with_the_phase() {
    let server = Server::scripted().file("model/slow-load", "").flags("--stall-timeout 2s").spawn();
    server.wait_for_status("more than a start's patience to pass", |status| {
        status["backend"]["uptime_seconds"].as_f64() > Some(6.0)
    });
    server.get("/livez").ok();
    let healthz = server.get("/healthz");
    assert_eq!(
        (healthz.status, healthz.json()),
        (503, json!({"status": "unavailable", "phase": "downloading"}))
    );
    assert!(healthz.header("retry-after").is_some());
    let health = server.get("/health");
    assert_eq!((health.status, &health.json()["phase"]), (503, &json!("downloading")));
    server.ask(&example()).error_saying(503, "engine_unavailable", "loading");

    server.remove("model/slow-load");
    server.wait_for_recovery(&[]);
    server.ask(&example()).ok();
}

#[test]
fn a_load_that_stops_making_progress_fails() {
    assert_contains(
        &Server::scripted().file("model/hung-load", "").flags("--stall-timeout 1s").fail(),
        "no progress",
    );
}

fn assert_no_backend_outlives(server: &Server) {
    let backend = wait_for("a backend", || process::children(server.pid()).pop());
    signal(server.pid(), Signal::SIGKILL);
    wait_until("the backend to exit", || !process::is_running(backend));
}

#[test]
fn a_front_killed_while_the_backend_idles_leaves_no_backend() {
    assert_no_backend_outlives(&Server::real("decider").start());
}

#[test]
fn a_front_killed_while_the_backend_loads_leaves_no_backend() {
    assert_no_backend_outlives(&Server::real("decider").spawn());
    let server = Server::scripted().file("model/hung-load", "").spawn();
    wait_until("the load to begin", || server.journal("start").len() == 1);
    assert_no_backend_outlives(&server);
}

#[test]
fn a_front_killed_while_the_backend_computes_leaves_no_backend() {
    let server = Server::real("decider").start();
    let long = |n| Call::ask(&about(format!("{n} {}", "A parcel is late. ".repeat(400))));
    let _callers: Vec<_> = (0..40).map(|n| server.begin(&long(n))).collect();
    server.wait_for_status("work to begin", |status| status["queue"]["running"].as_u64() > Some(0));
    assert_no_backend_outlives(&server);
}

#[test]
fn a_front_killed_while_the_backend_is_frozen_leaves_no_backend() {
    let server = gated("");
    process::freeze(server.backend_pid());
    assert_no_backend_outlives(&server);
}
