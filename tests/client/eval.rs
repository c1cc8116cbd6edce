//! `gavel eval`. The stub's probability of yes is written in each record's state, so every figure is known.

use serde_json::{Value, json};

use crate::harness::{Server, assert_contains};
use crate::stub::{Stub, nouls};
use crate::{Desk, json_lines};

/// A stub and its `records.jsonl`, from groups of a probability, a label and a count.
fn labelled(groups: &[(f64, &str, usize)]) -> Desk {
    let desk = Stub::new(|request| nouls(request, request["state"]["p"].as_f64().unwrap())).desk;
    let labels = groups.iter().flat_map(|&(p, expected, count)| vec![(p, expected); count]);
    let records = labels.enumerate().map(|(n, (p, expected))| {
        let question = json!({"type": "noul", "instructions": "Q"});
        format!("{}\n", json!({"state": {"n": n, "p": p}, "question": question, "expected": expected}))
    });
    desk.write("records.jsonl", records.collect::<String>());
    desk
}

#[track_caller]
fn evaluate(desk: &Desk, args: &str) -> Value {
    serde_json::from_str(&desk.run(&format!("eval --json {args}")).ok()).unwrap()
}

#[track_caller]
fn assert_near(value: &Value, expected: f64) {
    assert!((value.as_f64().unwrap() - expected).abs() < 1e-3, "{value} is not {expected}");
}

#[test]
fn the_figures_follow_their_definitions() {
    let desk = labelled(&[(0.95, "yes", 3), (0.95, "no", 1), (0.35, "no", 1)]);
    let overall = &evaluate(&desk, "records.jsonl")["overall"];
    assert_near(&overall["accuracy"], 0.8);
    assert_near(&overall["brier"], 2.0 * (3.0 * 0.05 * 0.05 + 0.95 * 0.95 + 0.35 * 0.35) / 5.0);
    assert_near(&overall["calibration_error"], (4.0 * 0.2 + 0.35) / 5.0);
    let report = desk.run("eval records.jsonl").ok();
    assert_contains(&report, "noul          5     80.0%   0.413              0.230");
    assert_contains(&report, "0.9 to 1.0             4    95.0%   75.0%  │██████████████████████▌     ● │");
}

#[test]
fn the_factor_turns_the_claimed_odds_into_the_true_ones() {
    // Odds of 9 are claimed and odds of 3 are true, and the square root of 9 is 3.
    let run = evaluate(&labelled(&[(0.9, "yes", 6), (0.9, "no", 2)]), "records.jsonl");
    assert_near(&run["by_type"]["noul"]["temperature"]["factor"], 2.0);
    assert_eq!(run["flags"], "", "this server does not tell its temperature");
    assert_contains(&labelled(&[(0.6, "yes", 4)]).run("eval records.jsonl").ok(), "No temperature fits noul");
}

#[test]
fn serving_with_the_suggested_flags_leaves_nothing_to_fit() {
    let first = Server::real("decider").start();
    let desk = Desk::new(first.url());
    // The checkpoint is random, and no temperature fits answers that are no better than chance or never
    // wrong. So its own answers become the labels, and those of the first two records are made wrong.
    let answers = evaluate(&desk, "labelled.jsonl")["answers"].take();
    let mut records = json_lines(&desk.read("labelled.jsonl"));
    for answer in answers.as_array().unwrap() {
        let line = answer["line"].as_u64().unwrap() as usize;
        let question = answer["question"].as_str().unwrap();
        let probabilities: Vec<f64> = serde_json::from_value(answer["probabilities"].clone()).unwrap();
        let top = gavel_protocol::first_maximum(&probabilities);
        let label = if line <= 2 { (top + 1) % probabilities.len() } else { top };
        records[line - 1]["expected"][question] = label.into();
    }
    desk.write("records.jsonl", records.iter().map(|record| format!("{record}\n")).collect::<String>());

    let before = evaluate(&desk, "records.jsonl");
    let flags = before["flags"].as_str().unwrap();
    assert_eq!(flags.matches("--temperature").count(), 3, "{:#}", before["by_type"]);
    let second = Server::real("decider").flags(flags).start();
    let after = evaluate(&desk, &format!("records.jsonl --url {}", second.url()));
    for kind in ["choice", "noul", "score"] {
        let factor = after["by_type"][kind]["temperature"]["factor"].as_f64().unwrap();
        assert!((factor - 1.0).abs() < 0.01, "{kind} with {flags}: {factor}");
    }
}

#[test]
fn the_threshold_shuts_out_the_unreliable_answers() {
    let desk = labelled(&[(0.02, "no", 60), (0.7, "yes", 15), (0.7, "no", 15)]);
    let threshold = |target| {
        evaluate(&desk, &format!("records.jsonl --target-error {target}"))["by_type"]["noul"]["threshold"]
            .take()
    };
    let found = threshold("10%");
    assert_eq!(found["confidence"], 0.701);
    assert_eq!(found["error_rate"], 0.0);
    assert_eq!((&found["accepted"], &found["estimate"]["accepted"]), (&json!(60), &json!(60)));
    assert_near(&found["estimate"]["error_rate_high"], 0.060);
}

#[test]
fn a_target_that_the_answers_only_just_meet_gets_its_threshold_and_how_sure_that_is() {
    let desk = labelled(&[(0.9, "yes", 100), (0.9, "no", 5), (0.6, "yes", 50), (0.6, "no", 45)]);
    let expected = "decision=0.601, which keeps 105 of 200, 4.8% wrong (95% interval: 2.1% to 10.7%)";
    assert_contains(&desk.run("eval records.jsonl").ok(), expected);
    assert_contains(&desk.run("eval records.jsonl --target-error 1%").ok(), "there is no threshold");
}

#[test]
fn a_label_is_a_word_a_name_or_an_index_and_a_bad_one_costs_only_its_record() {
    let server = Server::scripted().start();
    let desk = Desk::new(server.url());
    let noul = json!({"type": "noul", "instructions": "Q"});
    let choice = json!({"type": "choice", "criteria": {"b": null, "a": null}});
    let score = json!({"type": "score", "criteria": ["1", "2", "high"]});
    let labels = json!([["Yes", false, "maybe"], ["A ", 0, "c"], [2, "high", "1", 3]]);
    let mut lines = String::new();
    for (question, labels) in [noul, choice, score].into_iter().zip(labels.as_array().unwrap()) {
        for label in labels.as_array().unwrap() {
            let record = json!({"state": "s", "question": question, "labels": [], "expected": label});
            lines += &format!("{record}\n");
        }
    }
    desk.write("records.jsonl", lines);
    let printed = desk.run("eval --json records.jsonl").fails_saying("line 3: expected `maybe`");
    let run: Value = serde_json::from_str(&printed).unwrap();
    let column = |list: &str, name: &str| {
        Value::from_iter(run[list].as_array().unwrap().iter().map(|item| item[name].clone()))
    };
    assert_eq!(column("answers", "expected"), json!([1, 0, 1, 0, 2, 2]));
    assert_eq!(column("failed", "line"), json!([3, 6, 9, 10]));
}

#[test]
fn against_lists_what_changed_wherever_the_records_have_moved() {
    let desk = labelled(&[(0.9, "yes", 1), (0.55, "yes", 1), (0.6, "no", 1)]);
    desk.run("eval records.jsonl --save before.json").ok();
    assert_contains(
        &desk.run("eval records.jsonl --against before.json --max-changed 0").ok(),
        "0 of 3 answers changed",
    );

    let upgraded = Stub::new(|request| nouls(request, request["state"]["p"].as_f64().unwrap() - 0.25));
    desk.write("records.jsonl", Vec::from_iter(desk.read("records.jsonl").lines().rev()).join("\n"));
    let args =
        format!("eval records.jsonl --against before.json --max-changed 1 --url {}", upgraded.desk.url);
    let report = desk.run(&args).fails_saying("2 answers changed");
    assert_contains(&report, "fixed   line 1 decision: yes 60.0% -> no 65.0%, expected no");
    assert_contains(&report, "broken  line 2 decision: yes 55.0% -> no 70.0%, expected yes");
}

#[test]
fn a_wrong_file_to_read_or_write_is_refused_before_anything_is_asked() {
    let stub = Stub::agreeable();
    stub.desk.write("later.json", r#"{"format": "gavel-eval", "version": 2}"#);
    stub.desk.run("eval labelled.jsonl --against later.json").fails_saying("format version 2");
    stub.desk.run("eval labelled.jsonl --against ticket.json").fails_saying("not a whole run");
    stub.desk.run("eval labelled.jsonl --save labelled.jsonl").fails_saying("is an input");
    stub.desk.run("eval labelled.jsonl --save missing/run.json").fails_saying("cannot write");
    assert!(stub.take_bodies().is_empty());
}
