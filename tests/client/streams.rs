//! Inputs that are read as they come, and ones that are longer than the opening that decides how to read them.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use serde_json::{Value, json};

use crate::headed::{Headed, ROWS, rows};
use crate::json_lines;
use crate::stub::Stub;

/// So many rows with this much padding reach beyond the opening, and beyond the sample.
const LONG: usize = 210;
const PADDING: usize = 1500;

#[test]
fn each_row_of_a_pipe_is_answered_before_the_next_is_written() {
    let desk = Stub::agreeable().desk;
    let json = |text: &str| json!({"text": text}).to_string() + "\n";
    for lines in [["id,text\n1,a\n".into(), "2,b\n".into()], [json("a"), json("b")]] {
        let mut command = desk.command("ask Q -i - --column text");
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut printed = BufReader::new(child.stdout.take().unwrap()).lines();
        for (line, text) in lines.iter().zip(["a", "b"]) {
            child.stdin.as_mut().unwrap().write_all(line.as_bytes()).unwrap();
            assert_eq!(json_lines(&printed.next().unwrap().unwrap())[0]["input"]["text"], text);
        }
        assert!(child.wait().unwrap().success());
    }
}

#[test]
fn a_pipe_is_read_again_when_the_server_changes() {
    let server = Headed::new();
    let desk = &server.stub.desk;
    server.after(5, |state| state.head += 1);
    let mut child =
        desk.command("ask -q q.json -i - --column text -o out.csv").stdin(Stdio::piped()).spawn().unwrap();
    child.stdin.as_mut().unwrap().write_all(rows(ROWS).as_bytes()).unwrap();
    assert!(child.wait().unwrap().success());
    assert_eq!(desk.read("out.csv").matches("ok.fitted@1").count(), ROWS);
}

#[test]
fn a_long_file_keeps_its_lines_and_its_bad_bytes_stop_it_before_any_request() {
    let stub = Stub::agreeable();
    let padding = "é".repeat(PADDING / 2);
    let row = |number: usize| format!("{number},\"{padding}\r\n\"\"{number}\"\"\"\r\n");
    let table = "id,text\r\n".to_owned() + &(0..LONG).map(row).collect::<String>();
    stub.desk.write("in.csv", [table.as_bytes(), b"0,f\xfcr\r\n"].concat());
    stub.desk.run("ask Q -i in.csv").fails_saying(&format!("in.csv, line {}: not UTF-8", 2 * LONG + 2));
    assert!(stub.take_bodies().is_empty());

    stub.desk.write("in.csv", table);
    let rows = json_lines(&stub.desk.run("ask Q -i in.csv").ok());
    let found = rows.iter().map(|row| (row["line"].clone(), row["input"]["text"].clone()));
    assert!(
        found.eq((0..LONG).map(|number| (json!(2 * number + 2), json!(format!("{padding}\n\"{number}\"")))))
    );
}

#[test]
fn a_field_that_first_appears_late_gets_its_column_without_asking_again() {
    let stub = Stub::agreeable();
    let mut records = Vec::from_iter((0..LONG).map(|number| json!({"text": format!("{number:PADDING$}")})));
    records[LONG - 1]["late"] = "here".into();
    let lines = records.iter().map(|record| format!("{record}\n")).collect();
    for text in [lines, format!("{:#}", Value::from(records))] {
        stub.desk.write("in.json", text);
        stub.desk.run("ask Q -i in.json --column text -o out.csv --overwrite").ok();
        let output = stub.desk.read("out.csv");
        assert!(output.starts_with("\u{feff}text,late,answer,") && output.contains(",here,yes,"));
        assert_eq!(output.lines().count(), LONG + 1);
        assert_eq!(stub.take_states().iter().filter(|state| state.is_string()).count(), LONG);
    }
}

#[test]
fn a_row_beyond_the_limit_is_refused_by_its_line() {
    let desk = Stub::agreeable().desk;
    let table = format!("text\n{}\n", "a".repeat(33 << 20));
    desk.write("in.csv.zst", zstd::encode_all(table.as_bytes(), 1).unwrap());
    desk.run("ask Q -i in.csv.zst").fails_saying("line 2: a row may hold 32 MiB");
}
