//! How `eval` and `fit` read a table's labels: numbers, and tables that `ask` wrote.

use serde_json::{Value, json};

use crate::stub::Stub;

const STARS: &str = "stars.csv -q stars.json --column text";

/// Picks the first option of `stars` and of `sign`.
fn stub() -> Stub {
    let stub = Stub::new(|_| {
        let stars = json!({"probabilities": {"0": 1, "1": 0, "2": 0, "3": 0, "4": 0}});
        let sign = json!({"probabilities": {"-ve": 1, "+ve": 0}});
        (200, json!({"model": "stub", "answers": {"stars": stars, "sign": sign}}))
    });
    let stars = json!({"type": "score", "criteria": ["awful", "bad", "fair", "good", "great"]});
    stub.desk.write("stars.json", json!({"stars": stars}).to_string());
    stub.desk.write("sign.json", r#"{"sign": {"type": "choice", "criteria": {"-ve": null, "+ve": null}}}"#);
    stub
}

fn write_stars(stub: &Stub, labels: &str) {
    let rows: String = labels.split(' ').map(|label| format!("review,{label}\n")).collect();
    stub.desk.write("stars.csv", format!("text,stars\n{rows}"));
}

/// The index of each label that `eval` graded, and the line of each row that failed.
fn graded(stub: &Stub, args: &str) -> Value {
    let ran = stub.desk.run(&format!("eval {args} --json"));
    let run: Value = serde_json::from_str(&ran.stdout).unwrap_or_else(|_| panic!("{ran:?}"));
    let column = |list: &str, name: &str| {
        Value::from_iter(run[list].as_array().unwrap().iter().map(|item| item[name].clone()))
    };
    json!([column("answers", "expected"), column("failed", "line")])
}

#[test]
fn numbers_begin_where_the_column_or_the_flag_shows() {
    let stub = stub();
    for (labels, flag, expected) in [
        ("1 2 5 4.0", "", json!([[0, 1, 4, 3], []])),
        ("0 2 4", "", json!([[0, 2, 4], []])),
        ("1 5 7 2.5", "", json!([[0, 4], [4, 5]])),
        ("1 2 4", "--labels-from 1", json!([[0, 1, 3], []])),
        ("1 2 4", "--labels-from 0", json!([[1, 2, 4], []])),
        ("0 5", "--labels-from 1", json!([[4], [2]])),
        ("bad Great 4", "", json!([[1, 4], [4]])),
    ] {
        write_stars(&stub, labels);
        assert_eq!(graded(&stub, &format!("{STARS} {flag}")), expected, "{labels} {flag}");
    }
    stub.desk.run(&format!("eval {STARS}")).fails_saying("only if every label in the column is one");
    stub.desk.write("stars.jsonl", "{\"text\": \"a\", \"stars\": 1}\n{\"text\": \"b\", \"stars\": 5}\n");
    assert_eq!(graded(&stub, &STARS.replace("csv", "jsonl")), json!([[0, 4], []]));
}

#[test]
fn numbers_that_do_not_show_where_they_begin_ask_for_the_flag() {
    let stub = stub();
    for (labels, cause) in [("1 2 3 4", "no 0 and no 5"), ("0 3 5", "both a 0 and a 5")] {
        write_stars(&stub, labels);
        for args in [format!("eval {STARS}"), format!("fit {STARS} -o stars.fitted")] {
            let ran = stub.desk.run(&args);
            assert!(ran.stderr.contains(cause), "{ran:?}");
            ran.fails_saying("--labels-from 0 or --labels-from 1");
        }
    }
    assert!(stub.take_bodies().is_empty());
}

#[test]
fn the_answers_in_a_table_that_ask_wrote_are_not_taken_for_labels() {
    let stub = stub();
    let desk = &stub.desk;
    desk.write("in.csv", "text,right\na,+ve\nb,-ve\n");
    for name in ["out.csv", "out.xlsx"] {
        desk.run(&format!("ask -q sign.json -i in.csv --column text -o {name}")).ok();
        let table = format!("{name} -q sign.json");
        for command in ["eval", "fit -o sign.fitted"] {
            desk.run(&format!("{command} {table} --column text")).fails_saying("give --label sign=COLUMN");
            desk.run(&format!("{command} {table} --label sign=right")).fails_saying("give --column");
        }
        assert_eq!(graded(&stub, &format!("{table} --column text --label sign=right")), json!([[1, 0], []]));
        assert_eq!(graded(&stub, &format!("{table} --column text --label sign=sign")), json!([[0, 0], []]));
    }
    desk.run("ask -q sign.json -i out.csv --column text -o twice.csv").ok();
    desk.run("eval twice.csv -q sign.json --column text").fails_saying("give --label");
}

#[test]
fn labels_that_were_there_before_ask_are_still_labels() {
    let stub = stub();
    stub.desk.write("in.csv", "text,sign\na,+ve\nb,-ve\n");
    stub.desk.run("ask -q sign.json -i in.csv --column text -o out.csv").ok();
    assert_eq!(graded(&stub, "out.csv -q sign.json --column text"), json!([[1, 0], []]));
}

#[test]
fn a_label_that_kept_its_apostrophe_names_its_option() {
    let stub = stub();
    stub.desk.write("in.csv", "text,sign\n'-a,'+ve\n");
    assert_eq!(graded(&stub, "in.csv -q sign.json --column text"), json!([[1], []]));
    assert_eq!(stub.take_states(), ["'-a"], "only a table that `ask` wrote has marks in its text");
}
