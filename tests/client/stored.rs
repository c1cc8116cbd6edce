//! Files that an earlier release wrote. They are never written again.

use serde_json::Value;

use crate::harness::{assert_contains, fixture};
use crate::stub::{Stub, refusal};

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

#[test]
fn a_version_1_resume_file_gives_its_releases_columns_without_a_request() {
    let stub = Stub::new(|_| refusal(401, "no"));
    stub.desk.write("out.csv.resume", stored("ask-1.resume"));
    let ran = stub.desk.run("ask -q questions.json -i tickets.csv --column text -o out.csv");
    assert_contains(&ran.stderr, "Resuming with 6 answers");
    ran.ok();
    let output = stub.desk.read("out.csv");
    assert_eq!(output.lines().count(), stored("ask-1.csv").lines().count());
    for (now, then) in output.lines().zip(stored("ask-1.csv").lines()) {
        assert!(now.starts_with(then), "{now}\n{then}");
    }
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
