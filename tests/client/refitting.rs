//! What `gavel fit` does to the fitted file that is already there.

use gavel_protocol::Content;
use gavel_protocol::fitted::{Fitted, StateForms};
use serde_json::json;

use crate::harness::assert_contains;
use crate::headed::{FIT, Headed, ROWS, rows};

#[test]
fn a_fit_leaves_a_file_named_new_alone() {
    let desk = Headed::new().stub.desk;
    desk.run(&format!("{FIT} -o ok.fitted.new")).ok();
    let first = desk.read("ok.fitted.new");
    desk.run(&format!("{FIT} -o ok.fitted")).ok();
    assert_eq!([desk.read("ok.fitted.new"), desk.read("ok.fitted")], [first.as_str(); 2]);
}

#[test]
fn a_head_that_is_not_worth_serving_replaces_none_without_overwrite() {
    let server = Headed::new();
    let desk = &server.stub.desk;
    let args = format!("{FIT} -o ok.fitted");
    desk.run(&args).ok();
    let good = desk.read("ok.fitted");
    desk.write("rows.csv", rows(ROWS).replace("bad", "good"));
    let report =
        desk.run(&args).fails_saying("ok.fitted stays as it was, because the new head for `ok` is not");
    assert_contains(&report, "Fitting did not help");
    assert_eq!(desk.read("ok.fitted"), good);
    assert!(!desk.has("ok.fitted.previous"));

    server.stub.take_bodies();
    desk.run(&format!("{args} --overwrite")).ok();
    assert_eq!(server.stub.take_states(), [""], "the features were kept");
    assert_ne!(desk.read("ok.fitted"), good);
    assert_eq!(desk.read("ok.fitted.previous"), good);
}

#[test]
fn the_replaced_head_is_kept_as_previous_and_the_same_fit_again_does_not_push_it_out() {
    let desk = Headed::new().stub.desk;
    let args = format!("{FIT} -o ok.fitted");
    desk.run(&args).ok();
    for count in [ROWS + 1, ROWS + 2] {
        let earlier = desk.read("ok.fitted");
        desk.write("rows.csv", rows(count));
        desk.run(&args).ok();
        desk.run(&args).ok();
        assert_ne!(desk.read("ok.fitted"), earlier);
        assert_eq!(desk.read("ok.fitted.previous"), earlier);
    }
    desk.write("ok.fitted.previous", "notes");
    desk.run(&format!("{args} --overwrite")).fails_saying("move it away");
    assert_eq!(desk.read("ok.fitted.previous"), "notes");
}

#[test]
fn a_fit_that_drops_a_head_or_an_option_takes_overwrite() {
    let desk = Headed::new().stub.desk;
    let kind = json!({"type": "choice", "criteria": {"yes": null, "no": null, "rare": null}});
    desk.write("q.json", json!({"ok": {"type": "noul", "instructions": "Q"}, "kind": kind}).to_string());
    desk.write("rows.csv", rows(ROWS) + "bad 20,rare\n");
    let args = "fit rows.csv -q q.json --column text --sample 0 -o ok.fitted";
    desk.run(&format!("{args} --label kind=ok")).ok();
    let earlier = desk.read("ok.fitted");
    desk.write("rows.csv", rows(ROWS));
    desk.run(&format!("{args} --label ok=ok"))
        .fails_saying("it has a head for `kind`, and this fit has none");
    desk.run(&format!("{args} --label kind=ok")).fails_saying("can answer `rare`, for which this fit has no");
    assert_eq!(desk.read("ok.fitted"), earlier);
}

#[test]
fn a_row_of_one_string_is_learned_as_that_string_and_the_file_says_so() {
    let desk = Headed::new().stub.desk;
    desk.run("fit rows.csv -q q.json --column text --sample 0 -o column.fitted").ok();
    desk.run("fit rows.csv -q q.json --sample 0 -o row.fitted").ok();
    assert_eq!(desk.read("row.fitted"), desk.read("column.fitted"));
    let mut text = StateForms::default();
    text.include(&Content::from("any"));
    assert_eq!(Fitted::parse(&desk.read("row.fitted")).unwrap().heads[0].states, Some(text));
}

#[test]
fn requests_whose_options_differ_only_in_padding_and_order_train_one_head() {
    let desk = Headed::new().stub.desk;
    let line = |number: usize| {
        let criteria = if number.is_multiple_of(3) {
            json!({"good": null, "bad": null})
        } else {
            json!({"bad ": null, " good": null})
        };
        let word = ["good", "bad"][number % 2];
        let question = json!({"type": "choice", "criteria": criteria});
        format!("{}\n", json!({"state": format!("{word} {number}"), "question": question, "expected": word}))
    };
    desk.write("rows.jsonl", (0..ROWS).map(line).collect::<String>());
    let report = desk.run("fit rows.jsonl --sample 0 -o ok.fitted").ok();
    assert_contains(&report, "12 labels\n  fitted, held out   100.0%");
}

#[test]
fn a_later_file_corrects_an_earlier_one_and_a_conflict_within_a_file_is_named() {
    let desk = Headed::new().stub.desk;
    let fit = |files: &str| {
        let ran =
            desk.run(&format!("fit {files} -q q.json --column text --sample 0 -o ok.fitted --overwrite"));
        assert_eq!(ran.code, Some(0), "{ran:?}");
        (desk.read("ok.fitted"), ran.stderr)
    };
    desk.write("slip.csv", rows(ROWS).replace("good 0,yes", "good 0,no"));
    desk.write("picked.csv", "time,id,state,ok\nnoon,1,good 0,yes\nnoon,2,bad 99,\n");
    let (corrected, said) = fit("slip.csv picked.csv");
    assert_eq!(corrected, fit("rows.csv").0);
    assert!(!said.contains("the same text"), "{said}");
    desk.write("both.csv", rows(ROWS) + "good 0,no\n");
    assert_contains(&fit("both.csv").1, "both.csv, lines 2 and 14: the same text is labelled `yes` and `no`");
}

#[test]
fn corrections_alone_do_not_replace_a_head_that_learned_from_far_more() {
    let desk = Headed::new().stub.desk;
    desk.write("all.csv", rows(4 * ROWS));
    desk.run("fit all.csv -q q.json --column text -o ok.fitted").ok();
    desk.run(&format!("{FIT} -o ok.fitted")).fails_saying("learned from 48 labels, and this fit has only 12");
}

#[test]
fn a_head_for_a_rare_option_is_judged_by_its_ranking() {
    let desk = Headed::new().stub.desk;
    // As many rows like the rare ones are labelled no, so the head cannot beat the commonest label.
    let row = |number: usize| match number % 20 {
        0 => format!("good {number},yes\n"),
        1 | 2 => format!("good {number},no\n"),
        _ => format!("bad {number},no\n"),
    };
    desk.write("rows.csv", "text,ok\n".to_owned() + &(0..200).map(row).collect::<String>());
    let report = desk.run(&format!("{FIT} -o ok.fitted")).ok();
    assert_contains(&report, "The head ranks rows well");
    assert_contains(&report, "`yes`, 10 labels");
}
