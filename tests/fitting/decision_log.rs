//! `--decision-log`.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::fit::{assert_fails, run};
use crate::harness::{Call, Server, about, assert_contains, batch_about, example, printed, process};

const LOG: &str = "--decision-log log.jsonl";

fn lines(server: &Server) -> Vec<Value> {
    server.read("log.jsonl").lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn each_state_that_is_answered_on_any_route_gets_a_private_line_that_replays() {
    const TEXT: &str = "a\n{\"format\": 1}\u{2028}\u{85}\u{1b}[2J\u{9b} é";
    let launch = Server::real("decider").file("keys", "secret-key # sales");
    let mut server = launch.flags(&format!("{LOG} --api-key-file keys --max-tokens 400")).start();
    server.key = Some("secret-key".into());
    let reply = server.call(&Call::ask(&about(TEXT)).key("secret-key").header("x-request-id", "first"));
    let states = [json!("b"), json!("long ".repeat(900)), json!({"c": [1]})];
    server.post("/v1/systemone/batch", batch_about(&states).to_string()).ok();
    let options = json!([{"id": "x", "description": "X"}, {"id": "y", "description": "Y"}]);
    server
        .post("/decide", json!({"state": "d", "id": "q", "question": "Q", "options": options}).to_string())
        .ok();
    for route in ["/v1/systemone/count", "/v1/features"] {
        server.post(route, example().to_string()).ok();
    }
    assert_eq!(server.ask(&about("long ".repeat(900))).status, 422);
    assert!(server.run("reload").status.success());

    let lines = lines(&server);
    assert_eq!(
        Value::from_iter(lines.iter().map(|line| line["state"].clone())),
        json!([TEXT, "b", {"c": [1]}, "d"])
    );
    let first = &lines[0];
    assert_eq!(
        json!([first["format"], first["version"], first["id"], first["key"]]),
        json!(["gavel-decisions", 1, "first", "sales"])
    );
    assert_eq!((&first["model"], &first["answers"]), (&reply.ok()["model"], &reply.ok()["answers"]));
    assert_eq!(
        (&first["questions"], first["fingerprint"].as_str()),
        (&example()["questions"], reply.header("x-gavel-fingerprint"))
    );
    let text = server.read("log.jsonl");
    assert!(
        !text.contains("secret-key") && !text.contains(['\u{2028}', '\u{85}', '\u{1b}', '\u{9b}']),
        "{text}"
    );
    assert_eq!(fs::metadata(server.path("log.jsonl")).unwrap().permissions().mode() & 0o777, 0o600);

    // Both commands add to the log that they read.
    let replay = run(&server, "eval log.jsonl --max-changed 0 --api-key-file keys");
    assert_contains(&printed(&replay), "0 of 10 answers changed, in 4 decisions asked again");
    assert!(server.run("reload").status.success());
    assert_contains(
        &printed(&run(&server, "ask Q -i log.jsonl --api-key-file keys")),
        "8 of 8 rows answered",
    );
    server.write("later.jsonl", &text.replace("\"version\":1", "\"version\":2"));
    assert_fails(&server, "eval later.jsonl", "format version 2");
}

#[test]
fn a_full_disk_drops_and_counts_lines_and_fails_no_request() {
    let server = Server::scripted().flags("--decision-log /dev/full").start();
    for _ in 0..3 {
        server.ask(&example()).ok();
    }
    server.wait_for_status("three dropped lines", |status| {
        status["decision_log"] == json!({"written": 0, "dropped": 3})
    });
    assert_contains(&server.get("/metrics").text, "gavel_decision_log_dropped_total 3\n");
}

#[test]
fn a_log_that_nobody_reads_holds_up_no_request() {
    let folder = tempfile::tempdir().unwrap();
    let pipe = folder.path().join("pipe");
    nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::S_IRWXU).unwrap();
    let server = Server::scripted().arg("--decision-log").arg(&pipe).start();
    for _ in 0..300 {
        server.ask(&about("a".repeat(120_000))).ok();
    }
    assert!(server.status()["decision_log"]["dropped"].as_u64() > Some(0));
}

#[test]
fn a_stop_writes_what_is_queued_after_a_torn_line_and_another_kind_of_file_is_refused() {
    let torn = r#"{"format":"gavel-decisions","version":1,"ti"#;
    let mut server = Server::scripted().file("log.jsonl", torn).flags(LOG).start();
    server.ask(&example()).ok();
    process::signal(server.pid(), Signal::SIGTERM);
    assert!(server.wait_for_exit().success());
    let text = server.read("log.jsonl");
    let line: Value = serde_json::from_str(text.strip_prefix(&format!("{torn}\n")).unwrap()).unwrap();
    assert_eq!(line["state"], example()["state"]);
    assert_contains(
        &Server::scripted().file("log.jsonl", "notes").flags(LOG).fail(),
        "is not a decision log",
    );
}
