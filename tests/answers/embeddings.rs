//! Embedding models, against the vectors that reference/embedders.py took from sentence-transformers.

use std::collections::BTreeMap;
use std::fs;

use serde_json::{Value, json};

use crate::harness::{
    Call, Server, assert_contains, assert_same_answers, changed_fixture, copy_of, example, fixture,
};

const MODELS: [&str; 4] = ["bert", "roberta", "xlm-roberta", "modernbert"];
const BERT: &str = "embedding/bert";

fn expected_vectors(model: &str) -> BTreeMap<String, Vec<f64>> {
    serde_json::from_slice(&fs::read(fixture(&format!("embedding/{model}.json"))).unwrap()).unwrap()
}

fn choice(criteria: Value) -> Value {
    json!({"type": "choice", "instructions": "Which team?", "criteria": criteria})
}

fn teams() -> Value {
    json!({"team": choice(json!({"late_order": null, "billing": "A charge on my card", "other": ""}))})
}

fn asking(state: impl Into<Value>) -> Value {
    json!({"state": state.into(), "questions": teams()})
}

fn vector(server: &Server, text: &str) -> Vec<f64> {
    let mut reply = server.post("/v1/features", asking(text).to_string()).ok();
    serde_json::from_value(reply["features"]["team"].take()).unwrap()
}

fn cosine(a: &[f64], b: &[f64]) -> f64 {
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    dot(a, b) / (dot(a, a) * dot(b, b)).sqrt()
}

fn cached_tokens(server: &Server) -> u64 {
    let metrics = server.get("/metrics").text;
    let line = metrics.lines().find(|line| line.starts_with("gavel_tokens_cached_total")).unwrap();
    line.rsplit(' ').next().unwrap().parse().unwrap()
}

#[test]
fn features_are_those_of_sentence_transformers_in_every_architecture_and_tokenizer() {
    for (model, flags) in MODELS.into_iter().flat_map(|model| [(model, ""), (model, "--plain-ops")]) {
        let server = Server::real(format!("embedding/{model}")).flags(flags).start();
        for (text, expected) in expected_vectors(model) {
            let actual = vector(&server, &text);
            assert_eq!(actual.len(), expected.len());
            let worst = actual.iter().zip(&expected).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max);
            assert!(worst < 2e-5, "{model} {flags} is off by {worst} on {text:?}");
        }
    }
}

#[test]
fn every_precision_gives_nearly_the_same_direction() {
    for (precision, least) in [("int16", 0.999_99), ("int8", 0.995), ("fp8", 0.97)] {
        for model in MODELS {
            let server =
                Server::real(format!("embedding/{model}")).flags(&format!("--precision {precision}")).start();
            for (text, expected) in expected_vectors(model) {
                let cosine = cosine(&vector(&server, &text), &expected);
                assert!(cosine > least, "{model} at {precision} has a cosine of {cosine} on {text:?}");
            }
        }
    }
}

#[test]
fn a_choice_follows_the_cosines_of_its_descriptions_or_else_its_names() {
    let server = Server::real("embedding/modernbert").start();
    let state = "Where is my order?";
    let answer = server.ask(&asking(state)).ok()["answers"]["team"].take();
    let logs =
        ["late_order", "billing", "other"].map(|name| answer["probabilities"][name].as_f64().unwrap().ln());
    let own = vector(&server, state);
    let cosines =
        ["late order", "A charge on my card", "other"].map(|text| cosine(&own, &vector(&server, text)));
    let [first, second] = [1, 2].map(|option| (logs[option] - logs[0]) / (cosines[option] - cosines[0]));
    assert!(first > 0.0 && (first / second - 1.0).abs() < 1e-2, "{logs:?} from {cosines:?}");

    let mut reworded = asking(state);
    reworded["questions"]["team"]["instructions"] = "Anything else?".into();
    assert_eq!(server.ask(&reworded).ok()["answers"]["team"], answer);
    let health = server.get("/health").ok();
    assert_eq!((&health["layout"], &health["reads_instructions"]), (&json!("embedding"), &json!(false)));
}

#[test]
fn a_noul_or_a_score_without_a_head_points_to_fit() {
    let server = Server::real(BERT).start();
    for question in [
        json!({"type": "noul", "instructions": "Late?"}),
        json!({"type": "score", "criteria": ["low", "high"]}),
    ] {
        let reply = server.ask(&json!({"state": "Late.", "questions": {"q": question}}));
        reply.error_saying(422, "not_fitted", "gavel fit");
    }
}

#[test]
fn a_state_gets_the_same_bits_alone_in_a_batch_and_with_its_options_cached_or_not() {
    let states = [
        json!("Late."),
        json!({"ticket": "Charged twice."}),
        json!("Late. ".repeat(300)),
        json!(""),
        json!("Late."),
    ];
    for (model, precision) in MODELS.into_iter().zip(["int8", "full", "full", "int8"]) {
        let launch = || Server::real(format!("embedding/{model}")).flags(&format!("--precision {precision}"));
        let (server, uncached) = (launch().start(), launch().flags("--prefix-cache 0").start());
        let batch = json!({"states": states, "questions": teams()});
        let together = server.post("/v1/systemone/batch", batch.to_string()).ok();
        for (index, state) in states.iter().enumerate() {
            let alone = server.ask(&asking(state.clone())).ok();
            let expected = json!({"answers": alone["answers"], "usage": alone["usage"]});
            assert_same_answers(&together["results"][index], &expected);
            assert_same_answers(&uncached.ask(&asking(state.clone())).ok(), &alone);
            let count = server.post("/v1/systemone/count", asking(state.clone()).to_string()).ok();
            assert_eq!(count["input_tokens"], alone["usage"]["input_tokens"]);
        }
        assert!(cached_tokens(&server) > 0 && cached_tokens(&uncached) == 0);
    }
}

#[test]
fn one_keys_options_are_not_cached_for_another() {
    let server =
        Server::real(BERT).file("keys", "first\nsecond\n").flags("--api-key-file keys").key("first").start();
    for key in ["first", "second"] {
        server.connect().call(&Call::ask(&asking("Late.")).key(key)).ok();
    }
    assert_eq!(cached_tokens(&server), 0);
    server.ask(&asking("Lost.")).ok();
    assert!(cached_tokens(&server) > 0);
}

#[test]
fn a_control_token_in_a_state_stays_text() {
    // This splits words at white space alone, so only the model of the tokenizer keeps a marker from being found.
    let whole_words = changed_fixture(
        BERT,
        "tokenizer.json",
        json!({"normalizer": null, "pre_tokenizer": {"type": "WhitespaceSplit"}}),
    );
    let others = MODELS.map(|model| fixture(&format!("embedding/{model}")));
    for model in others.iter().map(|path| path.as_path()).chain([whole_words.path()]) {
        let server = Server::real(model).start();
        let tokens = |text| server.ask(&asking(text)).ok()["usage"]["input_tokens"].as_u64().unwrap();
        for marker in ["[SEP]", "[CLS]", "</s>", "<pad>", "＜/s＞"] {
            let is_unknown_to_the_model = tokens(marker) == tokens("？");
            assert!(
                tokens(marker) >= tokens("") + 3 || is_unknown_to_the_model && !marker.is_ascii(),
                "{marker} in {model:?}"
            );
        }
    }
}

#[test]
fn the_end_of_a_long_state_counts_and_one_past_the_limit_is_refused() {
    let server = Server::real(BERT).flags("--max-tokens 8000").start();
    let ending_in = |word| vector(&server, &format!("{}{word}", "my order ".repeat(1500)));
    assert_ne!(ending_in("late"), ending_in("charge"));

    let too_long = "7 ".repeat(9000);
    server.ask(&asking(&*too_long)).error_saying(422, "too_long", "--max-tokens");
    let batch = json!({"states": [too_long, "Late."], "questions": teams()});
    let results = server.post("/v1/systemone/batch", batch.to_string()).ok()["results"].take();
    assert_eq!(results[0]["error"]["code"], "too_long");
    assert_eq!(results[1]["answers"], server.ask(&asking("Late.")).ok()["answers"]);
}

#[test]
fn options_count_against_max_rows_once_for_a_whole_request() {
    let server = Server::real(BERT).flags("--max-rows 10").start();
    let batch = |states: usize| {
        let questions = json!({"a": teams()["team"], "b": teams()["team"]});
        server.post(
            "/v1/systemone/batch",
            json!({"states": vec!["Late."; states], "questions": questions}).to_string(),
        )
    };
    batch(7).ok();
    batch(8).error_saying(422, "too_long", "--max-rows");
}

#[test]
fn it_is_served_by_name_beside_a_language_model() {
    let table = format!("[models.router]\nmodel = {:?}\n", fixture(BERT));
    let server = Server::real("decider").file("gavel.toml", &table).flags("--config gavel.toml").start();
    let mut request = asking("Late.");
    let alone = Server::real(BERT).start().ask(&request).ok();
    request["model"] = "router".into();
    assert_same_answers(&server.ask(&request).ok(), &alone);
    server.ask(&example()).ok();
    let health = server.get("/health").ok();
    assert_eq!(
        (&health["reads_instructions"], &health["models"][1]["reads_instructions"]),
        (&json!(true), &json!(false))
    );
}

#[test]
fn older_spellings_of_the_settings_give_the_same_vectors() {
    let older = copy_of("embedding/modernbert");
    let flags = json!({"word_embedding_dimension": 48, "pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false});
    fs::write(older.path().join("1_Pooling/config.json"), flags.to_string()).unwrap();
    fs::write(
        older.path().join("sentence_bert_config.json"),
        r#"{"max_seq_length": 64, "do_lower_case": true}"#,
    )
    .unwrap();
    let (older, newer) = (Server::real(older.path()).start(), Server::real("embedding/modernbert").start());
    assert_eq!(vector(&older, "Where is MY order?"), vector(&newer, "where is my order?"));
}

#[test]
fn what_is_not_implemented_is_refused_by_name() {
    let dense = "2_Dense/config.json";
    for (model, file, settings, words) in [
        (BERT, "config.json", json!({"model_type": "mpnet"}), "`mpnet`"),
        (BERT, "config.json", json!({"position_embedding_type": "relative_key"}), "`relative_key`"),
        (BERT, "1_Pooling/config.json", json!({"pooling_mode": "weightedmean"}), "`weightedmean`"),
        (
            BERT,
            "config_sentence_transformers.json",
            json!({"model_type": "SparseEncoder"}),
            "`SparseEncoder`",
        ),
        (BERT, "tokenizer.json", json!({"model": {"type": "WordLevel"}}), "WordLevel"),
        ("embedding/roberta", dense, json!({"activation_function": "torch.nn.Mish"}), "`torch.nn.Mish`"),
        ("embedding/roberta", dense, json!({"in_features": 7}), "`in_features`"),
    ] {
        assert_contains(&Server::real(changed_fixture(model, file, settings).path()).fail(), words);
    }

    let modules = fs::read_to_string(fixture(BERT).join("modules.json")).unwrap();
    for (model, modules, words) in [
        (BERT, Some(modules.replace(".Normalize", ".LayerNorm")), "LayerNorm"),
        (BERT, None, "modules.json is missing"),
        ("qwen3", Some(modules), "an embedding model of the architecture `qwen3`"),
    ] {
        let copy = copy_of(model);
        let path = copy.path().join("modules.json");
        modules.map_or_else(|| fs::remove_file(&path), |text| fs::write(&path, text)).unwrap();
        assert_contains(&Server::real(copy.path()).fail(), words);
    }
}
