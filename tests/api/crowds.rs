//! Callers that pipeline, or promise a body and hold it back, do not keep others from being served.

use nix::sys::signal::Signal;

use crate::harness::process::{freeze, signal};
use crate::harness::{Call, Connection, Server, example, wait_until};

const PATH: &str = "/v1/systemone";
const MAX_BODY: usize = 16 << 20;

fn padded_to(length: usize) -> Call {
    let mut body = example().to_string().into_bytes();
    body.resize(length, b' ');
    Call::post(PATH, body)
}

fn stall_after(server: &Server, sent: usize, declared: usize) -> Connection {
    let call = Call::new("POST", PATH).header("content-length", &declared.to_string());
    server.begin(&call.raw_body(vec![b' '; sent]))
}

#[test]
fn a_probe_takes_its_turn_among_connections_that_pipeline() {
    const CONNECTIONS: usize = 10;
    let server = Server::scripted().key("sesame").flags("--log-level debug").start();
    let mut crowd: Vec<_> = (0..=CONNECTIONS).map(|_| server.connect()).collect();
    for connection in &mut crowd {
        connection.call(&Call::get("/healthz")).ok();
    }
    let mut probe = crowd.pop().unwrap();

    // Everything has arrived by the time that the front wakes, and the probe last.
    freeze(server.pid());
    for connection in &mut crowd {
        connection.write(&Call::get("/openapi.json").to_bytes().repeat(100)).unwrap();
    }
    probe.write(&Call::get("/livez").to_bytes()).unwrap();
    signal(server.pid(), Signal::SIGCONT);

    probe.reply().ok();
    wait_until("the probe's log line", || server.log().contains("/livez"));
    let served_first = server.log().split("/livez").next().unwrap().matches("/openapi.json").count();
    assert!(served_first <= 2 * CONNECTIONS, "the probe waited for {served_first} requests");
    for _ in 0..100 {
        assert_eq!(crowd[0].reply().status, 200);
    }
}

#[test]
fn bodies_that_are_declared_and_not_sent_take_no_memory_from_others() {
    let server = Server::scripted().start();
    let _silent: Vec<_> = (0..40).map(|sent| stall_after(&server, sent % 2, MAX_BODY)).collect();
    for length in [200_000, MAX_BODY] {
        server.call(&padded_to(length)).ok();
    }
    assert_eq!(server.status()["requests"]["failed"], 0);
}

#[test]
fn huge_uploads_that_stall_crowd_out_only_each_other_and_give_their_memory_back() {
    let server = Server::scripted().start();
    let stalled: Vec<_> = (0..9).map(|_| stall_after(&server, MAX_BODY - 1, MAX_BODY)).collect();
    server.wait_for_status("one to be refused", |status| status["requests"]["failed"] == 1);
    wait_until("the pool to be full", || server.call(&padded_to(2 << 20)).status == 503);
    server.call(&padded_to(MAX_BODY)).error_saying(503, "overloaded", "large bodies");
    server.call(&padded_to(1 << 20)).ok();
    drop(stalled);
    wait_until("the pool to be free", || server.call(&padded_to(MAX_BODY)).status == 200);
}

#[test]
fn silent_uploads_that_hold_every_connection_give_way_to_a_request() {
    let server = Server::scripted().flags("--max-connections 8 --body-timeout 1h").start();
    let mut silent: Vec<_> = (0..9).map(|_| stall_after(&server, 0, 100)).collect();
    server.ask(&example()).ok();
    assert!(silent[0].is_closed());
}
