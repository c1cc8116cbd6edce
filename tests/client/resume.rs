//! Interrupted and partly failed runs of `gavel ask`.

use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crate::harness::wait_until;
use crate::json_lines;
use crate::stub::{Stub, nouls, refusal};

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
    wait_until("two records", || desk.read("out.jsonl").lines().count() == 2);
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
    stub.desk.run(&ASK.replace('Q', "Other")).fails_saying("3 of 4");
    assert_eq!(stub.take_bodies().len(), 8);
    stub.desk.write("out.jsonl.resume", "{\"format\":\"gavel-ask-resume\",\"version\":2}\n");
    stub.desk.run(ASK).fails_saying("not in a format that this gavel reads");
}

#[test]
fn a_fault_of_the_whole_server_stops_the_run_and_says_how_to_go_on() {
    let (stub, _) = failing_on_c(401);
    stub.desk.run(ASK).fails_saying("Run the same command again to resume");
    assert_eq!(stub.desk.read("out.jsonl").lines().count(), 2);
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
