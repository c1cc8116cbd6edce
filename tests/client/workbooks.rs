//! Workbooks, in and out.

use calamine::{Data, Reader};
use rust_xlsxwriter::{ExcelDateTime, Format, Workbook};
use serde_json::json;

use crate::Desk;
use crate::harness::assert_contains;
use crate::stub::Stub;

fn rows_of(desk: &Desk, name: &str) -> Vec<Vec<Data>> {
    let mut workbook = calamine::open_workbook_auto(desk.folder.path().join(name)).unwrap();
    assert!(workbook.worksheet_formula("Sheet1").unwrap().is_empty());
    workbook.worksheet_range("Sheet1").unwrap().rows().map(<[Data]>::to_vec).collect()
}

fn text(cell: &str) -> Data {
    Data::String(cell.into())
}

#[test]
fn a_sheet_reads_as_the_csv_of_it_would() {
    let stub = Stub::agreeable();
    let mut workbook = Workbook::new();
    workbook.add_worksheet().set_name("Lists").unwrap().set_hidden(true).write(0, 0, "hidden").unwrap();
    let sheet = workbook.add_worksheet().set_name("May").unwrap().set_active(true);
    sheet.write(1, 1, "Tickets of May").unwrap();
    sheet.write_row(3, 1, ["id", "text", "day", "paid", "sum"]).unwrap();
    sheet.write(4, 1, 7).unwrap().write(4, 2, " two\r\nlines ").unwrap().write(4, 4, true).unwrap();
    let day = ExcelDateTime::from_ymd(2026, 5, 4).unwrap();
    sheet.write_with_format(4, 3, &day, &Format::new().set_num_format("dd/mm/yyyy")).unwrap();
    sheet.write(4, 5, 0.1 + 0.2).unwrap().write(6, 1, "007").unwrap();
    sheet.write(7, 5, 2).unwrap();
    workbook.add_worksheet().set_name("June").unwrap().write_column(0, 0, ["text", "later"]).unwrap();
    stub.desk.write("book", workbook.save_to_buffer().unwrap());

    let ran = stub.desk.run("ask Q -j 1 -i book");
    assert_contains(&ran.stderr, "reading the sheet `May`");
    assert_contains(&ran.ok(), r#"{"line":7,"#);
    let expected = [
        json!({"id": "7", "text": "two\nlines", "day": "2026-05-04", "paid": "TRUE", "sum": "0.3"}),
        json!({"id": "007", "text": "", "day": "", "paid": "", "sum": ""}),
        json!({"id": "", "text": "", "day": "", "paid": "", "sum": "2"}),
    ];
    assert_eq!(stub.take_states(), expected);
    stub.desk.run("ask Q -i book --sheet june --column text").ok();
    assert_eq!(stub.take_states(), ["later"]);
    stub.desk.run("ask Q -i book --sheet July").fails_saying("it has [`Lists`, `May`, `June`]");
}

#[test]
fn a_workbook_holds_text_as_text_and_probabilities_as_numbers() {
    let stub = Stub::agreeable();
    let texts = ["=1+1", "007", "1e5", "_x000D_ \u{1} <b>", "https://example.com"];
    stub.desk.write("in.csv", format!("text\n{}\n", texts.join("\n")));
    stub.desk.run("ask Q -j 1 -i in.csv --column text -o out.xlsx").ok();
    let rows = rows_of(&stub.desk, "out.xlsx");
    assert_eq!(rows[0][..4], ["text", "answer", "answer.probability", "answer.yes"].map(text));
    for (row, written) in rows[1..].iter().zip(texts) {
        assert_eq!(row[..5], [text(written), text("yes"), Data::Float(0.75), Data::Float(0.75), Data::Empty]);
    }
    stub.take_bodies();
    stub.desk.run("ask Q -j 1 -i out.xlsx --column text").ok();
    assert_eq!(stub.take_states(), texts);
    for name in ["out.xls", "out.csv.gz", "out.arrow"] {
        stub.desk.run(&format!("ask Q -i in.csv -o {name}")).fails_saying("must end in .xlsx");
    }
}

#[test]
fn a_cell_that_is_too_long_is_reported_and_never_cut() {
    let stub = Stub::agreeable();
    let longest = "a".repeat(32_767);
    stub.desk.write("in.csv", format!("text\n{longest}\n{}\n", "😀".repeat(16_384)));
    stub.desk
        .run("ask Q -i in.csv --column text -o out.xlsx")
        .fails_saying("in.csv, line 3: `text` has 32768 characters");
    let rows = rows_of(&stub.desk, "out.xlsx");
    assert_eq!(rows[1][0], text(&longest));
    assert_contains(&rows[2][0].to_string(), "so it is left out");
    assert_eq!(rows[2][1], text("yes"));
}

#[test]
fn the_sheet_with_the_column_is_read_with_whole_ids_and_merged_labels_and_a_stray_cell_widens_no_row() {
    let stub = Stub::agreeable();
    let mut workbook = Workbook::new();
    workbook.add_worksheet().write_column(0, 0, ["Summary", "3 tickets"]).unwrap();
    let sheet = workbook.add_worksheet();
    sheet.write_row(0, 0, ["id", "text", "ok"]).unwrap().write_column(1, 1, ["a", "b", "c"]).unwrap();
    sheet.write(1, 0, 1_234_567_890_123_456.0).unwrap().write(3, 2, "no").unwrap();
    sheet.merge_range(1, 2, 2, 2, "yes", &Format::new()).unwrap();
    sheet.write(4999, 16_383, "stray").unwrap().write(1_048_575, 25, "stray").unwrap();
    stub.desk.write("book.xlsx", workbook.save_to_buffer().unwrap());

    let rows = crate::json_lines(&stub.desk.run("ask Q -i book.xlsx --column text").ok());
    assert_eq!(rows[0]["input"], json!({"id": "1234567890123456", "text": "a", "ok": "yes"}));
    assert_eq!([&rows[1]["input"]["ok"], &rows[2]["input"]["ok"]], ["yes", "no"]);
    assert_eq!(rows[3]["input"], json!({"id": "", "text": "", "ok": "", "column 16384": "stray"}));
    assert_eq!(rows.len(), 5);
}
