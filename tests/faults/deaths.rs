//! A backend that is killed, freezes or runs out of memory, and who gets the blame.

use bytesize::ByteSize;
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::harness::process::{self, freeze, signal};
use crate::harness::{Call, Server, about, assert_contains, assert_same_answers, example};
use crate::{SHORT_STALL, assert_each_gets_its_own_answer, gated, open_gate};

#[derive(Clone, Copy)]
enum Fault {
    Killed,
    Frozen,
    OutOfMemory,
}

/// Sends `count` requests to the real backend, and applies the fault when all of them are admitted.
fn check(fault: Fault, count: usize) -> Value {
    let (flags, cause) = match fault {
        Fault::Killed => ("", "crash"),
        Fault::Frozen => ("--stall-timeout 4s", "stall"),
        Fault::OutOfMemory => ("", "oom"),
    };
    let server = Server::real("decider").flags(flags).start();
    let first = server.backend_pid();
    // Long enough to need memory that the warm-up did not leave behind.
    let words = if let Fault::OutOfMemory = fault { 600 } else { 1 };
    let requests: Vec<_> =
        (0..count).map(|n| about(format!("Parcel {n} {}", "is late. ".repeat(words)))).collect();
    freeze(first);
    let callers: Vec<_> = requests.iter().map(|request| server.begin(&Call::ask(request))).collect();
    server.wait_for_status("all to be admitted", |status| {
        let queue = &status["queue"];
        queue["waiting"].as_u64().unwrap() + queue["running"].as_u64().unwrap() == count as u64
    });
    match fault {
        Fault::Killed => signal(first, Signal::SIGKILL),
        Fault::Frozen => {}
        Fault::OutOfMemory => {
            let limit = ["--pid", &first.to_string(), "--data=4096"];
            assert!(std::process::Command::new("prlimit").args(limit).status().unwrap().success());
            signal(first, Signal::SIGCONT);
        }
    }

    let replies: Vec<_> = callers.into_iter().map(|mut caller| caller.reply()).collect();
    let incident = server.wait_for_recovery(&[cause]);
    assert!(!process::exists(first));
    assert_eq!(process::children(server.pid()), [server.backend_pid()]);
    for (request, reply) in requests.iter().zip(replies) {
        let afterwards = server.ask(request).ok();
        // A frozen backend has begun nothing. One that was thawed may have died before or after it read the job.
        if count == 1 && matches!(fault, Fault::OutOfMemory) && reply.status == 503 {
            reply.error(503, "engine_unavailable");
        } else {
            assert_same_answers(&reply.ok(), &afterwards);
        }
    }
    incident
}

#[test]
fn killed_before_it_read_a_request_that_request_is_answered_and_the_cause_is_recorded() {
    let incident = check(Fault::Killed, 1);
    assert_eq!((&incident["signal"], &incident["exit_code"]), (&"SIGKILL".into(), &Value::Null));
    assert!(incident["uptime_seconds"].as_f64() > Some(0.0));
    assert!(humantime::parse_rfc3339(incident["time"].as_str().unwrap()).is_ok());
}

#[test]
fn frozen_before_it_read_a_request_that_request_is_answered_and_the_cause_is_recorded() {
    assert_contains(check(Fault::Frozen, 1)["message"].as_str().unwrap(), "--stall-timeout");
}

#[test]
fn out_of_memory_under_one_request_the_cause_is_recorded() {
    assert_contains(check(Fault::OutOfMemory, 1)["message"].as_str().unwrap(), "memory");
}

#[test]
fn killed_under_eight_requests_all_eight_succeed() {
    check(Fault::Killed, 8);
}

#[test]
fn frozen_under_eight_requests_all_eight_succeed() {
    check(Fault::Frozen, 8);
}

#[test]
fn out_of_memory_under_eight_requests_all_eight_succeed() {
    check(Fault::OutOfMemory, 8);
}

/// A refused start's message, and the cap that it asks for.
fn memory_needed() -> (String, u64) {
    let log = Server::real("decider").flags("--max-tokens 4096 --memory-cap 8MiB").fail();
    let size =
        log.split_once(" needs ").and_then(|(_, rest)| rest.split(',').next()?.parse::<ByteSize>().ok());
    (log.clone(), size.expect(&log).as_u64())
}

#[test]
fn a_memory_cap_too_small_for_max_tokens_stops_the_start_with_both_numbers() {
    let (message, needed) = memory_needed();
    assert_contains(&message, "--memory-cap is 8.0 MiB");
    assert!(needed > 8 << 20);
}

#[test]
fn under_the_smallest_memory_cap_a_window_of_long_requests_is_answered_without_running_out() {
    let cap = memory_needed().1 + (1 << 20);
    let server = Server::real("decider").flags(&format!("--max-tokens 4096 --memory-cap {cap}")).start();
    let limits = std::fs::read_to_string(format!("/proc/{}/limits", server.backend_pid())).unwrap();
    let limit = limits.lines().find_map(|line| line.strip_prefix("Max data size")?.split_whitespace().next());
    // The weights are in the store, which that limit does not count, so it is lower by their size.
    assert!((cap / 2..cap).contains(&limit.unwrap().parse().unwrap()), "{limits}");

    let long = |n| Call::ask(&about(format!("Parcel {n} {}", "is late. ".repeat(600))));
    let callers: Vec<_> = (0..16).map(|n| server.begin(&long(n))).collect();
    for mut caller in callers {
        caller.reply().ok();
    }
    server.wait_for_recovery(&[]);
    assert_eq!(server.status()["backend"]["memory"]["cap"], cap);
}

#[test]
fn a_frozen_idle_backend_is_replaced_without_a_request_to_find_it() {
    let server = Server::real("decider").flags(SHORT_STALL).start();
    freeze(server.backend_pid());
    server.wait_for_recovery(&["stall"]);
    assert_eq!(server.status()["requests"]["total"], 0);
    server.ask(&example()).ok();
}

#[test]
fn during_recovery_queued_requests_wait_and_new_ones_get_503() {
    let server = gated("");
    let callers = crate::begin_numbered(&server, 0..12);
    server.wait_for_queue(4, 8);
    server.write("model/slow-load", "");
    signal(server.backend_pid(), Signal::SIGKILL);
    server.wait_for_queue(12, 0);

    let refusal = server.ask(&example());
    refusal.error(503, "engine_unavailable");
    assert!(refusal.header("retry-after").is_some());
    assert_eq!((server.get("/livez").status, server.get("/healthz").status), (200, 503));

    server.remove("model/slow-load");
    open_gate(&server);
    assert_each_gets_its_own_answer(callers);
}

#[test]
fn a_real_time_signal_is_a_death_like_any_other() {
    let server = Server::scripted().start();
    let kill = format!("kill -40 {}", server.backend_pid());
    assert!(std::process::Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    server.wait_for_recovery(&["crash"]);
}
