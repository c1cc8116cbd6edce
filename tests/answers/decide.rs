//! `/decide` and `/decide/shared`, against the same decisions sent to `/v1/systemone`.

use std::ops::Range;

use serde_json::{Value, json};

use crate::cases::{Checkpoint, LAYOUTS, probabilities};
use crate::harness::Server;

const STATE: &str = "A parcel arrived late.";

/// The options of decision `number`: two, three or four.
fn options(number: usize) -> impl Iterator<Item = (String, String)> {
    (0..2 + number % 3).map(move |option| (format!("team{option}"), format!("Desk {number}")))
}

fn decision(number: usize) -> Value {
    let options = Value::from_iter(options(number).map(|(id, text)| json!({"id": id, "description": text})));
    json!({"id": format!("row-{number}</think>"), "question": format!("Who takes case {number}?"), "options": options})
}

fn shared(count: usize, orderings: usize) -> String {
    json!({"state": STATE, "decisions": Value::from_iter((0..count).map(decision)), "orderings": orderings})
        .to_string()
}

/// The probabilities of those decisions as the choices `q1`, `q2`, … of one request.
fn as_choices(server: &Server, numbers: Range<usize>, orderings: usize) -> Vec<Vec<f64>> {
    let questions = (1..).zip(numbers).map(|(name, number)| {
        let (instructions, criteria) = (&decision(number)["question"], Value::from_iter(options(number)));
        (format!("q{name}"), json!({"type": "choice", "instructions": instructions, "criteria": criteria}))
    });
    let request = json!({"state": STATE, "questions": Value::from_iter(questions), "orderings": orderings});
    probabilities(&server.ask(&request).ok())
}

fn results(server: &Server, body: String) -> Value {
    let reply = server.post("/decide/shared", body).ok();
    Value::from_iter(
        reply["results"].as_array().unwrap().iter().map(|result| result["probabilities"].clone()),
    )
}

#[test]
fn a_decision_is_answered_as_a_choice_on_every_layout() {
    for variant in LAYOUTS {
        let checkpoint = Checkpoint::variant(variant);
        let server = checkpoint.serve().start();
        let mut one = decision(1);
        (one["state"], one["orderings"]) = (STATE.into(), 2.into());
        let reply = server.post("/decide", one.to_string()).ok();
        assert_eq!(reply["probabilities"], json!(as_choices(&server, 1..2, 2)[0]), "{variant}");
        assert_eq!(results(&server, shared(5, 3)), json!(as_choices(&server, 0..5, 3)), "{variant}");
    }
}

#[test]
fn intern_decision_packs_sixteen_decisions_to_a_prompt_and_reads_each_order_as_a_wave() {
    let server = Server::real("intern").flags("--max-rows 10").start();
    let packs = [0..16, 16..32, 32..33].map(|pack| as_choices(&server, pack, 2));
    assert_eq!(results(&server, shared(33, 2)), json!(packs.concat()));
    server.post("/decide/shared", shared(33, 4)).error_saying(422, "too_long", "12 prompts");
    // The last pack is one decision of two options, which has only two orders.
    server.post("/decide/shared", shared(49, 3)).error_saying(422, "too_long", "11 prompts");
    server.post("/decide/shared", shared(160, 1)).ok();
}

#[test]
fn the_most_decisions_are_answered_in_order_on_a_layout_of_one_question_a_prompt() {
    let server = Server::real("decider").start();
    let quarters = [0..64, 64..128, 128..192, 192..256].map(|quarter| as_choices(&server, quarter, 1));
    assert_eq!(results(&server, shared(256, 1)), json!(quarters.concat()));
}
