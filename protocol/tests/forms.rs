//! What a waiting job keeps is small, and answers exactly as the whole request would.

use gavel_protocol::link::{Extras, Served, Wanted, Work};
use gavel_protocol::{Api, Call, Distribution, Outcome, Request, Response, Rules, SharedResponse};
use serde_json::{Value, json};

fn rising_outcome(request: &Request) -> Outcome {
    let distributions = request.questions.iter().map(|question| {
        let count = question.criteria.option_count();
        let probabilities = (1..=count).map(|i| (2 * i) as f64 / (count * (count + 1)) as f64).collect();
        Distribution { probabilities, level_fit: vec![0.25; count], agreement: Some(0.5), fitted: None }
    });
    Outcome { distributions: distributions.collect(), input_tokens: 7 }
}

#[test]
fn a_form_gives_the_same_bytes_and_the_same_errors_as_its_request() {
    let questions = r#"{"state": [1], "orderings": 2, "questions": {
        "é\n": {"type": "choice", "criteria": {"z": "Last", "": null, "a\"😀": {"b": 1}}},
        "n": {"type": "noul", "instructions": "Is it?"},
        "s": {"type": "score", "criteria":
            [null, "\ufeff\u0001\"", {"b": 1.0, "a": [1e300, -0.0, 123456789012345678901234567890]}, []]}}}"#;
    let decision = r#""id": "d", "question": "Which?", "options": [{"id": "z"}, {"id": "a"}]"#;
    let shared = format!(r#"{{"state": "", "decisions": [{{{decision}}}]}}"#);
    for (api, body) in [(Api::SystemOne, questions), (Api::DecideShared, &shared)] {
        let call = || Call::parse(api, body.as_bytes(), &Rules::new(usize::MAX)).unwrap();
        let respond =
            |outcome: &Outcome| call().form.respond(&Served::default(), outcome.clone(), Extras::default());
        let request = call().request;
        let mut outcome = rising_outcome(&request);
        let whole = Response::new(&request, "", &outcome).unwrap();
        let expected = match api {
            Api::SystemOne => serde_json::to_string(&whole),
            _ => serde_json::to_string(&SharedResponse::from(whole)),
        };
        assert_eq!(String::from_utf8(respond(&outcome).unwrap()).unwrap(), expected.unwrap());

        outcome.distributions[0].probabilities[0] = f64::NAN;
        assert_eq!(respond(&outcome).unwrap_err(), Response::new(&request, "", &outcome).unwrap_err());
    }
}

#[test]
fn a_form_holds_nothing_of_the_state_and_less_than_the_line_for_the_costliest_questions() {
    let nested = Value::from(vec![json!([0]); 20_000]);
    let options = Value::from_iter((0..255).map(|option| (option.to_string(), Value::Null)));
    for question in [
        json!({"type": "score", "criteria": [nested, nested]}),
        json!({"type": "choice", "criteria": options}),
    ] {
        let about = |state| {
            Call::unlimited(&json!({"state": state, "questions": {"q": question}}).to_string()).unwrap()
        };
        let Call { request, form, .. } = about(json!(""));
        let line = Work { wanted: Wanted::Answers, request, states: None }.to_line();
        assert!(form.bytes() < line.len(), "{}", form.bytes());
        assert_eq!(about(nested.clone()).form.bytes(), form.bytes());
    }
}
