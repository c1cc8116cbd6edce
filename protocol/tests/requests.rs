//! Parsing is validation: what a body may hold, and how each mistake is named.

use gavel_protocol::link::{Served, Wanted, Work};
use gavel_protocol::{Api, Call, Code, Content, Criteria, Error, Request, Rules, Style};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

const EXAMPLE: &str = r#"{"state": {"ticket": "A parcel arrived late."},
 "questions": {
   "route": {"type": "choice", "instructions": "Which team?", "criteria": {"delivery": "Delivery", "billing": "Billing"}},
   "urgent": {"type": "noul", "instructions": "Does this need an urgent fix?"},
   "satisfaction": {"type": "score", "instructions": "Rate the response.", "criteria": ["poor", "adequate", "good"]}}}"#;
const NOUL: &str = r#"{"type": "noul", "instructions": "Is it?"}"#;
const ROUTES: [Api; 3] = [Api::SystemOne, Api::Decide, Api::DecideShared];

fn parse_on(api: Api, body: &[u8], max_proxy_tokens: usize) -> Result<Request, Error> {
    Ok(Call::parse(api, body, &Rules::new(max_proxy_tokens))?.request)
}

fn parse(body: &str) -> Result<Request, Error> {
    parse_on(Api::SystemOne, body.as_bytes(), 32_000)
}

fn with_state(state: &str) -> String {
    format!(r#"{{"state": {state}, "questions": {{"q": {NOUL}}}}}"#)
}

fn with_question(question: &str) -> String {
    format!(r#"{{"state": "", "questions": {{"q": {question}}}}}"#)
}

fn with_field(field: &str) -> String {
    format!(r#"{{{field}, "state": "", "questions": {{"q": {NOUL}}}}}"#)
}

#[track_caller]
fn refused_on(route: Api, body: &str, phrases: &[&str]) {
    let error = parse_on(route, body.as_bytes(), 32_000).expect_err(body);
    assert_eq!(error.code, Code::InvalidRequest, "{error}");
    assert!(phrases.iter().all(|phrase| error.message.contains(phrase)), "{body}: {error}");
}

#[track_caller]
fn refused(body: &str, phrases: &[&str]) {
    refused_on(Api::SystemOne, body, phrases);
}

#[test]
fn the_size_proxy_of_the_example_is_92_and_the_limit_itself_passes() {
    assert_eq!(parse_on(Api::SystemOne, EXAMPLE.as_bytes(), 92).unwrap().proxy_tokens, 92);
    let error = parse_on(Api::SystemOne, EXAMPLE.as_bytes(), 91).unwrap_err();
    assert_eq!(error.code, Code::TooLong);
    for phrase in ["92", "91", "--max-input-proxy-tokens", "maximum context length"] {
        assert!(error.message.contains(phrase), "{error}");
    }
}

#[test]
fn a_body_far_over_the_limit_is_refused_with_its_whole_size() {
    let body = with_state(&format!("[{}0]", r#"12, -0, 1e2, "é\n", {"k": null}, "#.repeat(500)));
    let error = parse_on(Api::SystemOne, body.as_bytes(), 10).unwrap_err();
    assert!(error.message.contains(&format!(" {} ", parse(&body).unwrap().proxy_tokens)), "{error}");
}

#[test]
fn a_neighbouring_apis_word_gets_gavels_and_a_far_name_gets_no_guess() {
    refused(&with_question(r#"{"type": "noul", "criteria": {"yes": "x"}}"#), &["is `true`"]);
    refused(&with_question(r#"{"type": "boolean"}"#), &["nearest is `noul`"]);
    refused(&with_field(r#""temperature": 0"#), &["--temperature"]);
    refused(&with_field(r#""max_output": 1"#), &["the fields here are state, questions"]);
}

#[test]
fn a_misspelt_field_is_refused_with_the_nearest_name_at_every_level() {
    refused(&with_field(r#""ordering": 2"#), &["ordering:", "`orderings`"]);
    refused(&with_field(r#""State": """#), &["`state`"]);
    refused(
        &with_question(r#"{"type": "noul", "instruction": "?"}"#),
        &["questions.q.instruction:", "`instructions`"],
    );
    refused(&with_question(r#"{"type": "noul", "criteria": {"ture": "x"}}"#), &["criteria.ture", "`true`"]);
    refused(&with_question(r#"{"type": "choise"}"#), &["questions.q.type", "nearest is `choice`"]);
    let option =
        r#"{"state": "", "id": "d", "question": "?", "options": [{"id": "a", "desc": ""}, {"id": "b"}]}"#;
    refused_on(Api::Decide, option, &["options[0].desc", "`description`"]);
    refused_on(Api::DecideShared, r#"{"state": "", "decision": []}"#, &["`decisions`"]);
}

#[test]
fn fields_that_begin_x_are_ignored() {
    assert_eq!(parse(&with_field(r#""x_trace": {"a": [1]}"#)), parse(&with_state(r#""""#)));
    let extended = parse(&with_question(r#"{"type": "noul", "instructions": "Is it?", "x_note": 1}"#));
    assert_eq!(extended.unwrap().questions, parse(&with_question(NOUL)).unwrap().questions);
}

#[test]
fn a_duplicate_key_is_refused_wherever_it_is_and_however_it_is_spelt() {
    refused(&with_field(r#""state": "first""#), &["state", "twice"]);
    refused(&with_field(r#""x_a": 1, "x_a": 2"#), &["x_a", "twice"]);
    refused(&with_field(r#""x_a": {"k": 1, "k": 2}"#), &["x_a.k", "twice"]);
    refused(&with_state(r#"[{"a": 1, "\u0061": 2}]"#), &["state[0].a", "twice"]);
    refused(&with_question(&format!(r#"{NOUL}, "q": {NOUL}"#)), &["questions.q", "twice"]);
    refused(&with_question(r#"{"type": "noul", "type": "score"}"#), &["questions.q.type", "twice"]);
    refused(
        &with_question(r#"{"type": "choice", "criteria": {"a": "", "b": "", "a": ""}}"#),
        &["criteria.a", "twice"],
    );
}

#[test]
fn half_an_emoji_is_refused_and_a_whole_one_is_kept() {
    for half in [r#""\ud83d""#, r#""\ude00""#, r#""\ud83d x""#, r#""\ud83d\u0041""#, r#"{"\ud83d": 1}"#] {
        refused(&with_state(half), &["state", "surrogate"]);
    }
    let whole = with_state(r#""😀""#).into_bytes();
    let cut: Vec<_> = whole.iter().copied().filter(|&byte| byte != 0x80).collect();
    assert!(parse_on(Api::SystemOne, &cut, 100).unwrap_err().message.contains("UTF-8"));
    assert_eq!(parse(&with_state(r#""\ud83d\ude00""#)).unwrap().state, "😀".into());
}

#[test]
fn a_number_that_is_not_finite_is_refused() {
    for number in ["NaN", "Infinity", "-Infinity", "1e999", "-1e999"] {
        refused(&with_state(&format!("[{number}]")), &["state[0]", "not finite"]);
    }
}

#[test]
fn nesting_of_64_passes_and_of_65_does_not() {
    let nested = |depth: usize| with_state(&("[".repeat(depth - 1) + &"]".repeat(depth - 1)));
    assert!(parse(&nested(64)).is_ok());
    refused(&nested(65), &["64"]);
    refused(&nested(1_000_000), &["64"]);
}

#[test]
fn numbers_are_spelt_as_python_spells_them() {
    // The right side is `json.dumps(json.loads(left))`.
    for (sent, spelt) in [
        ("1", "1"),
        ("1.0", "1.0"),
        ("1.50", "1.5"),
        ("-0", "0"),
        ("-0.0", "-0.0"),
        ("1e2", "100.0"),
        ("1E+15", "1000000000000000.0"),
        ("1e16", "1e+16"),
        ("12345678901234567.0", "1.2345678901234568e+16"),
        ("0.0001", "0.0001"),
        ("0.00001", "1e-05"),
        ("-1.5e-7", "-1.5e-07"),
        ("0.30000000000000004", "0.30000000000000004"),
        ("5e-324", "5e-324"),
        ("1e-400", "0.0"),
        ("1.7976931348623157e308", "1.7976931348623157e+308"),
        ("123456789012345678901234567890", "123456789012345678901234567890"),
    ] {
        assert_eq!(Content::parse(sent.as_bytes()).unwrap().to_json(Style::Compact), spelt);
    }
}

#[test]
fn keys_and_options_keep_their_order() {
    let state = r#"{"z": [1, {"b": null, "a": true}], "10": "é\n", "9": {}}"#;
    assert_eq!(parse(&with_state(state)).unwrap().state.to_json(Style::Line), state);
    let request = parse(&with_question(r#"{"type": "choice", "criteria": {"z": null, "10": "", "9": []}}"#));
    let Criteria::Choice(options) = &request.unwrap().questions[0].criteria else { panic!("not a choice") };
    assert_eq!(options.iter().map(|(name, _)| name).collect::<Vec<_>>(), ["z", "10", "9"]);
}

#[test]
fn each_count_passes_at_its_limits_and_not_beyond() {
    fn named(count: usize, value: &Value) -> Value {
        (0..count).map(|n| (format!("n{n}"), value.clone())).collect()
    }
    fn listed(count: usize, mut item: Value) -> Value {
        (0..count)
            .map(|n| {
                item["id"] = format!("n{n}").into();
                item.clone()
            })
            .collect()
    }
    let check = |route, least: usize, most: usize, phrase, body: &dyn Fn(usize) -> String| {
        for count in [least, most] {
            parse_on(route, body(count).as_bytes(), 32_000).unwrap();
        }
        for count in [least - 1, most + 1] {
            refused_on(route, &body(count), &[phrase]);
        }
    };
    let noul: Value = serde_json::from_str(NOUL).unwrap();
    let question = |kind, criteria| with_question(&json!({"type": kind, "criteria": criteria}).to_string());
    check(Api::SystemOne, 1, 64, "questions", &|n| {
        json!({"state": "", "questions": named(n, &noul)}).to_string()
    });
    check(Api::SystemOne, 2, 255, "options per choice", &|n| question("choice", named(n, &Value::Null)));
    check(Api::SystemOne, 2, 10, "levels", &|n| question("score", vec![Value::Null; n].into()));
    check(Api::SystemOne, 1, 16, "orderings", &|n| with_field(&format!(r#""orderings": {n}"#)));
    check(Api::Decide, 2, 16, "options per choice", &|n| {
        json!({"state": "", "id": "d", "question": "?", "options": listed(n, json!({}))}).to_string()
    });
    check(Api::DecideShared, 1, 256, "decisions", &|n| {
        let decision = json!({"question": "?", "options": listed(2, json!({}))});
        json!({"state": "", "decisions": listed(n, decision)}).to_string()
    });
}

#[test]
fn a_wrong_shape_is_refused_by_its_field() {
    refused("[]", &["object"]);
    refused(&(with_state("[]") + "{}"), &["not valid JSON"]);
    refused(r#"{"state": ""}"#, &["questions", "required"]);
    for state in ["null", "1", "true"] {
        refused(&with_state(state), &["state: must be"]);
    }
    refused(&with_field(r#""model": 1"#), &["model"]);
    refused(&with_field(r#""orderings": 1.5"#), &["orderings"]);
    refused(&format!(r#"{{"state": "", "questions": {{"": {NOUL}}}}}"#), &["id is empty"]);
    refused(&with_question(r#"{"type": "noul"}"#), &["questions.q", "`instructions`"]);
    refused(&with_question(r#"{"type": "choice", "criteria": ["a", "b"]}"#), &["questions.q.criteria"]);
    refused(&with_question(r#"{"type": "score", "criteria": ["a", 2]}"#), &["questions.q.criteria[1]"]);
    let repeated = r#"{"state": "", "id": "d", "question": "?", "options": [{"id": "a"}, {"id": "a"}]}"#;
    refused_on(Api::Decide, repeated, &["options[1].id", "distinct"]);
}

#[test]
fn images_are_refused_because_this_server_reads_text() {
    for body in
        [with_field(r#""images": []"#), with_field(r#""assets": {}"#), with_question(r#"{"type": "box"}"#)]
    {
        refused(&body, &["reads text"]);
    }
}

#[test]
fn with_one_model_only_another_revision_is_not_found() {
    let check = |model: &str| {
        let only = Served { model: "decider-2b@533964dae8be".into(), ..Served::default() };
        Served::choose(&[only], Some(model)).map(drop).map_err(|error| error.code)
    };
    for model in ["jev-latest", "", "decider-2b@533964dae8be", "Mapika/decider-2b@533964dae8be954c5b5e"] {
        assert_eq!(check(model), Ok(()), "{model}");
    }
    for model in ["decider-2b@000000000000", "other@533964dae8be", "decider-2b@"] {
        assert_eq!(check(model), Err(Code::ModelNotFound), "{model}");
    }
}

fn any_json() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        any::<f64>().prop_map(Value::from),
        any::<Vec<char>>().prop_map(|text| text.into_iter().take(8).collect::<String>().into()),
    ];
    leaf.prop_recursive(4, 24, 4, |inner| {
        let key = any::<char>().prop_map(String::from);
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::vec((key, inner), 0..4).prop_map(Value::from_iter),
        ]
    })
}

/// The example with stretches replaced by noise or by scraps of JSON.
fn damaged_example() -> impl Strategy<Value = Vec<u8>> {
    const PIECES: &[&str] =
        &["\"", "{", "}", "[", "]", ",", ":", "\\u", "\\ud83d", "null", "-", "1e", "NaN", ""];
    let scrap =
        prop_oneof![prop::sample::select(PIECES).prop_map(Vec::from), any::<[u8; 1]>().prop_map(Vec::from)];
    prop::collection::vec((0..EXAMPLE.len() - 40, 0..8usize, scrap), 1..4).prop_map(|edits| {
        let mut body = EXAMPLE.as_bytes().to_vec();
        for (at, length, inserted) in edits {
            body.splice(at..at + length, inserted);
        }
        body
    })
}

proptest! {
    #![proptest_config(Config { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_bytes_give_a_request_or_a_422_and_never_a_panic(
        body in prop_oneof![any::<Vec<u8>>(), damaged_example(), any_json().prop_map(|json| json.to_string().into())],
        limit in prop_oneof![0..100usize, Just(32_000)],
    ) {
        for error in ROUTES.into_iter().filter_map(|route| parse_on(route, &body, limit).err()) {
            prop_assert_eq!(error.code.http_status(), 422);
            prop_assert!(!error.message.is_empty() && !error.message.contains(char::is_control), "{error:?}");
        }
    }

    #[test]
    fn any_state_crosses_the_link_on_one_line_unchanged_and_has_the_documented_size_proxy(state in any_json()) {
        let request = parse(&with_state(&format!("[{state:#}]"))).unwrap();
        let state_json = request.state.to_json(Style::Compact);
        prop_assert_eq!(serde_json::from_str::<Value>(&state_json).unwrap().to_string(), json!([state]).to_string());
        let questions = r#"{"q":{"type":"noul","instructions":"Is it?"}}"#;
        let compact = format!(r#"{{"model":"jev-1.13.0","state":{state_json},"questions":{questions}}}"#);
        prop_assert_eq!(request.proxy_tokens, compact.chars().count() / 4);

        let line = Work { wanted: Wanted::Answers, request, states: None }.to_line();
        prop_assert_eq!(line.iter().position(|&byte| byte == b'\n'), Some(line.len() - 1));
        prop_assert_eq!(serde_json::from_slice::<Work>(&line).unwrap().to_line(), line);
    }
}
