//! What `ask` adds to a table, and what `eval` makes of a labelled one.

use serde_json::{Value, json};

use crate::harness::assert_contains;
use crate::json_lines;
use crate::stub::Stub;

const EVAL: &str = "eval labels.csv --questions q.json --column text --label team=category";

/// Its answer to `team` is the first letter of the state, with the confidence that follows. It doubts `urgent`.
fn router() -> Stub {
    let stub = Stub::new(|request| {
        let state = request["state"].as_str().unwrap_or("a 0");
        let confidence: f64 = state.split(' ').nth(1).unwrap().parse().unwrap();
        let mut probabilities = json!({"a": 0.125, "b": 0.25, "c": 0.125});
        probabilities[&state[..1]] = 0.625.into();
        let team = json!({"probabilities": probabilities, "confidence": confidence});
        (200, json!({"model": "stub", "answers": {"team": team, "urgent": {"noul": 0.25}}}))
    });
    let team = json!({"type": "choice", "criteria": {"a": null, "b": null, "c": null}});
    stub.desk
        .write("q.json", json!({"team": team, "urgent": {"type": "noul", "instructions": "Q"}}).to_string());
    stub
}

fn evaluate(stub: &Stub, args: &str) -> Value {
    serde_json::from_str(&stub.desk.run(&format!("{args} --json")).ok()).unwrap()
}

#[test]
fn each_questions_columns_stand_together_and_a_threshold_marks_the_unsure_and_the_unanswered() {
    let desk = router().desk;
    desk.write("in.csv", "id,text\n1,a 0.8\n2,b 0.79\n3\n");
    let ran = desk.run("ask -q q.json -i in.csv --column text --threshold team=80% -o out.csv");
    assert_contains(&ran.stderr, "2 rows marked for review");
    let expected = "\u{feff}id,text,team,team.probability,team.confidence,team.second,team.fitted,team.familiarity,\
                    urgent,urgent.probability,urgent.yes,urgent.fitted,urgent.familiarity,needs_review,model,error,row\n\
                    1,a 0.8,a,0.625,0.8,b,,,no,0.75,0.25,,,no,stub,,\n\
                    2,b 0.79,b,0.625,0.79,a,,,no,0.75,0.25,,,yes,stub,,\n\
                    3,,,,,,,,,,,,,yes,,empty,\n";
    assert_eq!(desk.read("out.csv"), expected);

    desk.write("in.csv", "text\na 0.9\n");
    let verdict = |flags: &str| {
        json_lines(&desk.run(&format!("ask -q q.json -i in.csv --column text {flags}")).ok())[0]["needs_review"].take()
    };
    assert_eq!(verdict("--threshold 0.8"), true);
    assert_eq!(verdict("--threshold urgent=0.7 --threshold 0.8"), false);
    assert_eq!(verdict(""), Value::Null);
    desk.run("ask -q q.json -i in.csv --threshold taem=0.5").fails_saying("no question `taem`");
}

#[test]
fn eval_shows_each_questions_mistakes() {
    let stub = router();
    stub.desk.write(
        "labels.csv",
        "ID;text;category\n1;a 0.9;a\n2;a 0.6;B\n3;a 0.95 =x;b\n4;b 0.9;b\n5;b 0.2;c\n6;a 0;\n",
    );
    let run = evaluate(&stub, &format!("{EVAL} --wrong wrong.csv"));
    assert_eq!(run["rows"], 5);
    let [team] = &run["by_question"].as_array().unwrap()[..] else { panic!("only `team` has labels") };
    assert_eq!(team["accuracy"], 0.4);
    assert_eq!(team["commonest_label"], json!({"option": "b", "count": 3, "share": 0.6}));
    let by_option = json!([
        {"option": "a", "labels": 1, "answers": 3, "precision": 1.0 / 3.0, "recall": 1.0},
        {"option": "b", "labels": 3, "answers": 2, "precision": 0.5, "recall": 1.0 / 3.0},
        {"option": "c", "labels": 1, "answers": 0, "precision": null, "recall": 0.0},
    ]);
    assert_eq!(team["by_option"], by_option);
    assert_eq!(team["confusions"][0], json!({"expected": "b", "answered": "a", "count": 2}));
    assert_eq!(
        team["coverage"][5],
        json!({"confidence": 0.9, "accepted": 3, "coverage": 0.6, "error_rate": 1.0 / 3.0})
    );
    let wrong = stub.desk.read("wrong.csv");
    assert_eq!(wrong.lines().nth(1), Some("4,3,team,b,a,0.95,0.625,0.25,a 0.95 =x"));
    assert_eq!(wrong.lines().count(), 4);
    assert_contains(&stub.desk.run(EVAL).ok(), "no better than always answering the commonest label");
}

#[test]
fn a_whole_row_is_sent_without_its_labels() {
    let stub = router();
    stub.desk.write("labels.csv", "subject,team,urgent\nHello,a,Y\n");
    assert_eq!(evaluate(&stub, "eval labels.csv --questions q.json")["overall"]["answers"], 2);
    assert_eq!(stub.take_states(), [json!({"subject": "Hello"})]);
    stub.desk.run("eval labels.csv").fails_saying("a table needs --questions");
}

#[test]
fn a_model_that_gives_one_answer_is_told_so_and_gets_no_advice_on_temperature() {
    let stub = router();
    let rows = (0..160).map(|row| {
        format!("{} 0.5 {row},{}\n", if row == 7 { "c" } else { "a" }, ["a", "b", "b", "c"][row % 4])
    });
    stub.desk.write("labels.csv", "text,category\n".to_owned() + &rows.collect::<String>());
    let report = stub.desk.run(&format!("{EVAL} -j 8")).ok();
    assert_contains(
        &report,
        "the commonest label, `b`, has 50.0%\n  The model answers `a` for 159 of 160 rows",
    );
    assert!(!report.contains("Temperature:"), "{report}");
}
