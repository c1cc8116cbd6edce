//! `ask` uses the batch route where there is one, and its output cannot show whether it did.

use serde_json::Value;

use crate::harness::{Server, about};
use crate::stub::Stub;
use crate::{Desk, json_lines};

const ROWS: usize = 300;
const TOO_LONG: usize = 250;

#[test]
fn batches_give_each_row_the_answer_or_the_refusal_of_a_single_request() {
    // Large batches pass the limit on prompts, so some are refused whole.
    let server = Server::real("decider").flags("--max-tokens 300 --max-rows 60").start();
    let desk = Desk::new(server.url());
    let text =
        |row: usize| if row == TOO_LONG { "long ".repeat(900) + "text" } else { format!("ticket {row}") };
    desk.write("in.csv", "text\n".to_owned() + &(0..ROWS).map(|row| text(row) + "\n").collect::<String>());
    let printed = desk.run("ask -q ticket.json -i in.csv --column text").fails_saying("299 of 300 rows");
    assert!(
        server
            .get("/metrics")
            .text
            .contains(r#"gavel_requests_total{route="/v1/systemone/batch",code="200"}"#)
    );
    for (row, mut line) in json_lines(&printed).into_iter().enumerate().step_by(10) {
        let alone = server.ask(&about(text(row)));
        line.as_object_mut().unwrap().retain(|name, _| name != "line" && name != "input");
        if row == TOO_LONG {
            assert!(line["error"].as_str().unwrap().starts_with("the server answered 422"), "{line}");
        } else {
            assert_eq!(line.to_string(), alone.ok().to_string());
        }
    }
}

#[test]
fn a_server_without_the_route_is_asked_each_row_once_and_seldom_tried() {
    let stub = Stub::agreeable();
    stub.desk.write(
        "in.csv",
        "text\n".to_owned() + &(0..ROWS).map(|row| format!("row {row}\n")).collect::<String>(),
    );
    stub.desk.run("ask Q -i in.csv -o out.csv").ok();
    let (singles, batches): (Vec<_>, Vec<_>) = stub.take_states().into_iter().partition(Value::is_object);
    assert!(singles.len() == ROWS && batches.len() <= 2, "{} and {}", singles.len(), batches.len());
}
