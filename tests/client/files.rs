//! Files as people save them, and the files that `gavel ask` writes.

use std::io::Write;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::harness::assert_contains;
use crate::json_lines;
use crate::stub::Stub;

const CSV: &str = "id,text\n1,\"Café, \"\"très\"\" cher; €5\"\n2,\"two\nlines\"\n";

fn utf16(text: &str) -> Vec<u8> {
    "\u{feff}".encode_utf16().chain(text.encode_utf16()).flat_map(u16::to_le_bytes).collect()
}

/// It has two members, as joined files do.
fn gzip(text: &str) -> Vec<u8> {
    let member = |part: &str| {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(part.as_bytes()).unwrap();
        encoder.finish().unwrap()
    };
    [member(&text[..5]), member(&text[5..])].concat()
}

#[track_caller]
pub fn states(stub: &Stub, flags: &str, bytes: impl AsRef<[u8]>) -> Vec<Value> {
    stub.desk.write("records", bytes);
    stub.desk.run(&format!("ask Q -j 1 -i records {flags}")).ok();
    stub.take_states()
}

#[test]
fn a_table_reads_the_same_however_it_was_saved() {
    let stub = Stub::agreeable();
    let expected =
        [json!({"id": "1", "text": "Café, \"très\" cher; €5"}), json!({"id": "2", "text": "two\nlines"})];
    let separated = |by: &str| CSV.replace("d,", &format!("d{by}")).replace(",\"", &format!("{by}\""));
    let texts = [
        CSV.into(),
        CSV.trim_end().into(),
        format!("\u{feff}{}", CSV.replace('\n', "\r\n")),
        CSV.replace('\n', "\r"),
        separated(";"),
        separated(", "),
        CSV.replace(",\"", " , \"").replace("\"\n", "\" \n"),
        format!("sep=|\n{}", separated("|")),
        format!("Tickets of May\n\n{CSV}"),
        format!("Tickets of May,\n,\n{CSV},\n\n"),
        CSV.replace("text\n", "text,,\n").replace("\"\n", "\",,\n"),
    ];
    for bytes in texts.map(String::into_bytes).into_iter().chain([
        utf16(&separated("\t")),
        gzip(CSV),
        zstd::encode_all(CSV.as_bytes(), 0).unwrap(),
    ]) {
        assert_eq!(states(&stub, "", &bytes), expected, "{}", String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn json_reads_the_same_however_it_was_saved() {
    let stub = Stub::agreeable();
    let expected = [json!({"text": "é"}), json!({"text": "b"})];
    let lines = format!("{}\r\n\r\n{}", expected[0], expected[1]);
    let indented = format!("{:#}\n{:#}\n", expected[0], expected[1]);
    for bytes in [
        utf16(&lines),
        format!("\u{feff}{lines}").into(),
        format!("{:#}", json!(expected)).into(),
        indented.into(),
        json!(expected).to_string().into(),
        gzip(&lines),
    ] {
        assert_eq!(states(&stub, "", bytes), expected);
    }
}

#[test]
fn columns_choose_what_is_sent() {
    let stub = Stub::agreeable();
    let table = "id,State,text\n007,CA,a;b\n";
    assert_eq!(states(&stub, "--column text", table), ["a;b"]);
    assert_eq!(states(&stub, "--column state --column id", table), [json!({"State": "CA", "id": "007"})]);
    stub.desk.run("ask Q -i records --column txt").fails_saying("it has [`id`, `State`, `text`]");
    assert_eq!(states(&stub, "--column text", "text\na;b\nc|d\0\n"), ["a;b", "c|d\0"]);
}

#[test]
fn a_bad_record_is_reported_by_its_line_and_costs_no_other() {
    let stub = Stub::agreeable();
    let cases = [
        ("id,text\n1,\"a\nb\"\n\n2,c,d\n3,e\n", 5, "2,c,d", "this row has 3"),
        ("id,text\n1,a\n2,\"Hi\" there\n3,e\n", 3, "2,\"Hi\" there", "quote"),
        ("id,text\n1,a\n2,\"open\n3,e\n", 3, "2,\"open", "quote"),
        ("id,text\n1,a\n2,\"never closed\n3,\"e\"\n", 3, "2,\"never closed", "quote"),
        ("{\"a\":1}\n\n{\"a\":\n{\"a\":3}\n", 3, "{\"a\":", "not valid JSON"),
        ("{\"a\":1}\n{\"a\":1,\"a\":2}\n{\"a\":3}\n", 2, "{\"a\":1,\"a\":2}", "twice"),
    ];
    for (file, line, text, cause) in cases {
        stub.desk.write("records", file);
        let records =
            json_lines(&stub.desk.run("ask Q -i records").fails_saying(&format!("records, line {line}: ")));
        let answered: Vec<_> = records.iter().map(|record| record["answers"].is_object()).collect();
        assert_eq!(answered, [true, false, true], "{file}");
        assert_eq!(records[1]["input"], text, "{file}");
        assert_contains(records[1]["error"].as_str().unwrap(), cause);
    }
}

#[test]
fn a_header_is_not_taken_for_a_title_when_most_records_are_too_wide() {
    let desk = Stub::agreeable().desk;
    desk.write("records.csv", "id,text\n1,Hi, there\n2,Bye, now\n3,Fine\n");
    let records = json_lines(&desk.run("ask Q -i records.csv").fails_saying("1 of 3 rows answered"));
    assert_eq!(records[2]["input"], json!({"id": "3", "text": "Fine"}));
}

#[test]
fn a_file_that_cannot_be_read_says_why_before_anything_is_asked() {
    let stub = Stub::agreeable();
    for (bytes, words) in [
        (&b"PK\x03\x04"[..], "save it as .xlsx or CSV"),
        (b"a\0,\0b\0", "UTF-16 without a byte order mark"),
        (b"a,b\n", "holds no rows"),
        (&gzip(CSV)[..50], "records: "),
        (b"\xfd7zXZ\0", "is not text"),
        (b"PAR1 and no more", "it is damaged"),
        (b"\xef\xbb\xbfa,b\n\xc3\xa9,1\n\xff,2\n", "line 3: not UTF-8"),
    ] {
        stub.desk.write("records", bytes);
        stub.desk.run("ask Q -i records").fails_saying(words);
    }
    assert!(stub.take_bodies().is_empty());
}

#[test]
fn csv_output_keeps_the_input_and_no_cell_becomes_a_formula() {
    let stub = Stub::agreeable();
    stub.desk.write("records.csv", "answer,text\n-5,=1+1\n@x,y,z\n");
    stub.desk.run("ask Q -i records.csv -o out.csv").fails_saying("1 of 2 rows answered");
    let expected = "\u{feff}answer,text,gavel.answer,answer.probability,answer.yes,answer.fitted,answer.familiarity,\
                    model,error,row\n\
                    -5,'=1+1,yes,0.75,0.75,,,stub,,\n\
                    \"\",\"\",\"\",\"\",\"\",\"\",\"\",\"\",\
                    \"the header has 2 columns and this row has 3; quote any cell that holds the delimiter\",\"'@x,y,z\"\n";
    assert_eq!(stub.desk.read("out.csv"), expected);
}

#[test]
fn no_delimiter_finds_a_formula_in_csv_output_and_its_text_is_read_back_as_it_was() {
    let stub = Stub::agreeable();
    let texts = ["hi;=1+1;", "hi,=1+1,", "a\t+b", "a\n=1+1", "-ve", "'-ve", "a;'=b"];
    let rows: String = texts.iter().map(|text| format!("1;\"{text}\"\n")).collect();
    stub.desk.write("in.csv", format!("id;text\n{rows}"));
    for (output, foreign) in [("out.csv", ";\t\n"), ("out.tsv", ";,\n"), ("same.csv --same-dialect", ",\t\n")]
    {
        stub.desk.run(&format!("ask Q -i in.csv --column text -o {output}")).ok();
        let name = output.split(' ').next().unwrap();
        let written = stub.desk.read(name);
        // A spreadsheet with another delimiter does not see the quotes of any cell but the first.
        let mut cells = written.split(|c| foreign.contains(c));
        assert!(!cells.any(|cell| cell.starts_with(['=', '+', '-', '@'])), "{written}");
        stub.take_bodies();
        stub.desk.run(&format!("ask Q -j 1 -i {name} --column text")).ok();
        assert_eq!(stub.take_states(), texts);
    }
    assert_contains(&stub.desk.read("out.csv"), "\"hi;'=1+1;\"");
}

#[test]
fn a_legacy_code_page_is_read_if_it_is_named_and_never_guessed() {
    let stub = Stub::agreeable();
    for (encoding, text) in [
        (encoding_rs::WINDOWS_1252, "Refund of £20 please"),
        (
            encoding_rs::WINDOWS_1250,
            "Paczka nie dotarła, więc proszę o zwrot pieniędzy. Zapłaciłem już w środę, a kurier wciąż się spóźnia.",
        ),
        (encoding_rs::WINDOWS_1250, "Děkuji, balíček přišel pozdě"),
        (encoding_rs::WINDOWS_1251, "Пожалуйста, верните деньги за повреждённую посылку"),
        (encoding_rs::SHIFT_JIS, "荷物がまだ届いていません。返金をお願いします。"),
    ] {
        stub.desk.write("records", encoding.encode(&format!("text\n\"{text}\"\n")).0);
        stub.desk
            .run("ask Q -i records --column text")
            .fails_saying("line 2: not UTF-8 text; pass --encoding");
        stub.desk.run(&format!("ask Q -i records --column text --encoding {}", encoding.name())).ok();
        assert_eq!(stub.take_states(), [text]);
    }
}

#[test]
fn a_header_may_leave_its_last_columns_unnamed_and_a_title_may_have_two_cells() {
    let stub = Stub::agreeable();
    for above in ["", "Tickets,,,\n"] {
        let table = format!("{above}id,text,,\n1,Stolen card,note,x\n2,Lost card,note,y\n");
        assert_eq!(states(&stub, "--column text", table), ["Stolen card", "Lost card"]);
    }
    assert_eq!(states(&stub, "--column text", "text,team,,\nStolen,a,b,c\nLost,d,e,f\n"), ["Stolen", "Lost"]);
    for title in ["Exported,2026-05-04", "Tickets,May"] {
        assert_eq!(states(&stub, "--column text", format!("{title},,\nid,text,a,b\n1,Lost,c,d\n")), ["Lost"]);
    }
}

#[test]
fn an_empty_text_is_written_and_neither_asked_nor_graded_nor_a_failure() {
    let stub = Stub::agreeable();
    let desk = &stub.desk;
    desk.write("in.csv", "id,text,ok\n1,Hello,yes\n2, ,no\n");
    let ran = desk.run("ask Q -i in.csv --column text -o -");
    assert_eq!(ran.stderr, "1 of 2 rows answered; 1 had no text to ask about.\n");
    assert_eq!(json_lines(&ran.ok())[1]["error"], "empty");
    assert!(!desk.has("-"));
    desk.run("ask Q -i in.csv --column text -o out.csv").ok();
    assert!(desk.read("out.csv").ends_with(",empty,\n") && !desk.has("out.csv.resume"));
    desk.write("q.json", r#"{"ok": {"type": "noul", "instructions": "Q"}}"#);
    assert_contains(&desk.run("eval in.csv -q q.json --column text").ok(), "1 of 1 row answered");
    assert_eq!(stub.take_states(), ["Hello"; 3]);
}

#[test]
fn one_flag_writes_the_inputs_dialect() {
    let desk = Stub::agreeable().desk;
    desk.write("in.csv", "sum;text\n-1,50;Late, again\n");
    desk.run("ask Q -i in.csv -o plain.csv").ok();
    assert_contains(&desk.read("plain.csv"), "\"Late, again\",yes,0.75,");
    desk.run("ask Q -i in.csv -o same.csv --same-dialect").ok();
    assert_contains(&desk.read("same.csv"), "\n-1,50;Late, again;yes;0,75;0,75;;;stub;;\n");
    desk.run("ask Q -i tickets.jsonl -o other.csv --same-dialect").fails_saying("is not CSV");
}

#[test]
fn a_reader_that_has_gone_ends_a_run_quietly() {
    let desk = Stub::agreeable().desk;
    desk.write("in.csv", "id,text\n1,a\nrag,g,ed\n");
    for (args, code) in [("ask Q -i in.csv --column text", 0), ("eval tickets.jsonl", 1)] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = desk.command(args);
        command.stdout(Stdio::from(writer.try_clone().unwrap())).stderr(Stdio::from(writer));
        assert_eq!(command.status().unwrap().code(), Some(code), "{args}");
    }
}
