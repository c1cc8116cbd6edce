//! Files that an earlier release wrote. They are never written again.

use std::collections::BTreeMap;

use gavel_protocol::fitted::Fitted;
use serde_json::{Value, json};

use crate::harness::{assert_contains, fixture};
use crate::json_lines;
use crate::stub::{Stub, refusal};

const ASK: &str = "ask -q questions.json -i tickets.csv --column text -o out.csv";
/// That of the server whose answers are in `eval-1.resume`.
const STORED_FINGERPRINT: &str = "ccf1220fff842fc8";

fn stored(name: &str) -> String {
    std::fs::read_to_string(fixture(&format!("stored/{name}"))).unwrap()
}

/// Whether `now` has all that `then` has, and the same.
fn keeps(now: &Value, then: &Value) -> bool {
    match then {
        Value::Object(fields) => fields.iter().all(|(name, then)| keeps(&now[name], then)),
        Value::Array(items) => items.iter().enumerate().all(|(index, then)| keeps(&now[index], then)),
        Value::Number(then) => now.as_f64().is_some_and(|now| (now - then.as_f64().unwrap()).abs() < 1e-9),
        _ => now == then,
    }
}

/// The first response in a stored resume file.
fn first_response(name: &str) -> Value {
    json_lines(&stored(name))[1]["response"].take()
}

/// A server that has this fingerprint, and gives this response to every request.
fn repeating(fingerprint: &'static str, response: Value) -> Stub {
    Stub::with_headers(move |_| (200, format!("x-gavel-fingerprint: {fingerprint}\r\n"), response.clone()))
}

#[test]
fn a_version_1_resume_file_of_ask_gives_its_releases_columns() {
    let kept = json_lines(&stored("ask-1.resume"));
    // Answers were kept as they arrived, so the first row's is found by its probability.
    let first_row = stored("ask-1.csv").lines().nth(1).unwrap().to_owned();
    let is_first =
        |line: &&Value| first_row.contains(&line["response"]["answers"]["mood"]["score"].to_string());
    let stub = repeating("any", kept[1..].iter().find(is_first).unwrap()["response"].clone());
    stub.desk.write("out.csv.resume", stored("ask-1.resume"));
    stub.desk.write("out.csv", stored("ask-1.csv"));
    stub.desk.run(ASK).fails_saying("--overwrite");
    stub.desk.run(&format!("{ASK} --overwrite")).ok();
    assert_eq!(stub.take_bodies().len(), 1, "one row shows what the server is");
    let output = stub.desk.read("out.csv");
    assert_eq!(output.lines().count(), stored("ask-1.csv").lines().count());
    let rows = |text: &str| {
        let mut reader = csv::Reader::from_reader(text.as_bytes());
        reader.deserialize().collect::<Result<Vec<BTreeMap<String, String>>, _>>().unwrap()
    };
    for (now, then) in rows(&output).iter().zip(rows(&stored("ask-1.csv"))) {
        assert!(then.iter().all(|(column, cell)| now[column] == *cell), "{now:?}\n{then:?}");
    }
}

#[test]
fn version_1_answers_of_another_model_or_head_are_asked_again() {
    let mut other_model = first_response("ask-1.resume");
    other_model["model"] = "decider@000000000000".into();
    let mut other_head = first_response("ask-1.resume");
    other_head["answers"]["team"]["x_fitted"] = "team.fitted@000000000000".into();
    for response in [other_model, other_head] {
        let stub = repeating("any", response);
        stub.desk.write("out.csv.resume", stored("ask-1.resume"));
        stub.desk.run(ASK).ok();
        assert_eq!(stub.take_bodies().len(), 6);
        assert_eq!(stub.desk.read("out.csv").matches("@000000000000").count(), 6);
    }
}

#[test]
fn a_version_1_resume_file_of_eval_is_used_on_the_server_that_it_came_from() {
    let then: Value = serde_json::from_str(&stored("eval-1.json")).unwrap();
    for (fingerprint, is_same) in [(STORED_FINGERPRINT, true), ("another", false)] {
        let stub = repeating(fingerprint, first_response("eval-1.resume")["body"].take());
        stub.desk.write("run.json.resume", stored("eval-1.resume"));
        stub.desk.run("eval labelled.jsonl --save run.json").ok();
        assert_eq!(stub.take_bodies().len(), if is_same { 1 } else { 12 });
        let now: Value = serde_json::from_str(&stub.desk.read("run.json")).unwrap();
        assert_eq!(keeps(&now["overall"]["brier"], &then["overall"]["brier"]), is_same);
    }
}

#[test]
fn a_version_1_resume_file_of_fit_is_used_and_a_version_1_fitted_file_is_kept_as_previous() {
    let earlier = Fitted::parse(&stored("decider-1.fitted")).unwrap();
    let width = earlier.heads[0].weights.len() / earlier.heads[0].biases.len();
    let usage = json!({"input_tokens": 1, "output_tokens": 0});
    let trial = json!({"basis": earlier.basis, "features": {"team": vec![0.0; width]}, "usage": usage});
    let stub = repeating("any", trial);
    stub.desk.write("all.fitted.resume", stored("fit-1.resume"));
    stub.desk.write("all.fitted", stored("decider-1.fitted"));
    let report = stub.desk.run("fit labelled.jsonl -o all.fitted --sample 2 --overwrite").ok();
    let (asked, labelled) = (stub.take_states(), json_lines(&stub.desk.read("labelled.jsonl")));
    assert!(labelled.iter().all(|row| !asked.contains(&row["state"])), "no labelled row is read again");
    assert_contains(&report, "Question `urgent` (noul), 12 labels\n  fitted, held out");
    assert_eq!(stub.desk.read("all.fitted.previous"), stored("decider-1.fitted"));
}

#[test]
fn a_version_1_run_is_reported_again_and_compared_without_a_server() {
    let stub = Stub::new(|_| refusal(401, "no"));
    stub.desk.write("run.json", stored("eval-1.json"));
    let now: Value = serde_json::from_str(&stub.desk.run("eval run.json --json").ok()).unwrap();
    assert!(keeps(&now, &serde_json::from_str(&stored("eval-1.json")).unwrap()), "{now:#}");
    let report = stub.desk.run("eval run.json --against run.json --max-changed 0").ok();
    assert_contains(&report, "Question `urgent` (noul)");
    assert_contains(&report, "0 of 36 answers changed");
    assert!(stub.take_bodies().is_empty());
}
