//! One key cannot take another's share of the queue, the connections or the memory for bodies.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use crate::harness::{Call, Connection, Launch, Server, about, example, wait_until};
use crate::open_gate;

fn with_two_keys(launch: Launch) -> Server {
    let mut server = launch.file("keys", "flood\nquiet").flags("--api-key-file keys").start();
    server.key = Some("quiet".into());
    server
}

fn gated(flags: &str) -> Server {
    with_two_keys(Server::scripted().file("model/gate", "").flags(flags))
}

fn admitted(server: &Server) -> usize {
    let queue = &server.status()["queue"];
    (queue["waiting"].as_u64().unwrap() + queue["running"].as_u64().unwrap()) as usize
}

/// Sends requests one at a time, so that the server admits them in this order.
fn fill(server: &Server, call: &Call, count: usize) -> Vec<Connection> {
    let send = |number| {
        let connection = server.begin(call);
        wait_until("the request to be admitted", || admitted(server) == number);
        connection
    };
    (1..=count).map(send).collect()
}

#[test]
fn in_a_full_queue_a_quiet_key_takes_the_newest_places_until_the_shares_are_equal() {
    for (flag, words) in [("--max-queue 12", "--max-queue"), ("--max-connections 16", "--max-connections")] {
        let server = gated(flag);
        let flooding = Call::ask(&example()).key("flood");
        let mut flood = fill(&server, &flooding, 12);
        server.call(&flooding).error_saying(503, "overloaded", words);

        let mut quiet = Vec::new();
        for _ in 0..6 {
            quiet.push(server.begin(&Call::ask(&example()).key("quiet")));
            flood.pop().unwrap().reply().error_saying(503, "overloaded", words);
        }
        server.ask(&example()).error_saying(503, "overloaded", words);
        open_gate(&server);
        for mut caller in flood.into_iter().chain(quiet) {
            caller.reply().ok();
        }
        assert_eq!(server.journal("hang-up"), [""; 0], "an eviction says nothing of a caller's patience");
    }
}

#[test]
fn a_quiet_keys_request_reaches_the_backend_while_anothers_wait_for_its_window() {
    let server = gated("");
    let _flood = fill(&server, &Call::ask(&example()).key("flood"), 20);
    let _quiet = server.begin(&Call::ask(&about("quiet")).key("quiet"));
    server.wait_for_queue(12, 9);
    // The front counts a request as running once it is sent, which is before the backend has read it.
    wait_until("nine requests to begin", || server.journal("begin").len() == 9);
    assert_eq!(server.journal("begin")[8], "quiet");
}

#[test]
fn a_large_body_takes_its_memory_from_the_key_whose_uploads_fill_the_pool() {
    const MAX_BODY: usize = 16 << 20;
    let server = with_two_keys(Server::scripted().flags("--body-timeout 1h"));
    let padded = |key| {
        let mut body = example().to_string().into_bytes();
        body.resize(2 << 20, b' ');
        Call::post("/v1/systemone", body).key(key)
    };
    let stalling = Call::new("POST", "/v1/systemone").header("content-length", &MAX_BODY.to_string());
    let stalling = stalling.key("flood").raw_body(vec![b' '; MAX_BODY - 1]);
    let _stalled: Vec<_> = (0..8).map(|_| server.begin(&stalling)).collect();
    server.call(&padded("flood")).error_saying(503, "overloaded", "large bodies");
    server.call(&padded("quiet")).ok();
    server.wait_for_status("one upload to give way", |status| status["requests"]["failed"] == 2);
}

#[test]
fn a_key_that_keeps_every_connection_busy_gives_way_and_a_quiet_keys_idle_one_stays() {
    let server = with_two_keys(Server::scripted().flags("--max-connections 8"));
    let asking = |key| Call::ask(&example()).key(key);
    let mut kept = server.connect();
    kept.call(&asking("quiet")).ok();
    let is_over = AtomicBool::new(false);
    let statuses = thread::scope(|scope| {
        for _ in 0..12 {
            scope.spawn(|| {
                while !is_over.load(Ordering::Relaxed) {
                    let mut connection = server.connect();
                    let mut call = || {
                        connection.write(&asking("flood").to_bytes()).and_then(|()| connection.try_reply())
                    };
                    while !is_over.load(Ordering::Relaxed) {
                        if call().is_err() {
                            break;
                        }
                    }
                }
            });
        }
        // Past the age at which an idle connection may be closed.
        let uptime = || server.status()["uptime_seconds"].as_f64().unwrap();
        let since = uptime();
        wait_until("the flood to go on for a while", || uptime() > since + 1.5);
        let on_kept = kept.write(&asking("quiet").to_bytes()).and_then(|()| kept.try_reply());
        let replies = [on_kept, server.try_call(&asking("quiet"))];
        is_over.store(true, Ordering::Relaxed);
        replies.map(|reply| reply.ok().map(|reply| reply.status))
    });
    assert_eq!(statuses, [Some(200); 2]);
}
