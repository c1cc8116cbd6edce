//! Tables as help desks export them give the clean table's rows and labels.

use serde_json::{Value, json};

use crate::files::states;
use crate::harness::assert_contains;
use crate::json_lines;
use crate::stub::Stub;

const CLEAN: &str = "id,text,team\n1,Charged twice.,billing\n2,It is late.,delivery\n";

/// Gives the index of each label that `eval` graded, by question.
fn labels(stub: &Stub, args: &str) -> Value {
    let run: Value = serde_json::from_str(&stub.desk.run(&format!("eval {args} --json")).ok()).unwrap();
    let answers = run["answers"].as_array().unwrap().iter();
    answers.map(|answer| json!([answer["question"], answer["expected"]])).collect()
}

/// Gives every option the same probability.
fn undecided(options: &[&str]) -> Stub {
    let probabilities = Value::from_iter(options.iter().map(|&name| (name, 1.0 / options.len() as f64)));
    let answers = json!({"team": {"probabilities": probabilities}});
    let stub = Stub::new(move |_| (200, json!({"model": "stub", "answers": answers})));
    let criteria = Value::from_iter(options.iter().map(|&name| (name, Value::Null)));
    stub.desk.write("q.json", json!({"team": {"type": "choice", "criteria": criteria}}).to_string());
    stub
}

#[test]
fn titles_footers_totals_and_a_second_header_are_not_rows() {
    let stub = Stub::agreeable();
    let expected = states(&stub, "", CLEAN);
    for table in [
        format!("Report:,Open tickets,\nPeriod:,1 Nov,30 Nov\n,,\n{CLEAN}"),
        format!("{CLEAN}\n\nOpen tickets\nConfidential\n\"Made by: Support, today\"\n"),
        format!("{CLEAN},,\nConfidential,,\n"),
        format!("{CLEAN}Total,,2\n"),
        CLEAN.replace("2,It", "\u{feff}id,text,team\n2,It"),
        CLEAN.replace("2,It", "\u{feff}\"id\",\"text\",\"team\"\n2,It"),
    ] {
        for table in [table.replace(", ", " ").replace(',', ";"), table] {
            assert_eq!(states(&stub, "", &table), expected, "{table}");
            assert_eq!(states(&stub, "--column TEXT", &table), ["Charged twice.", "It is late."], "{table}");
        }
    }
    stub.desk.write("in.csv", format!("{CLEAN}Total,,2\n\nOpen tickets\n"));
    let ran = stub.desk.run("ask Q -i in.csv -o out.csv");
    assert_contains(
        &ran.stderr,
        "skipped 2 lines as a footer, totals or a repeated header: line 4, 6\n2 of 2",
    );
}

#[test]
fn a_row_that_only_looks_like_a_footer_is_kept() {
    let stub = Stub::agreeable();
    assert_eq!(states(&stub, "--column text", "text,team\na,x\n\nb,\n"), ["a", "b"]);
    assert_eq!(
        states(&stub, "--column text", "text,team\na,x\n\nb\nTotal,4\nc,x\n"),
        ["a", "b", "Total", "c"]
    );
    assert_eq!(states(&stub, "--column text", "text;team\na;x\n\nb, c\nd\ne\n"), ["a", "b, c", "d", "e"]);
    assert_eq!(states(&stub, "--column text", "text,team\na,x\n\nTickets\nGenerated today\n"), ["a"]);
    assert_eq!(states(&stub, "--column text", "text\na\n\ntext\n"), ["a", "text"]);
}

#[test]
fn short_rows_have_empty_cells_and_repeated_columns_are_all_kept() {
    let stub = Stub::agreeable();
    let short = "id;text;tags;notes\n1;a;vip;rang\n2;b\n3;c\n4;d;vip\n";
    assert_eq!(states(&stub, "", short)[1], json!({"id": "2", "text": "b", "tags": "", "notes": ""}));

    stub.desk.write("in.csv", "text,Comment,Comment\nHello,a,b\n");
    stub.desk.run("ask Q -i in.csv --column text -o out.csv").ok();
    let output = stub.desk.read("out.csv");
    assert!(
        output.starts_with("\u{feff}text,Comment,Comment,answer,") && output.contains("\nHello,a,b,yes"),
        "{output}"
    );
    let rows = json_lines(&stub.desk.run("ask Q -i in.csv --column text").ok());
    assert_eq!(rows[0]["input"], json!({"text": "Hello", "Comment": "a", "Comment (2)": "b"}));
    stub.desk.run("ask Q -i in.csv --column comment").fails_saying("2 columns named `Comment`");
}

#[test]
fn a_label_may_have_spaces_for_underscores_and_a_placeholder_is_none_unless_it_is_an_option() {
    const EVAL: &str = "in.csv -q q.json --column text";
    let table = "text,team\na,Card arrival\nb,lost-card\nc,N/A\nd,-\n";
    for (options, expected) in [
        (&["card_arrival", "lost_card"][..], json!([["team", 0], ["team", 1]])),
        (&["card_arrival", "lost_card", "n/a"], json!([["team", 0], ["team", 1], ["team", 2]])),
    ] {
        let stub = undecided(options);
        stub.desk.write("in.csv", table);
        assert_eq!(labels(&stub, EVAL), expected);
    }
    let stub = undecided(&["card_arrival", "card-arrival", "lost_card"]);
    stub.desk.write("in.csv", table);
    stub.desk.run(&format!("eval {EVAL}")).fails_saying("line 2: expected `Card arrival`");
}

#[test]
fn tags_label_every_noul_and_an_unknown_tag_is_named() {
    let stub = Stub::agreeable();
    let noul = json!({"type": "noul", "instructions": "Q"});
    stub.desk.write("q.json", json!({"billing": noul, "late_parcel": noul}).to_string());
    stub.desk.write("in.csv", "text,tags\na,\"Billing, late parcel\"\nb,vip;billing\nc,\n");
    let rows = [[1, 1], [1, 0], [0, 0]]
        .map(|[billing, late]| [json!(["billing", billing]), json!(["late_parcel", late])]);
    assert_eq!(labels(&stub, "in.csv -q q.json --tags tags"), json!(rows.concat()));
    assert_eq!(stub.take_states()[0], json!({"text": "a"}), "the tags would give the answer away");
    assert_contains(&stub.desk.run("eval in.csv -q q.json --tags tags").stderr, "are ignored: `vip`");
}

#[test]
fn parquet_that_ask_wrote_reads_as_its_csv_does_and_keeps_its_columns_when_asked_again() {
    let stub = Stub::agreeable();
    let desk = &stub.desk;
    desk.write("in.csv", CLEAN);
    desk.run("ask Q -i in.csv --column text -o once.parquet").ok();
    desk.run("ask Q -i once.parquet --column text -o twice.parquet").ok();
    let rows = json_lines(&desk.run("ask Q -i twice.parquet --column text").ok());
    let cells = ["id", "text", "answer.yes", "gavel.answer.yes", "error"].map(|name| &rows[1]["input"][name]);
    assert_eq!(json!(cells), json!(["2", "It is late.", 0.75, 0.75, null]));
}
