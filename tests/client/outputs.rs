//! A command never destroys a file that it did not write, nor a good result for a worse or unfinished one.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};

use crate::harness::assert_contains;
use crate::headed::{ASK, EVAL, FIT, Headed, ROWS, rows};

/// Each way to write a file, up to the file's name.
fn writers() -> [String; 4] {
    [format!("{ASK} -o"), format!("{EVAL} --save"), format!("{EVAL} --wrong"), format!("{FIT} -o")]
}

#[test]
fn an_output_that_was_edited_since_an_unfinished_run_takes_overwrite() {
    for name in ["out.xlsx", "out.csv"] {
        let server = Headed::new();
        let desk = &server.stub.desk;
        let args = format!("{ASK} -o {name}");
        desk.write("rows.csv", rows(ROWS - 1) + "long 11,no\n");
        desk.run(&args).fails_saying("run the same command again");
        desk.run(&args).fails_saying("11 of 12 rows answered");
        let edited = [fs::read(desk.path(name)).unwrap(), b"an edit".into()].concat();
        desk.write(name, &edited);
        desk.write("rows.csv", rows(ROWS));
        server.stub.take_bodies();
        desk.run(&args).fails_saying("is not as an unfinished run left it; --overwrite");
        assert_eq!(fs::read(desk.path(name)).unwrap(), edited);
        desk.run(&format!("{args} --overwrite")).ok();
        assert_eq!(server.stub.take_states(), ["bad 11"]);
    }
}

#[test]
fn an_earlier_output_stays_until_the_new_one_is_whole() {
    for writer in writers() {
        for requests in [0, 5] {
            let server = Headed::new();
            server.stub.desk.write("out", "earlier");
            server.after(requests, |state| state.is_down = true);
            server.stub.desk.run(&format!("{writer} out --overwrite")).fails_saying("401");
            assert_eq!(server.stub.desk.read("out"), "earlier", "{writer}");
        }
    }
}

#[test]
fn overwrite_resumes_and_fresh_does_not() {
    for writer in writers() {
        for (flag, is_resumed) in [("--overwrite", true), ("--fresh", false)] {
            let server = Headed::new();
            let args = format!("{writer} out -j 1 {flag}");
            server.after(5, |state| state.is_down = true);
            let advice = if is_resumed { "again to resume" } else { "again without --fresh to resume" };
            server.stub.desk.run(&args).fails_saying(advice);
            server.recover();
            let ran = server.stub.desk.run(&args);
            assert_eq!(ran.stderr.contains("It supplied"), is_resumed, "{args}: {ran:?}");
            ran.ok();
        }
    }
}

#[test]
fn fresh_replaces_the_commands_own_unfinished_output_and_no_other() {
    let server = Headed::new();
    let desk = &server.stub.desk;
    desk.write("rows.csv", rows(2) + "long 2,no\n");
    desk.run(&format!("{ASK} -o out.csv")).fails_saying("2 of 3");
    desk.write("rows.csv", rows(3));
    server.stub.take_bodies();
    desk.run(&format!("{ASK} -o out.csv --fresh")).ok();
    assert_eq!(server.stub.take_bodies().len(), 3);
    desk.run(&format!("{ASK} -o out.csv --fresh")).fails_saying("--overwrite");
}

#[test]
fn someone_elses_file_takes_overwrite_even_if_it_is_a_fitted_one() {
    let server = Headed::new();
    let desk = &server.stub.desk;
    desk.run(&format!("{FIT} -o ok.fitted")).ok();
    let notes = r#"Its "format" is "gavel-fitted" or "gavel-eval"."#.to_owned();
    for (writers, text) in [(&writers()[..], notes), (&writers()[..3], desk.read("ok.fitted"))] {
        for writer in writers {
            desk.write("out", &text);
            server.stub.take_bodies();
            desk.run(&format!("{writer} out")).fails_saying("--overwrite replaces it");
            assert_eq!(desk.read("out"), text, "{writer}");
            assert!(server.stub.take_bodies().is_empty() && !desk.has("out.resume"), "{writer}");
            desk.run(&format!("{writer} out --overwrite")).ok();
            assert_ne!(desk.read("out"), text, "{writer}");
        }
    }
}

#[test]
fn save_replaces_a_saved_run_and_wrong_replaces_nothing() {
    let desk = Headed::new().stub.desk;
    desk.run(&format!("{EVAL} --save run.json --wrong wrong.csv")).ok();
    desk.run(&format!("{EVAL} --save run.json")).ok();
    desk.run(&format!("{EVAL} --wrong wrong.csv")).fails_saying("--overwrite");
    desk.run("eval run.json --wrong wrong.csv").fails_saying("--overwrite");
    desk.run(&format!("{EVAL} --save new --wrong ./new")).fails_saying("name the same file");
}

#[test]
fn a_failed_comparison_never_replaces_its_baseline() {
    let server = Headed::new();
    let desk = &server.stub.desk;
    desk.run(&format!("{EVAL} --save a.json")).ok();
    let baseline = desk.read("a.json");
    server.swap_head();
    let args = format!("{EVAL} --against a.json --save ./a.json");
    for flag in ["", "", "--overwrite"] {
        desk.run(&format!("{args} --max-changed 0 {flag}")).fails_saying("--max-changed is 0");
        assert_eq!(desk.read("a.json"), baseline);
    }
    desk.run(&format!("{EVAL} --against a.json --save b.json --max-changed 0")).fails_saying("changed");
    assert_contains(&desk.read("b.json"), "ok.fitted@1");
    desk.run(&args).ok();
    desk.run(&format!("{args} --max-changed 0")).ok();
}

#[test]
fn a_run_with_failures_and_fewer_answers_replaces_no_better_one() {
    for writer in [format!("{ASK} -o"), format!("{EVAL} --save"), format!("{FIT} -o")] {
        let desk = Headed::new().stub.desk;
        desk.write("rows.csv", rows(ROWS) + "long 1,no\n");
        desk.run(&format!("{writer} out")).fails_saying("too long");
        let better = desk.read("out");
        desk.write("rows.csv", rows(ROWS - 1) + "long 1,no\nlong 2,no\n");
        desk.run(&format!("{writer} out")).fails_saying("out stays as it was");
        assert_eq!(desk.read("out"), better, "{writer}");
        desk.run(&format!("{writer} out --overwrite")).fails_saying("too long");
        assert_ne!(desk.read("out"), better, "{writer}");
    }
}

#[test]
fn a_file_that_changes_during_the_run_is_not_replaced() {
    for writer in writers() {
        for earlier in [None, Some("earlier")] {
            let server = Headed::new();
            let desk = &server.stub.desk;
            earlier.inspect(|earlier| desk.write("out", earlier));
            let path = desk.path("out");
            server.after(5, move |_| fs::write(path, "a colleague's").unwrap());
            desk.run(&format!("{writer} out --overwrite")).fails_saying("changed while this command ran");
            assert_eq!(desk.read("out"), "a colleague's", "{writer}");
        }
    }
}

#[test]
fn no_input_is_replaced_under_any_name() {
    let desk = Headed::new().stub.desk;
    desk.write("keys", "secret\n");
    symlink("rows.csv", desk.path("soft")).unwrap();
    fs::hard_link(desk.path("q.json"), desk.path("hard")).unwrap();
    for writer in writers() {
        for name in ["soft", "hard", "keys"] {
            desk.run(&format!("{writer} {name} --overwrite --api-key-file keys")).fails_saying("is an input");
        }
    }
    let mut piped = desk.command("ask Q -i - -o rows.csv --overwrite");
    crate::Ran::of(piped.stdin(fs::File::open(desk.path("rows.csv")).unwrap())).fails_saying("is an input");
}

#[test]
fn a_replaced_file_keeps_its_links_and_permissions_and_a_new_one_gets_the_usual() {
    for writer in writers() {
        let desk = Headed::new().stub.desk;
        let mode = |name| desk.path(name).metadata().unwrap().permissions().mode();
        desk.write("target", "earlier");
        fs::set_permissions(desk.path("target"), Permissions::from_mode(0o640)).unwrap();
        symlink("target", desk.path("link")).unwrap();
        symlink("new", desk.path("dangling")).unwrap();
        desk.run(&format!("{writer} link --overwrite")).ok();
        desk.run(&format!("{writer} dangling")).ok();
        assert!(desk.path("link").is_symlink() && desk.path("dangling").is_symlink(), "{writer}");
        assert_ne!(desk.read("target"), "earlier");
        assert_eq!([mode("target") & 0o777, mode("new")], [0o640, mode("rows.csv")], "{writer}");
    }
}

#[test]
fn a_file_with_the_name_of_a_resume_file_is_left_alone() {
    for writer in [format!("{ASK} -o"), format!("{EVAL} --save"), format!("{FIT} -o")] {
        let desk = Headed::new().stub.desk;
        for text in ["Jo Smith, engineer", "Jo Smith\nEngineer\n"] {
            desk.write("jo.resume", text);
            desk.run(&format!("{writer} jo --overwrite --fresh")).fails_saying("is not a resume file");
            assert_eq!(desk.read("jo.resume"), text);
        }
    }
}
