//! Planning runs beside the device, so requests that are slow to refuse hold up no other.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;

use serde_json::json;

use crate::harness::{Call, Server, about, assert_contains, example, wait_until};
use crate::{changed_fixture, passes};

#[test]
fn a_small_request_is_answered_while_two_clients_loop_on_requests_over_max_tokens() {
    let server = Server::real("decider").flags("--max-tokens 2048 --request-timeout 30s").start();
    let too_long = about("Parcel 7 is late. ".repeat(6000));
    let refusals = AtomicUsize::new(0);
    let is_over = AtomicBool::new(false);
    let replies = thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                while !is_over.load(Ordering::Relaxed) {
                    server.ask(&too_long).error(422, "too_long");
                    refusals.fetch_add(1, Ordering::Relaxed);
                }
            });
        }
        wait_until("the loops to be under way", || refusals.load(Ordering::Relaxed) >= 2);
        let replies = [(); 5].map(|()| server.ask(&example()).status);
        is_over.store(true, Ordering::Relaxed);
        replies
    });
    assert_eq!(replies, [200; 5]);
    server.wait_for_recovery(&[]);
}

#[test]
fn a_long_bidirectional_block_holds_nobody_up_and_stops_when_its_caller_hangs_up() {
    let model = changed_fixture("d3", "decision_config.json", json!({"attention_mode": "prefix_bidir"}));
    let server = Server::real(model.path()).start();
    let long = server.begin(&Call::ask(&about("7".repeat(30_000))));
    wait_until("the block to begin", || passes(&server) > 0);
    server.ask(&example()).ok();
    assert_eq!(server.status()["requests"]["answered"], 1);

    drop(long);
    server.wait_for_queue(0, 0);
    let metrics = server.get("/metrics").text;
    let computed =
        metrics.lines().find_map(|line| line.strip_prefix("gavel_pass_tokens_sum ")?.parse::<f64>().ok());
    assert!(computed.unwrap() < 29_000.0, "the block ran to its end");
}

#[test]
fn the_backends_warnings_are_logged_as_warnings() {
    let model = changed_fixture("decider", "config.json", json!({}));
    std::fs::write(model.path().join("SHA256SUMS"), format!("{}  README.md\n", "0".repeat(64))).unwrap();
    let server = Server::real(model.path()).flags("--log-level warn").start();
    wait_until("the warning", || server.log().contains("not checked"));
    assert_contains(server.log().lines().find(|line| line.contains("not checked")).unwrap(), "WARN");
}
