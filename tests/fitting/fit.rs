//! The `fit` command. The checkpoints are random, but even they can tell one repeated word from another.

use std::os::unix::fs::PermissionsExt;
use std::process::Output;

use serde_json::{Value, json};

use crate::harness::{Launch, Server, assert_contains, gavel, printed};

pub const FIT: &str = "fit labels.csv --questions questions.json --column text --output out.fitted";
const WORDS: [&str; 3] = ["parcel", "refund", "ticket"];

pub fn questions() -> Value {
    json!({
        "word": {"type": "choice", "instructions": "Which?", "criteria": {"a": null, "b": null, "c": null}},
        "first": {"type": "noul", "instructions": "First?"},
        "place": {"type": "score", "instructions": "Where?", "criteria": ["1", "2", "3"]},
    })
}

pub fn table(numbers: std::ops::Range<usize>) -> String {
    let row = |number: usize| {
        let class = number % 3;
        let text = format!("{} {number}", format!("{} ", WORDS[class]).repeat(12));
        format!("{text},{},{},{}\n", ["a", "b", "c"][class], class == 0, class + 1)
    };
    "text,word,first,place\n".to_owned() + &numbers.map(row).collect::<String>()
}

pub fn desk(model: &str) -> Launch {
    Server::real(model).file("questions.json", &questions().to_string()).file("labels.csv", &table(0..60))
}

pub fn run(server: &Server, args: &str) -> Output {
    let mut command = gavel();
    command
        .args(args.split_whitespace())
        .env("GAVEL_URL", server.url())
        .env("XDG_CACHE_HOME", server.path("cache"));
    command.current_dir(server.path("")).output().unwrap()
}

#[track_caller]
pub fn report(server: &Server, args: &str) -> Value {
    let output = run(server, &format!("{args} --json"));
    assert!(output.status.success(), "{}", printed(&output));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[track_caller]
pub fn assert_fails(server: &Server, args: &str, words: &str) {
    let output = run(server, args);
    assert_eq!(output.status.code(), Some(1), "{}", printed(&output));
    assert_contains(&printed(&output), words);
}

fn requests_for_features(server: &Server) -> u64 {
    let metrics = server.get("/metrics").text;
    let count = metrics
        .lines()
        .find_map(|line| line.strip_prefix(r#"gavel_requests_total{route="/v1/features",code="200"} "#));
    count.map_or(0, |count| count.parse().unwrap())
}

#[test]
fn heads_of_each_type_learn_their_labels_and_answer_new_rows() {
    let server = desk("llama").start();
    let fitted = report(&server, FIT);
    assert!(!server.path("out.fitted.resume").exists());
    assert!(WORDS.iter().all(|word| !server.read("out.fitted").contains(word)));
    for question in fitted["questions"].as_array().unwrap() {
        assert!(question["accuracy"].as_f64().unwrap() > 0.9 && question["helped"] == true, "{question}");
        assert_eq!(question["unfitted"]["rows"], 50);
    }

    let served =
        desk("llama").arg("--fitted").arg(server.path("out.fitted")).file("new.csv", &table(60..90)).start();
    let run = report(&served, "eval new.csv --questions questions.json --column text");
    assert_eq!(run["by_question"].as_array().unwrap().len(), 3);
    assert!(run["overall"]["accuracy"].as_f64().unwrap() > 0.9, "{:#}", run["overall"]);
    assert_eq!(run["flags"], "", "no flag changes a head's temperature");
    assert_eq!(report(&served, FIT), fitted, "the heads that are served are bypassed");
}

#[test]
fn an_embedding_model_gets_heads_of_each_type_and_is_compared_only_on_its_choice() {
    let server = desk("embedding/roberta").start();
    let output = run(&server, &format!("{FIT} --json"));
    assert!(output.status.success() && !printed(&output).contains("warning"), "{}", printed(&output));
    let fitted: Value = serde_json::from_slice(&output.stdout).unwrap();
    let compared =
        fitted["questions"].as_array().unwrap().iter().map(|question| question["unfitted"].is_object());
    assert_eq!(Vec::from_iter(compared), [true, false, false]);

    let launch = desk("embedding/roberta").arg("--fitted").arg(server.path("out.fitted"));
    let served = launch.file("new.csv", &table(60..90)).start();
    let run = report(&served, "eval new.csv --questions questions.json --column text");
    assert!(run["overall"]["accuracy"].as_f64().unwrap() > 0.9, "{:#}", run["overall"]);
}

#[test]
fn the_same_labels_give_the_same_file_in_any_order_and_from_labelled_requests() {
    let server = desk("decider").start();
    let args = format!("{FIT} --label word=word --sample 0");
    report(&server, &args);
    let first = server.read("out.fitted");
    let labels = server.read("labels.csv");
    let (header, rows) = labels.split_once('\n').unwrap();
    server.write("labels.csv", &format!("{header}\n{}", Vec::from_iter(rows.lines().rev()).join("\n")));
    report(&server, &format!("{args} -j 1"));
    assert_eq!(server.read("out.fitted"), first);

    let request = |row: &str| {
        let cells: Vec<_> = row.split(',').collect();
        format!("{}\n", json!({"state": cells[0], "questions": questions(), "expected": {"word": cells[1]}}))
    };
    server.write("labels.jsonl", &rows.lines().map(request).collect::<String>());
    report(&server, "fit labels.jsonl --output out.fitted --sample 0");
    assert_eq!(server.read("out.fitted"), first);
}

#[test]
fn a_run_that_lost_a_row_resumes_from_a_private_file_and_asks_only_for_that_row() {
    let server = desk("decider").flags("--max-tokens 300").start();
    let args = format!("{FIT} --sample 0");
    server.write("labels.csv", &(table(0..59) + &"long ".repeat(900) + ",c,false,3\n"));
    assert_fails(&server, &args, "labels.csv, line 61: the server answered 422");
    assert_eq!(server.path("out.fitted.resume").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let kept = server.read("out.fitted.resume");
    server.write("out.fitted.resume", &kept[..kept.len() - 20]);

    server.write("labels.csv", &table(0..60));
    let before = requests_for_features(&server);
    assert_contains(&printed(&run(&server, &args)), "It supplied");
    assert_eq!(
        requests_for_features(&server) - before,
        3,
        "the probe, the text that was cut short, and the mended one"
    );
    assert!(!server.path("out.fitted.resume").exists());
    let resumed = server.read("out.fitted");
    report(&server, &args);
    assert_eq!(server.read("out.fitted"), resumed);

    let other = desk("decider").flags("--precision int8").file("out.fitted.resume", &kept).start();
    assert_contains(&printed(&run(&other, &args)), "so none was used");
}

#[test]
fn labels_that_cannot_be_learned_are_refused_before_the_model_is_asked() {
    let server = desk("decider").start();
    for (rows, words) in [
        ("", "labels.csv holds no rows"),
        ("text,word\n", "labels.csv holds no rows"),
        ("text,word\nx,\n", "no row of labels.csv has a label"),
        ("text,word\nx,a\n", "it has only `a` (1)"),
        ("text,word\nx,a\ny,a\nz,a\n", "it has only `a` (3)"),
        ("text,word\nw,a\nx,a\ny,b\nz,b\nv,d\n", "line 6: expected `d` for `word`: not one of a, b, c"),
        ("text,place\nx,0\n", "expected `0` for `place`: not one of 1, 2, 3"),
        ("text,team\nx,a\n", "give --label QUESTION=COLUMN"),
    ] {
        server.write("labels.csv", rows);
        assert_fails(&server, FIT, words);
    }
    server.write("labels.csv", &table(0..9));
    assert_fails(&server, &format!("{FIT} --label word=text"), "would give the answer away");
    assert_fails(&server, &format!("{FIT} --label wrd=word"), "QUESTION is one of word, first, place");
    assert_fails(&server, &FIT.replace("out.fitted", "labels.csv"), "is an input");
    server.write("out.fitted", "precious");
    assert_fails(&server, FIT, "is not a fitted file");
    assert_eq!(requests_for_features(&server), 0);
    server.remove("out.fitted");
    server.write("labels.csv", "text,word\nx,a\nx,a\ny,b\ny,b\n");
    assert_fails(&server, FIT, "two different rows, and it has only `a` (1), `b` (1)");
    assert_fails(&desk("intern").start(), FIT, "the `intern` layout");
}

#[test]
fn rare_options_are_named_and_labels_that_say_nothing_do_not_help() {
    let server = desk("decider").start();
    let rows: String = (0..40)
        .map(|number| format!("message {number},{}\n", if number % 13 == 5 { "b" } else { "a" }))
        .collect();
    server.write("labels.csv", &format!("text,word\n{rows}"));
    let said = printed(&run(&server, &format!("{FIT} --sample 0")));
    for words in [
        "will never answer: `c` (0)",
        "too few labels, under 5: `b` (3)",
        "92.5%  `a`",
        "Fitting did not help",
    ] {
        assert_contains(&said, words);
    }
}

#[test]
fn ask_stops_at_a_question_or_a_state_that_a_head_did_not_learn_unless_it_is_unfitted() {
    let server = desk("llama").start();
    report(&server, &format!("{FIT} --sample 0"));
    let served = desk("llama").arg("--fitted").arg(server.path("out.fitted")).start();
    served.write("reworded.json", &questions().to_string().replace("Which?", "Which one?"));
    served.write(
        "padded.json",
        &questions().to_string().replace("Which?", "Which? ").replace("\"b\"", "\" b\""),
    );
    for flags in ["-q reworded.json --column text", "-q questions.json"] {
        let args = format!("ask -i labels.csv {flags}");
        assert_fails(&served, &args, "stopped at line 2 of labels.csv: the server answered 422");
        let unfitted = run(&served, &format!("{args} --unfitted"));
        assert!(
            unfitted.status.success() && !printed(&unfitted).contains("x_fitted"),
            "{}",
            printed(&unfitted)
        );
    }
    let run = report(&served, "eval labels.csv -q padded.json --column text --label word=word");
    assert!(run["overall"]["accuracy"].as_f64().unwrap() > 0.9, "{:#}", run["overall"]);
    assert_contains(run["by_question"][0]["fitted"].as_str().unwrap(), "out.fitted@");
}

#[test]
fn a_head_that_is_served_between_two_runs_of_ask_answers_every_row() {
    const ASK: &str = "ask -i new.csv -q questions.json --column text";
    let server = desk("decider").flags("--max-tokens 300").start();
    server.write("new.csv", &(table(60..65) + &"long ".repeat(900) + ",c,false,3\n"));
    assert_fails(&server, &format!("{ASK} -o out.jsonl"), "5 of 6 rows answered");
    report(&server, &format!("{FIT} --sample 0"));
    let served = desk("decider").arg("--fitted").arg(server.path("out.fitted")).start();
    server.write("new.csv", &table(60..66));
    let again = run(&server, &format!("{ASK} -o out.jsonl --url {}", served.url()));
    assert!(again.status.success(), "{}", printed(&again));
    assert_eq!(server.read("out.jsonl").matches("out.fitted@").count(), 6 * 3);
}
