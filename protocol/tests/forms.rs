//! What a waiting job keeps is small, and answers exactly as the whole request would.

use gavel_protocol::link::{ToBackend, Wanted};
use gavel_protocol::{AnswerForm, Code, Distribution, Outcome, Request, Route};
use serde_json::{Value, json};

fn parse(route: Route, body: &str) -> Request {
    Request::parse(route, body.as_bytes(), usize::MAX).unwrap()
}

fn rising_outcome(request: &Request) -> Outcome {
    let distributions = request.questions.iter().map(|question| {
        let count = question.criteria.option_count();
        let probabilities = (1..=count).map(|i| (2 * i) as f64 / (count * (count + 1)) as f64).collect();
        Distribution { probabilities, level_fit: vec![0.25; count], agreement: Some(0.5) }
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
    for request in [
        parse(Route::SystemOne, questions),
        parse(Route::Decide, &format!(r#"{{"state": "", {decision}}}"#)),
        parse(Route::DecideShared, &format!(r#"{{"state": "", "decisions": [{{{decision}}}]}}"#)),
    ] {
        let mut outcome = rising_outcome(&request);
        let answer = AnswerForm::new(&request).respond("m@0", &outcome).unwrap();
        let expected = request.respond("m@0", &outcome).unwrap();
        assert_eq!(String::from_utf8(answer), String::from_utf8(expected));

        outcome.distributions[0].probabilities[0] = f64::NAN;
        let error = AnswerForm::new(&request).respond("m@0", &outcome).unwrap_err();
        assert_eq!(error, request.respond("m@0", &outcome).unwrap_err());
    }
}

#[test]
fn a_form_refuses_the_answer_of_another_revision_than_was_asked_for() {
    let body = r#"{"state": "", "model": "m@0", "questions": {"q": {"type": "noul", "instructions": "?"}}}"#;
    let request = parse(Route::SystemOne, body);
    let error = AnswerForm::new(&request).respond("m@1", &rising_outcome(&request)).unwrap_err();
    assert_eq!(error.code, Code::ModelNotFound);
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
            parse(Route::SystemOne, &json!({"state": state, "questions": {"q": question}}).to_string())
        };
        let request = about(json!(""));
        let bytes = AnswerForm::new(&request).bytes();
        assert!(
            bytes
                < ToBackend::Job {
                    id: 1,
                    owner: [0; 32],
                    wanted: Wanted::Answers,
                    request: &request,
                    states: ()
                }
                .to_line()
                .len(),
            "{bytes}"
        );
        assert_eq!(AnswerForm::new(&about(nested.clone())).bytes(), bytes);
    }
}
