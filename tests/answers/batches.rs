//! `/v1/systemone/batch` and `/v1/systemone/count`, held against `/v1/systemone`.

use serde_json::{Value, json};

use crate::cases::{Checkpoint, FORM_LAYOUTS, LAYOUTS};
use crate::harness::{Reply, Server, about, assert_contains, assert_same_answers, batch_about, example};

fn batch(server: &Server, states: &[Value]) -> Reply {
    server.post("/v1/systemone/batch", batch_about(states).to_string())
}

fn count(server: &Server, request: &Value) -> Value {
    server.post("/v1/systemone/count", request.to_string()).ok()
}

#[test]
fn each_state_of_a_batch_gets_the_bits_that_it_gets_alone_in_every_layout() {
    let states = [
        json!("Late."),
        json!({"ticket": "Charged twice.", "tries": 3}),
        json!("Late."),
        json!("Late. It is very late. ".repeat(30)),
        json!([{"role": "user", "content": "Where is it?"}]),
        json!(""),
    ];
    for layout in LAYOUTS.into_iter().chain(FORM_LAYOUTS) {
        let checkpoint = Checkpoint::variant(layout);
        let server = checkpoint.serve().start();
        let together = batch(&server, &states).ok();
        let mut tokens = 0;
        for (index, state) in states.iter().enumerate() {
            let alone = server.ask(&about(state.clone())).ok();
            let expected = json!({"answers": alone["answers"], "usage": alone["usage"]});
            assert_same_answers(&together["results"][index], &expected);
            assert_eq!(together["model"], alone["model"]);
            tokens += alone["usage"]["input_tokens"].as_u64().unwrap();
        }
        assert_eq!(together["total_usage"]["input_tokens"], tokens);
    }
}

#[test]
fn a_state_that_is_too_long_has_an_error_in_its_place() {
    let server = Server::real("decider").flags("--max-tokens 256").start();
    let past_the_model = json!("late ".repeat(1000));
    let past_the_proxy = json!("late ".repeat(100_000));
    let reply = batch(&server, &[past_the_model.clone(), json!("Late."), past_the_proxy.clone()]).ok();
    assert_eq!(reply["results"][1]["answers"], server.ask(&about("Late.")).ok()["answers"]);
    for index in [0, 2] {
        let error = &reply["results"][index]["error"];
        assert_eq!(error["code"], "too_long");
        assert_contains(error["message"].as_str().unwrap(), "max_tokens_exceeded");
    }
    for only in [past_the_model, past_the_proxy] {
        let reply = batch(&server, &[only]).ok();
        assert_eq!(reply["results"][0]["error"]["code"], "too_long");
        assert_eq!(reply["total_usage"]["input_tokens"], 0);
    }
}

#[test]
fn a_batch_takes_one_to_64_states_and_names_a_bad_one() {
    let server = Server::real("decider").start();
    let numbered = Vec::from_iter((0..65).map(|number| json!(format!("Parcel {number}"))));
    assert_eq!(batch(&server, &numbered[..64]).ok()["results"].as_array().unwrap().len(), 64);
    batch(&server, &numbered).error_saying(422, "invalid_request", "send 1 to 64");
    batch(&server, &[]).error_saying(422, "invalid_request", "send 1 to 64");
    batch(&server, &[json!("Late."), json!(7)]).error_saying(422, "invalid_request", "states[1]");
    server.post("/v1/systemone/batch", example().to_string()).error_saying(422, "invalid_request", "states");
}

#[test]
fn a_count_is_what_the_answer_reports_and_computes_nothing() {
    for layout in LAYOUTS.into_iter().chain(FORM_LAYOUTS) {
        let checkpoint = Checkpoint::variant(layout);
        let server = checkpoint.serve().start();
        let counted = count(&server, &example());
        assert_eq!(server.status()["tokens"]["computed"], 0);
        let answered = server.ask(&example()).ok();
        assert_eq!(counted["input_tokens"], answered["usage"]["input_tokens"], "{layout}");
        assert_eq!(counted["model"], answered["model"]);
        assert_eq!(counted["prompts"], checkpoint.prompts(&example()).len(), "{layout}");
        assert_eq!(counted["fits"], true);
    }
}

#[test]
fn a_count_fits_exactly_when_the_request_is_answered() {
    let request = about("late ".repeat(200));
    let longest = count(&Server::real("decider").start(), &request)["longest_prompt"].as_u64().unwrap();
    for (limit, status) in [(longest, 200), (longest - 1, 422)] {
        let server = Server::real("decider").flags(&format!("--max-tokens {limit}")).start();
        let counted = count(&server, &request);
        assert_eq!((&counted["longest_prompt"], &counted["max_tokens"]), (&json!(longest), &json!(limit)));
        assert_eq!(counted["fits"], status == 200);
        assert_eq!(server.ask(&request).status, status);
    }
}

#[test]
fn a_request_too_long_to_tokenize_is_estimated_and_a_malformed_one_refused() {
    let server = Server::real("decider").start();
    let counted = count(&server, &about("late ".repeat(1 << 20)));
    assert_eq!((&counted["fits"], &counted["x_estimated"]), (&json!(false), &json!(true)));
    server.post("/v1/systemone/count", r#"{"state": "x"}"#).error_saying(422, "invalid_request", "questions");
}
