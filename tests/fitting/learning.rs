//! The loop that docs/fit.md walks, and what a served head shows of its traffic.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::fit::{FIT, assert_fails, desk, questions, report, run, table};
use crate::harness::{Server, assert_contains, fixture, printed};

const MODEL: &str = "embedding/roberta";

#[track_caller]
fn succeed(server: &Server, args: &str) -> String {
    let output = if args == "restart" || args == "status" { server.run(args) } else { run(server, args) };
    assert!(output.status.success(), "{args}: {}", printed(&output));
    printed(&output)
}

fn word_answer(server: &Server, state: &str) -> Value {
    server.ask(&json!({"state": state, "questions": {"word": questions()["word"]}})).ok()["answers"]["word"]
        .take()
}

#[test]
fn serve_log_pick_label_fit_replay_switch_and_roll_back() {
    // The first labels have two options the wrong way round.
    let first_labels = table(0..18).replace(",a,", ",x,").replace(",b,", ",a,").replace(",x,", ",b,");
    let launch = desk(MODEL).file("labels.csv", &first_labels).file("traffic.csv", &table(12..120));
    let launch = launch.file("questions.json", &json!({"word": questions()["word"]}).to_string());
    let server = launch.file("gavel.toml", "").flags("--config gavel.toml --decision-log log.jsonl").start();
    succeed(&server, &format!("{FIT} --sample 0"));
    server.write("gavel.toml", "fitted = 'out.fitted'");
    succeed(&server, "restart");
    let parcel = "parcel ".repeat(12) + "500";
    succeed(&server, "ask -q questions.json -i traffic.csv --column text -o answers.csv");
    std::fs::rename(server.path("log.jsonl"), server.path("day.jsonl")).unwrap();
    assert!(server.run("reload").status.success());
    let before = word_answer(&server, &parcel);
    assert_eq!((&before["choice"], server.read("day.jsonl").lines().count()), (&json!("b"), 108));

    let pick = "pick day.jsonl -q questions.json --labelled labels.csv --count 60 -o picked.csv";
    succeed(&server, pick);
    assert_fails(&server, pick, "may hold your labels");
    let picked = server.read("picked.csv");
    let (header, rows) = picked.split_once('\n').unwrap();
    let texts = HashSet::<_>::from_iter(rows.lines().map(|row| row.split(',').nth(2).unwrap()));
    assert_eq!((header, texts.len()), ("\u{feff}time,id,state,word", 60));
    assert!(texts.iter().all(|text| !first_labels.contains(&format!("{text},"))));
    let label =
        |row: &str| ["parcel", "refund", "ticket"].iter().position(|word| row.contains(word)).unwrap();
    let labelled: String =
        rows.lines().map(|row| format!("{row}{}\n", ["a", "b", "c"][label(row)])).collect();
    server.write("picked.csv", &format!("{header}\n{labelled}"));
    server.write("corrections.csv", &table(0..18));
    let fit =
        "fit labels.csv corrections.csv picked.csv --unlabelled day.jsonl -q questions.json --column text";
    let fitted = report(&server, &format!("{fit} -o candidate.fitted"));
    assert_eq!([&fitted["questions"][0]["labels"], &fitted["questions"][0]["unlabelled"]], [78, 42]);

    let candidate = format!("[models.candidate]\nmodel = {:?}\nfitted = 'candidate.fitted'", fixture(MODEL));
    server.write("gavel.toml", &format!("fitted = 'out.fitted'\n{candidate}"));
    succeed(&server, "restart");
    assert_contains(&succeed(&server, "eval day.jsonl --max-changed 0"), "0 of 108 answers changed");
    assert_fails(&server, "eval day.jsonl --model candidate --max-changed 5", "--max-changed is 5");
    let replay = report(&server, "eval day.jsonl --model candidate");
    let changes = replay["changed"].as_array().unwrap();
    let is_mended = |change: &&Value| {
        change["after"]["option"] == ["a", "b", "c"][label(change["state"].as_str().unwrap())]
    };
    assert!(changes.iter().filter(is_mended).count() >= 65, "{replay}");

    succeed(&server, &format!("{fit} -o out.fitted"));
    succeed(&server, "restart");
    assert_eq!(word_answer(&server, &parcel)["choice"], "a");
    std::fs::rename(server.path("out.fitted.previous"), server.path("out.fitted")).unwrap();
    succeed(&server, "restart");
    assert_eq!(word_answer(&server, &parcel), before);
}

#[test]
fn an_unfamiliar_text_gets_a_low_confidence_and_is_counted_under_the_files_own_names() {
    let fitter = desk(MODEL).start();
    succeed(&fitter, &format!("{FIT} --label word=word"));
    let launch =
        desk(MODEL).file("team.fitted", &fitter.read("out.fitted")).file("keys", "operator\nsales # sales");
    let mut server = launch.flags("--fitted team.fitted --api-key-file keys").start();
    server.key = Some("operator".into());
    let usual = word_answer(&server, &("refund ".repeat(12) + " 31"));
    let strange = word_answer(&server, "Who won the football last night?");
    assert!(
        usual["confidence"].as_f64() > Some(0.8) && usual["x_familiarity"].as_f64() > Some(0.05),
        "{usual}"
    );
    assert!(strange["confidence"].as_f64() < Some(0.2) && strange["x_familiarity"] == 0.0, "{strange}");

    let mut reordered = questions()["word"].clone();
    reordered["criteria"] = json!({"c": null, " b": null, "a": null});
    let batch = json!({"states": vec!["refund ".repeat(12) + " 31"; 2], "questions": {"my\"id": reordered}});
    server.post("/v1/systemone/batch", batch.to_string()).ok();
    let head = &server.status()["heads"][0];
    assert_eq!([&head["answers"], &head["unfamiliar"], &head["options"][1]["labels"]], [4, 1, 20]);
    let of_b = 3 + usize::from(strange["choice"] == "b");
    let labels = format!("head={},question=\"word\"", usual["x_fitted"]);
    let metrics = server.get("/metrics").text;
    assert_contains(&metrics, &format!("gavel_fitted_answers_total{{{labels},answer=\"b\"}} {of_b}\n"));
    assert_contains(&metrics, &format!("gavel_fitted_unfamiliar_total{{{labels}}} 1\n"));
    assert_contains(&metrics, &format!("gavel_fitted_confidence_count{{{labels}}} 4\n"));
    assert_contains(&succeed(&server, "status"), "25.0% unfamiliar, where 4.9% is expected");

    server.key = Some("sales".into());
    assert!(server.status()["heads"] == json!([]) && !server.get("/metrics").text.contains("fitted"));
}

#[test]
fn one_label_for_each_option_is_enough_on_an_embedding_model() {
    let server = desk(MODEL).file("labels.csv", &table(0..3)).start();
    let fitted = report(&server, &format!("{FIT} --label word=word"));
    assert_eq!(
        (&fitted["questions"][0]["labels"], &fitted["questions"][0]["used_names"]),
        (&json!(3), &json!(true))
    );
}

#[test]
fn two_models_on_the_same_files_at_one_precision_hold_the_weights_once() {
    let server = Server::real(MODEL).start();
    let weights = |more: &str| {
        server.write(
            "check.toml",
            &format!("model = {0:?}\n[models.other]\nmodel = {0:?}\n{more}", fixture("llama")),
        );
        report(&server, "check --config check.toml")["memory"]["weights"].as_u64().unwrap()
    };
    let alone = report(&server, &format!("check --model {}", fixture("llama").display()));
    assert_eq!(alone["memory"]["weights"], weights("temperature = 2"));
    assert!(weights("precision = 'int8'") > weights(""));
}
