//! Faults applied from outside: signals on the real backend, and cues to the scripted one.
//!
//! No test asserts a speed. Where order matters, a gate or a frozen process holds things still.

mod blame;
mod builds;
mod clients;
mod clocks;
mod deaths;
#[path = "../harness/mod.rs"]
mod harness;
mod link;
mod logs;
mod operator;
mod restarts;
mod routes;
mod shares;
mod starts;
mod window;

use std::ops::Range;

use harness::{Call, Connection, Server, about};

/// A stall timeout that a loaded machine does not reach by accident.
const SHORT_STALL: &str = "--stall-timeout 2s";

/// Sends a request for each number and leaves the replies unread.
fn begin_numbered(server: &Server, numbers: Range<usize>) -> Vec<(usize, Connection)> {
    numbers.map(|number| (number, server.begin(&Call::ask(&about(format!("good {number}")))))).collect()
}

/// The scripted backend echoes each request's number, which shows that no caller got another's answer.
#[track_caller]
fn assert_each_gets_its_own_answer(callers: Vec<(usize, Connection)>) {
    for (number, mut connection) in callers {
        assert_eq!(connection.reply().ok()["usage"]["input_tokens"], number);
    }
}

/// A scripted server that holds its jobs until [`open_gate`].
fn gated(flags: &str) -> Server {
    Server::scripted().file("model/gate", "").flags(flags).start()
}

fn open_gate(server: &Server) {
    server.remove("model/gate");
}

/// Puts `cue` first in a full window, with seven good requests behind it, and lets them run.
fn run_beside_seven(server: &Server, cue: &str) -> (Connection, Vec<(usize, Connection)>) {
    server.write("model/gate", "");
    let cued = server.begin(&Call::ask(&about(cue)));
    server.wait_for_queue(0, 1);
    let good = begin_numbered(server, 0..7);
    server.wait_for_queue(0, 8);
    open_gate(server);
    (cued, good)
}
