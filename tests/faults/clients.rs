//! Clients that send too much, too slowly, or nothing.

use std::io::Read;

use crate::harness::process;
use crate::harness::{Call, Server, about, example, heavy_bodies, send_at_once, wait_until};
use crate::{assert_each_gets_its_own_answer, begin_numbered, gated, open_gate};

const MEMORY_LIMIT: u64 = 400 << 20;

#[track_caller]
fn assert_unharmed(server: &Server) {
    let peak = process::bytes(server.pid(), "VmHWM");
    assert!(peak < MEMORY_LIMIT, "the front peaked at {} MiB", peak >> 20);
    server.ask(&example()).ok();
    server.wait_for_recovery(&[]);
}

#[test]
fn fifty_bodies_of_16_mib_at_once_get_clear_refusals_and_the_front_stays_under_400_mib() {
    let server = Server::scripted().start();
    let [(_, one_string), ..] = heavy_bodies();
    let replies = send_at_once(&server, &one_string, 50);
    assert!(replies.iter().any(|reply| reply.status == 422));
    for reply in replies {
        match reply.status {
            422 => reply.error_saying(422, "too_long", "maximum context length"),
            _ => reply.error_saying(503, "overloaded", "large bodies"),
        }
    }
    assert_unharmed(&server);
}

#[test]
fn a_huge_array_is_refused_without_building_its_tree() {
    let server = Server::scripted().start();
    let body = format!(r#"{{"state":[{}0]}}"#, "[0],".repeat(1 << 20));
    server.post("/v1/systemone", body).error(422, "too_long");
    assert_unharmed(&server);
}

#[test]
fn a_body_that_inflates_past_the_limit_gets_413() {
    let server = Server::scripted().start();
    let spaces = zstd::encode_all(std::io::repeat(b' ').take(32 << 20), 1).unwrap();
    let gigabyte = Call::post("/v1/systemone", spaces.repeat(32)).header("content-encoding", "zstd");
    for reply in send_at_once(&server, &gigabyte, 50) {
        reply.error_saying(413, "body_too_large", "inflates");
    }
    assert_unharmed(&server);
}

fn stalled_upload(length: usize) -> Call {
    Call::new("POST", "/v1/systemone").header("content-length", &length.to_string()).raw_body("{")
}

#[test]
fn a_stalled_upload_gets_408() {
    let server = Server::scripted().flags("--body-timeout 300ms").start();
    let mut connection = server.begin(&stalled_upload(100));
    connection.reply().error_saying(408, "body_timeout", "300ms");
    assert!(connection.is_closed());
}

#[test]
fn slow_headers_are_cut_off_while_an_idle_connection_and_a_slow_answer_are_not() {
    let server = gated("--header-timeout 1s");
    let mut idle = server.connect();
    idle.call(&Call::get("/livez")).ok();
    let waiting = begin_numbered(&server, 0..1);
    let mut slow = server.connect();
    slow.write(b"GET /livez HTTP/1.1\r\nx-slow: ").unwrap();
    wait_until("the trickle to be cut off", || slow.write(b"z").is_err());
    idle.call(&Call::get("/livez")).ok();
    open_gate(&server);
    assert_each_gets_its_own_answer(waiting);
}

#[test]
fn an_idle_connection_is_closed_in_the_end() {
    let server = Server::scripted().flags("--idle-timeout 1s").start();
    let mut connection = server.connect();
    connection.call(&Call::get("/livez")).ok();
    assert!(connection.is_closed());
}

#[test]
fn at_the_connection_cap_idle_connections_give_way_and_busy_ones_do_not() {
    let server = gated("--max-connections 8");
    let busy = begin_numbered(&server, 0..6);
    server.wait_for_queue(0, 6);
    server.ask(&example()).error_saying(503, "overloaded", "--max-connections");
    let mut idle: Vec<_> = (0..4).map(|_| server.connect()).collect();
    server.get("/healthz").ok();
    assert!(idle[0].is_closed());
    open_gate(&server);
    assert_each_gets_its_own_answer(busy);
}

#[test]
fn clients_cannot_take_the_descriptors_that_a_respawn_needs() {
    let server = Server::scripted().under("prlimit --nofile=128").start();
    let _crowd: Vec<_> = (0..130).map(|_| server.connect()).collect();
    assert!(server.run("restart").status.success());
    assert!(process::descriptors(server.pid()) < 128);
    server.ask(&about("good")).ok();
}
