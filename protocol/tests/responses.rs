//! From distributions to the JSON that a caller reads.

use gavel_protocol::link::{Effort, FromBackend, JobResult, Served};
use gavel_protocol::{Call, Code, Distribution, Error, Outcome};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

/// Options are named so that sorting them would reverse them.
fn question(kind: &str, options: usize) -> Value {
    let names = (0..options).map(|index| format!("o{}", 999 - index));
    match kind {
        "choice" => {
            json!({"type": kind, "criteria": Value::from_iter(names.map(|name| (name, Value::Null)))})
        }
        "score" => json!({"type": kind, "criteria": Value::from_iter(names)}),
        _ => json!({"type": kind, "instructions": "Is it?"}),
    }
}

/// Takes the distribution across the link, as the front does.
fn respond(question: &Value, distribution: Distribution) -> Result<Value, Error> {
    let body = json!({"state": "", "questions": {"q": question}}).to_string();
    let form = Call::unlimited(&body).unwrap().form;
    let outcome = Outcome { distributions: vec![distribution], input_tokens: 1 };
    let result = JobResult::Answered { outcome, effort: Effort::default(), extras: Default::default() };
    let FromBackend::Done { result: JobResult::Answered { outcome, .. }, .. } =
        serde_json::from_slice(&FromBackend::Done { id: 1, result }.to_line()).unwrap()
    else {
        panic!("the frame changed on the link");
    };
    let json = form.respond(&Served::default(), outcome, Default::default())?;
    Ok(serde_json::from_slice::<Value>(&json).unwrap()["answers"]["q"].take())
}

fn plain(probabilities: &[f64]) -> Distribution {
    Distribution { probabilities: probabilities.into(), ..Distribution::default() }
}

fn answer(kind: &str, probabilities: &[f64]) -> Value {
    respond(&question(kind, probabilities.len()), plain(probabilities)).unwrap()
}

#[track_caller]
fn assert_near(value: &Value, expected: f64) {
    assert!((value.as_f64().unwrap() - expected).abs() < 1e-12, "{value} is not {expected}");
}

#[test]
fn confidence_follows_the_documented_examples() {
    assert_near(&answer("choice", &[0.88, 0.12])["confidence"], 0.76);
    assert_near(&answer("score", &[0.0, 0.95, 0.05])["confidence"], 0.925);
    let score = answer("score", &[0.1, 0.6, 0.3]);
    assert_near(&score["confidence"], 0.4);
    assert_near(&score["score"], 1.2);
    assert_near(&score["x_p_max"], 0.6);
    assert_near(&answer("score", &[0.5, 0.0, 0.5])["confidence"], 0.0);
}

#[test]
fn certainty_runs_from_0_for_an_even_spread_to_1_for_a_sure_answer() {
    assert_near(&answer("choice", &[0.25; 4])["certainty"], 0.0);
    assert_near(&answer("choice", &[0.5, 0.5, 0.0, 0.0])["certainty"], 0.5);
    assert_near(&answer("choice", &[0.0, 1.0])["certainty"], 1.0);
}

#[test]
fn a_tie_goes_to_the_first_option() {
    assert_eq!(answer("choice", &[0.2, 0.4, 0.4])["choice"], "o998");
}

#[test]
fn a_noul_is_the_probability_of_true() {
    let expected = json!({"type": "noul", "noul": 0.75, "probabilities": {"false": 0.25, "true": 0.75}});
    assert_eq!(answer("noul", &[0.25, 0.75]), expected);
}

#[test]
fn a_score_read_level_by_level_carries_its_fit_and_a_null_level_reads_as_empty() {
    let levels = json!({"type": "score", "criteria": [null, {"b": 1.0}]});
    let answer = respond(&levels, Distribution { level_fit: vec![0.25, 0.5], ..plain(&[0.5, 0.5]) }).unwrap();
    assert_eq!((&answer["level_fit"], &answer["fit_mass"]), (&json!({"0": 0.25, "1": 0.5}), &json!(0.75)));
    assert_eq!(answer["legend"], json!({"0": "", "1": {"b": 1.0}}));
}

#[test]
fn what_is_not_a_distribution_fails_with_500_and_never_leaves_as_null() {
    let odd = [&[f64::NAN, 1.0][..], &[f64::INFINITY, 0.0], &[1.5, -0.5], &[0.5, 0.499_999], &[1.0], &[]];
    let odd_fit = Distribution { level_fit: vec![f64::NAN, 0.5], ..plain(&[0.5, 0.5]) };
    for distribution in odd.map(plain).into_iter().chain([odd_fit]) {
        for kind in ["choice", "noul", "score"] {
            let error = respond(&question(kind, 2), distribution.clone()).unwrap_err();
            assert!(error.code == Code::Internal && error.message.contains("questions.q"), "{error}");
        }
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn probabilities_leave_unrounded_in_order_and_sum_to_1(
        logits in prop_oneof![prop::collection::vec(-40.0..40.0f64, 2..=10), prop::collection::vec(-2.0..2.0f64, 11..=255)],
    ) {
        let total: f64 = logits.iter().map(|logit| logit.exp()).sum();
        let sent: Vec<_> = logits.iter().map(|logit| logit.exp() / total).collect();
        for kind in ["choice", "score"].into_iter().take(if sent.len() <= 10 { 2 } else { 1 }) {
            let answer = answer(kind, &sent);
            let read: Vec<_> = answer["probabilities"].as_object().unwrap().values().filter_map(Value::as_f64).collect();
            prop_assert_eq!(&read, &sent);
            prop_assert!((read.iter().sum::<f64>() - 1.0).abs() <= 1e-9);
            for measure in ["confidence", "certainty", "x_p_max"] {
                prop_assert!((0.0..=1.0).contains(&answer[measure].as_f64().unwrap()));
            }
        }
    }
}
