//! Every route that reaches the model has the guards of `/v1/systemone`.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::process::{self, freeze, signal};
use crate::harness::{Call, Server, assert_same_answers, batch_about, example, send_at_once};

fn requests() -> [(&'static str, Value); 3] {
    [
        ("/v1/systemone/batch", batch_about(&[json!("Late."), json!("Lost.")])),
        ("/v1/systemone/count", example()),
        (
            "/v1/decisions",
            json!({"input": "Late.", "questions": [{"type": "predicate", "instructions": "Late?"}]}),
        ),
    ]
}

fn calls() -> [Call; 3] {
    requests().map(|(path, body)| Call::post(path, body.to_string()))
}

#[test]
fn each_needs_the_key_and_keeps_to_the_body_limit() {
    let server = Server::real("decider").key("sesame").flags("--max-body 4KiB").start();
    for (path, body) in requests() {
        server.call(&Call::post(path, body.to_string())).error(401, "unauthorized");
        server.post(path, body.to_string()).ok();
        server.post(path, format!("{body}{}", " ".repeat(4096))).error(413, "body_too_large");
    }
}

#[test]
fn each_is_replayed_after_a_crash() {
    let server = Server::real("decider").start();
    let backend = server.backend_pid();
    freeze(backend);
    let callers = calls().map(|call| server.begin(&call));
    server.wait_for_queue(0, 3);
    signal(backend, Signal::SIGKILL);
    for (mut caller, call) in callers.into_iter().zip(calls()) {
        assert_same_answers(&caller.reply().ok(), &server.call(&call).ok());
    }
    server.wait_for_recovery(&["crash"]);
}

#[test]
fn each_is_cancelled_when_its_caller_hangs_up() {
    let server = Server::scripted().file("model/gate", "").start();
    let callers = calls().map(|call| server.begin(&call));
    server.wait_for_queue(0, 3);
    drop(callers);
    server.wait_for_queue(0, 0);
    assert_eq!((server.journal("cancel").len(), server.journal("run").len()), (3, 0));
}

#[test]
fn ten_of_the_largest_bodies_at_once_leave_both_processes_within_their_memory() {
    let lists = |count: usize| format!("[{}0]", "[0],".repeat(count));
    let questions = &example()["questions"];
    let states = vec![lists(30_000); 64].join(",");
    let messages = vec![r#"{"role":"user","content":""}"#; 500_000].join(",");
    for (path, body) in [
        ("/v1/systemone/batch", format!(r#"{{"states":[{states}],"questions":{questions}}}"#)),
        ("/v1/systemone/batch", format!(r#"{{"states":{},"questions":{questions}}}"#, lists(4_000_000))),
        ("/v1/systemone/count", format!(r#"{{"state":{},"questions":{questions}}}"#, lists(120_000))),
        ("/v1/systemone/count", format!(r#"{{"state":{},"questions":{questions}}}"#, lists(4_000_000))),
        ("/v1/decisions", format!(r#"{{"input":[{messages}],"questions":[]}}"#)),
    ] {
        let server = Server::real("decider").flags("--max-tokens 256 --memory-cap 512MiB").start();
        let backend = server.backend_pid();
        for reply in send_at_once(&server, &Call::post(path, body), 10) {
            assert!([200, 422, 503].contains(&reply.status), "{path}: {}", reply.json());
        }
        let peak = process::bytes(server.pid(), "VmHWM");
        assert!(peak < 400 << 20, "{path}: the front peaked at {} MiB", peak >> 20);
        server.ask(&example()).ok();
        assert_eq!(server.backend_pid(), backend);
    }
}
