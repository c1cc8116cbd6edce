//! What a backend says for the server's log.

use serde_json::Value;

use crate::harness::{Server, about, assert_contains, wait_until};

/// The level and message of each line of a JSON log, once `last` has reached it.
fn logged(server: &Server, last: &str) -> Vec<(String, String)> {
    wait_until("the log line", || server.log().contains(last));
    let lines =
        server.log().lines().map_while(|line| serde_json::from_str(line).ok()).collect::<Vec<Value>>();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    lines.iter().map(|line| (text(&line["level"]), text(&line["message"]))).collect()
}

#[test]
fn a_warning_shows_under_log_level_warn_on_one_clean_line_and_a_remark_does_not() {
    let launch = Server::scripted().file("model/warning", "the weights were not checked");
    let server = launch.flags("--log-format json --log-level warn").start();
    server.ask(&about("log")).ok();
    let expected = ["the weights were not checked", "a warning ERROR  [2Jforged"];
    assert_eq!(logged(&server, "forged"), expected.map(|message| ("WARN".into(), message.into())));
}

#[test]
fn a_flood_of_remarks_is_rationed_and_hides_no_warning() {
    let server = Server::scripted().flags("--log-format json").start();
    server.ask(&about("log-flood")).ok();
    let lines = logged(&server, "a warning after the flood");
    let remarks = lines.iter().filter(|(level, message)| level == "INFO" && message == "one of many");
    assert!((1..1000).contains(&remarks.count()));
    assert_contains(&server.log(), "leaving some of it out");
    server.wait_for_recovery(&[]);
}

#[test]
fn a_first_start_that_warns_and_then_fails_ends_with_its_one_error() {
    let launch =
        Server::scripted().file("model/warning", "the hub is slow").file("model/broken", "no weights");
    let log = launch.flags("--log-level warn").fail();
    let lines: Vec<_> = log.lines().collect();
    assert_eq!(lines[1..], ["error: no weights"], "{log}");
    assert_contains(lines[0], "WARN the hub is slow");
}

#[test]
fn the_detail_of_a_failed_job_reaches_the_log_and_not_the_caller() {
    let server = Server::scripted().start();
    let message = server.ask(&about("fail")).error(500, "internal");
    assert_eq!(message, "the backend could not answer this request; the server's log has the cause");
    let detail = format!("cannot read {}", server.path("model").display());
    wait_until("the detail to be logged", || server.log().contains(&detail));
    server.wait_for_recovery(&[]);
}
