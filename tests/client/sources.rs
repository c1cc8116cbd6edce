//! A finished output has answers from one model and one set of heads: those that the server has now.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use serde_json::{Value, json};

use crate::harness::assert_contains;
use crate::headed::{ASK, EVAL, FIT, Headed, ROWS, fingerprint, rows};
use crate::json_lines;
use crate::stub::{Stub, nouls, refusal};

#[test]
fn kept_answers_of_another_fingerprint_are_asked_again() {
    let server = Headed::new();
    let desk = &server.stub.desk;
    desk.write("rows.csv", rows(ROWS - 1) + "long 11,no\n");
    desk.run(&format!("{ASK} -o out.jsonl")).fails_saying("11 of 12 rows answered");
    server.swap_head();
    desk.write("rows.csv", rows(ROWS));
    let ran = desk.run(&format!("{ASK} -o out.jsonl"));
    assert_contains(&ran.stderr, "so none was used");
    ran.ok();
    assert_eq!(desk.read("out.jsonl"), desk.run(ASK).ok());
}

#[test]
fn kept_answers_are_checked_even_when_no_row_is_left_to_ask() {
    let server = Headed::new();
    let desk = &server.stub.desk;
    desk.write("rows.csv", rows(ROWS) + "long 12,no\n");
    desk.run(&format!("{ASK} -o out.jsonl")).fails_saying("12 of 13 rows answered");
    server.swap_head();
    desk.write("rows.csv", rows(ROWS));
    desk.run(&format!("{ASK} -o out.jsonl")).ok();
    assert_eq!(desk.read("out.jsonl"), desk.run(ASK).ok());
}

#[test]
fn a_swap_during_ask_leaves_only_the_new_head_in_the_file() {
    let server = Headed::new();
    let desk = &server.stub.desk;
    server.after(5, |state| state.head += 1);
    let ran = desk.run(&format!("{ASK} -j 1 -o out.csv"));
    assert_contains(&ran.stderr, "asking again about 5 rows");
    ran.ok();
    assert_eq!(server.stub.take_bodies().len(), ROWS + 5);
    let output = desk.read("out.csv");
    assert!(output.lines().next().unwrap().contains(",ok.fitted,"), "{output}");
    assert_eq!(output.lines().filter(|line| line.contains(",ok.fitted@1,")).count(), ROWS, "{output}");
}

#[test]
fn a_swap_while_ask_prints_stops_it_before_the_first_new_answer() {
    let server = Headed::new();
    server.after(5, |state| state.head += 1);
    let printed = server.stub.desk.run(&format!("{ASK} -j 1")).fails_saying("stopped at line 7 of rows.csv");
    let heads =
        Vec::from_iter(json_lines(&printed).iter().map(|line| line["answers"]["ok"]["x_fitted"].clone()));
    assert_eq!(heads, ["ok.fitted@0"; 5]);
}

#[test]
fn a_swap_during_eval_leaves_only_the_new_head_in_the_report() {
    let server = Headed::new();
    server.after(5, |state| state.head += 1);
    let run: Value = serde_json::from_str(&server.stub.desk.run(&format!("{EVAL} --json")).ok()).unwrap();
    assert_eq!(run["fingerprint"], fingerprint(1));
    let heads = Vec::from_iter(run["answers"].as_array().unwrap().iter().map(|answer| &answer["fitted"]));
    assert_eq!(heads, ["ok.fitted@1"; ROWS]);
}

#[test]
fn a_swap_during_fit_gives_the_file_of_the_new_server_or_none() {
    let server = Headed::new();
    let desk = &server.stub.desk;
    server.after(5, |state| state.head += 1);
    desk.run(&format!("{FIT} -o swapped.fitted")).ok();
    desk.run(&format!("{FIT} -o calm.fitted")).ok();
    assert_eq!(desk.read("swapped.fitted"), desk.read("calm.fitted"));

    // This falls among the unfitted answers, which come last.
    server.stub.take_bodies();
    desk.run(&format!("{FIT} -o counted.fitted")).ok();
    server.after(server.stub.take_bodies().len() - 2, |state| state.head += 1);
    desk.run(&format!("{FIT} -o late.fitted")).fails_saying("changed during the fit");
    assert!(!desk.has("late.fitted"));
}

#[test]
fn replicas_that_disagree_give_no_output() {
    let calls = AtomicUsize::new(0);
    let stub = Stub::with_headers(move |incoming| {
        let (status, body) = nouls(&incoming.json, 0.75);
        (status, format!("x-gavel-fingerprint: {}\r\n", calls.fetch_add(1, SeqCst)), body)
    });
    stub.desk.run("ask Q -i tickets.csv -o out.csv").fails_saying("keep changing");
    assert!(!stub.desk.has("out.csv"));
}

#[test]
fn without_a_fingerprint_the_models_name_decides() {
    let calls = AtomicUsize::new(0);
    let stub = Stub::new(move |request| {
        let (status, mut body) = nouls(request, 0.75);
        body["model"] = if calls.fetch_add(1, SeqCst) < 2 { "old" } else { "new" }.into();
        (status, body)
    });
    stub.desk.run("ask Q -j 1 -i tickets.csv -o out.jsonl").ok();
    let lines = json_lines(&stub.desk.read("out.jsonl"));
    assert_eq!(Vec::from_iter(lines.iter().map(|line| &line["model"])), ["new"; 6]);
}

#[test]
fn unfitted_bypasses_the_heads_and_their_kept_answers() {
    let server = Headed::new();
    let desk = &server.stub.desk;
    desk.write("rows.csv", rows(2) + "long 2,no\n");
    desk.run(&format!("{ASK} -o out.csv")).fails_saying("2 of 3");
    assert_contains(&desk.read("out.csv"), "ok.fitted@0");
    desk.write("rows.csv", rows(3));
    desk.run(&format!("{ASK} -o out.csv --unfitted")).ok();
    assert!(
        desk.read("out.csv").ends_with(",0.25,,,m@1,,\n") && !desk.read("out.csv").contains("ok.fitted@")
    );
    for args in [format!("{EVAL} --json"), "ask Q --state good".into()] {
        assert_contains(&desk.run(&args).ok(), "ok.fitted@0");
        assert!(!desk.run(&format!("{args} --unfitted")).ok().contains("ok.fitted@"));
    }
}

#[test]
fn a_refusal_that_every_row_would_get_stops_the_run_at_the_first() {
    for (status, code, advice) in [(422, "not_fitted", "--unfitted"), (404, "model_not_found", "")] {
        let message = "the cause; send the header `x-gavel-unfitted: true`";
        let stub = Stub::new(move |_| (status, json!({"error": {"code": code, "message": message}})));
        for args in [
            "ask -q team.json -i messages.csv -j 1 -o out.csv",
            "eval messages.csv -q team.json --column text",
        ] {
            let ran = stub.desk.run(args);
            assert_eq!(ran.stderr.matches("the cause").count(), 1, "{ran:?}");
            assert_contains(&ran.stderr, advice);
            ran.fails_saying("stopped at line 2");
        }
        assert!(!stub.desk.has("out.csv") && !stub.desk.has("out.csv.resume"));
    }
}

#[test]
fn one_state_of_another_form_costs_only_its_row() {
    let stub = Stub::new(|request| {
        let (status, mut body) = refusal(422, "the head learned plain text");
        body["error"]["code"] = "not_fitted".into();
        if request["state"].is_string() { nouls(request, 0.75) } else { (status, body) }
    });
    stub.desk.write("in.jsonl", "{\"text\": [1]}\n{\"text\": \"b\"}\n");
    stub.desk.run("ask Q -i in.jsonl --column text").fails_saying("1 of 2 rows answered");
}
