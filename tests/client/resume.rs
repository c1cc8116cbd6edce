//! Interrupted and partly failed runs of `gavel ask` and `gavel eval`.

use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use nix::sys::signal::Signal;

use crate::harness::{Server, assert_contains, process, wait_until};
use crate::stub::{Stub, nouls, refusal};
use crate::{Desk, json_lines};

const ASK: &str = "ask Q -j 1 -i records.csv --column text -o out.jsonl";

/// A stub whose record `c` gets this status until the flag is cleared.
fn failing_on_c(status: u16) -> (Stub, Arc<AtomicBool>) {
    let failing = Arc::new(AtomicBool::new(true));
    let flag = failing.clone();
    let stub = Stub::new(move |request| {
        if request["state"] == "c" && flag.load(SeqCst) {
            refusal(status, "no")
        } else {
            // This sum needs all 17 digits, so any rounding in the journal would show.
            nouls(request, 0.1 + 0.2)
        }
    });
    stub.desk.write("records.csv", "text\na\nb\nc\nd\n");
    (stub, failing)
}

#[test]
fn a_killed_run_resumes_to_the_same_output_without_asking_twice() {
    let (stub, failing) = failing_on_c(503);
    let desk = &stub.desk;
    let mut first = desk.command(ASK).stderr(Stdio::null()).spawn().unwrap();
    wait_until("two records", || desk.read("out.jsonl.resume").lines().count() == 3);
    desk.run(ASK).fails_saying("another `gavel ask` is writing");
    first.kill().unwrap();
    first.wait().unwrap();
    desk.write("out.jsonl.resume", desk.read("out.jsonl.resume") + "{\"request\":\"cut sho");

    failing.store(false, SeqCst);
    desk.run(ASK).ok();
    assert_eq!(
        stub.take_states().into_iter().filter(|state| state != "c").collect::<Vec<_>>(),
        ["a", "b", "d"]
    );
    assert_eq!(desk.read("out.jsonl.resume"), "");
    assert_eq!(desk.read("out.jsonl"), desk.run("ask Q -i records.csv --column text").ok());
}

#[test]
fn after_a_record_is_mended_only_that_record_is_asked() {
    let (stub, _) = failing_on_c(422);
    stub.desk.run(ASK).fails_saying("records.csv, line 4: the server answered 422");
    stub.take_bodies();
    stub.desk.write("records.csv", "text\nd\na\nb\nmended\n");
    stub.desk.run(ASK).ok();
    assert_eq!(stub.take_states(), ["mended"]);
    let records = json_lines(&stub.desk.read("out.jsonl"));
    assert_eq!(
        Vec::from_iter(records.iter().map(|record| &record["input"]["text"])),
        ["d", "a", "b", "mended"]
    );
}

#[test]
fn answers_to_another_question_or_in_another_format_are_never_reused() {
    let (stub, _) = failing_on_c(422);
    stub.desk.run(ASK).fails_saying("3 of 4");
    stub.desk.run(&ASK.replace('Q', "Other")).fails_saying("so none was used");
    assert_eq!(stub.take_bodies().len(), 8);
    // The only new row is refused, so one of the three is asked again to see what the server is now.
    stub.desk.run(ASK).fails_saying("It supplied 2 answers");
    stub.desk.write("out.jsonl.resume", "{\"format\":\"gavel-ask-resume\",\"version\":3}\n");
    stub.desk.run(ASK).fails_saying("not in a format that this gavel reads; --fresh");
    stub.desk.run(&format!("{ASK} --fresh --overwrite")).fails_saying("3 of 4");
}

#[test]
fn a_fault_of_the_whole_server_stops_the_run_and_says_how_to_go_on() {
    let (stub, _) = failing_on_c(401);
    stub.desk.run(ASK).fails_saying("Run the same command again to resume");
    assert!(!stub.desk.has("out.jsonl"));
}

#[test]
fn giving_up_on_the_server_ends_the_waiting_of_every_record() {
    let stub = Stub::new(|request| refusal(if request["state"] == "a" { 401 } else { 503 }, "no"));
    stub.desk.write("records.csv", "text\na\nb\nc\n");
    stub.desk.run(ASK).fails_saying("stopped at line 2");
    assert!(stub.take_bodies().len() <= 3);
}

#[test]
fn no_input_and_no_finished_output_is_overwritten_unasked() {
    let desk = Stub::agreeable().desk;
    desk.write("records.csv", "text\na\n");
    desk.run("ask Q -i records.csv -o ./records.csv --overwrite").fails_saying("is an input");
    desk.write("out.jsonl", "precious");
    desk.run(ASK).fails_saying("--overwrite");
    assert_eq!([desk.read("records.csv"), desk.read("out.jsonl")], ["text\na\n", "precious"]);
    desk.run(&format!("{ASK} --overwrite")).ok();
    assert_eq!(json_lines(&desk.read("out.jsonl")).len(), 1);
}

#[test]
fn an_eval_that_was_cut_short_asks_only_for_the_rest() {
    const EVAL: &str = "eval records.csv --questions q.json --column text --save run.json";
    let (stub, failing) = failing_on_c(401);
    stub.desk.write("q.json", r#"{"ok": {"type": "noul", "instructions": "Q"}}"#);
    stub.desk.write("records.csv", "text,ok\na,no\nb,no\nc,yes\n");
    stub.desk.run(EVAL).fails_saying("Run the same command again to resume");
    stub.take_bodies();
    failing.store(false, SeqCst);
    assert_contains(&stub.desk.run(EVAL).ok(), "3 of 3 rows answered");
    assert_eq!(stub.take_states(), ["c"]);
    assert!(!stub.desk.folder.path().join("run.json.resume").exists());
}

#[test]
fn an_eval_of_gavel_resumes_without_save_too() {
    let server = Server::scripted().start();
    let desk = Desk::new(server.url());
    desk.write("q.json", r#"{"ok": {"type": "noul", "instructions": "Q"}}"#);
    desk.write("records.csv", "text,ok\na,no\nb,no\nhang,yes\n");
    let args = "eval records.csv --questions q.json --column text";
    let mut first = desk.command(args).stdout(Stdio::null()).spawn().unwrap();
    wait_until("the third record", || server.journal("run").len() == 3);
    first.kill().unwrap();
    first.wait().unwrap();
    process::signal(server.backend_pid(), Signal::SIGKILL);
    server.wait_for_status("a respawn", |status| {
        status["restarts"] == 1 && status["backend"]["state"] == "ready"
    });
    desk.write("records.csv", "text,ok\na,no\nb,no\nc,yes\n");
    assert_contains(&desk.run(args).stderr, "It supplied 2 answers");
    assert!(!desk.run(args).stderr.contains("Resuming"), "a run that has finished keeps nothing");
}
