//! A backend with room for only so many bytes of requests.

use crate::harness::{Call, Server, about, example};
use crate::{assert_each_gets_its_own_answer, open_gate};

/// A request whose line is a little over `bytes` long.
fn sized(bytes: usize, number: usize) -> Call {
    Call::ask(&about(format!("{} {number}", "a".repeat(bytes))))
}

#[test]
fn requests_beyond_the_windows_bytes_wait_and_one_that_can_never_fit_gets_422() {
    let server = Server::scripted().file("model/window-bytes", "45000").file("model/gate", "").start();
    let callers: Vec<_> = (0..5).map(|number| (number, server.begin(&sized(10_000, number)))).collect();
    server.wait_for_queue(3, 2);
    server.call(&sized(45_000, 5)).error_saying(422, "too_long", "more memory");
    open_gate(&server);
    assert_each_gets_its_own_answer(callers);
    assert_eq!(server.journal("run").len(), 5);
    server.wait_for_recovery(&[]);
}

#[test]
fn a_waiting_request_that_a_new_backend_has_no_room_for_gets_422_and_holds_nobody_up() {
    let server = Server::scripted().start();
    server.write("model/slow-load", "");
    server.write("model/window-bytes", "5000");
    let restart = server.command("restart").spawn().unwrap();
    server.wait_for_status("the new backend to load", |status| status["backend"]["phase"] == "downloading");
    let mut large = server.begin(&sized(10_000, 0));
    server.wait_for_queue(1, 0);
    let mut small = server.begin(&Call::ask(&example()));
    server.wait_for_queue(2, 0);

    server.remove("model/slow-load");
    large.reply().error_saying(422, "too_long", "more memory");
    small.reply().ok();
    assert!(restart.wait_with_output().unwrap().status.success());
}
