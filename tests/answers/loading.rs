//! A setting that would change the answers, and cannot be honoured, stops the start by name.

use gavel_backend::family::Package;
use gavel_backend::folder::Folder;
use gavel_backend::layout::{self, Options};
use serde_json::{Value, json};

use crate::cases::{Checkpoint, LAYOUTS};
use crate::harness::{assert_contains, example};

#[track_caller]
fn check(checkpoint: Checkpoint, layout: Option<&str>, words: &str) {
    let options = Options { layout: layout.map(String::from), ..Options::default() };
    let Err(error) = Package::open(Folder::new(checkpoint.path())).prompter(&options, usize::MAX) else {
        panic!("it loaded, and should have named {words}");
    };
    assert_contains(&format!("{error:#}"), words);
}

/// Each refusal must name the first of its settings.
fn check_settings(fixture: &str, file: &str, refused: Value) {
    for settings in refused.as_array().unwrap() {
        let name = settings.as_object().unwrap().keys().next().unwrap();
        check(Checkpoint::fixture(fixture).with(file, settings.clone()), None, &format!("`{name}`"));
    }
}

#[test]
fn decider_settings_that_cannot_be_honoured_are_named() {
    let refused = json!([
        {"chat_template": true},
        {"layout": "schema"},
        {"layout": 1},
        {"schema_first": true},
        {"second_reading": {"below": 0.8, "temperature_by_options": {"a": 1, "b": 0}}},
        {"second_reading": true},
        {"isolated_levels": "false"},
        {"neutralize_none": 0},
        {"temperature": 0},
        {"temperature": "warm"},
        {"temperature": true},
        {"temperature_by_type": {"bool": 1.2}},
        {"temperature_by_type": {"noul": -1}},
        {"temperature_by_options": {"a": 1, "b": 0}},
        {"temperature_by_options": {"a": 1}, "temperature_by_type": null},
        {"temperature_by_options": {"a": 1, "b": 0, "max": 2}, "temperature_by_type": null},
        {"temperature_by_options": {"a": 1, "b": 0, "min": 0}, "temperature_by_type": null},
    ]);
    check_settings("decider", "decider_config.json", refused);
}

#[test]
fn d3_settings_that_cannot_be_honoured_are_named() {
    let refused = json!([
        {"format_id": "another-family"},
        {"format_version": 2},
        {"prompt": "d4"},
        {"attention_mode": "sliding"},
        {"prompt_layout": "header-v2"},
        {"pooling": "mean"},
        {"readout_dtype": "float16"},
        {"temperature": -1},
        {"temperature_by_questions": {"max_questions": [4, 4], "temperature": [1, 1, 1]}},
        {"temperature_by_questions": {"max_questions": [4], "temperature": [1]}},
        {"temperature_by_questions": {"max_questions": [4], "temperature": [1, 0]}},
        {"codes": ["A", "B"]},
        {"token_ids": Vec::from_iter(0..255)},
    ]);
    check_settings("d3", "decision_config.json", refused);
}

#[test]
fn a_setting_that_is_not_used_may_hold_anything() {
    let odd = r#"{"layout": 1, "chat_template": null, "release_date": 5, "temperature": 9, "temperature": " 2 ",
            "second_reading": {"below": 0}}"#;
    let checkpoint = Checkpoint::fixture("decider").with_text("decider_config.json", odd).with(
        "tokenizer_config.json",
        json!({"chat_template": 1, "add_bos_token": false, "pad_token": null}),
    );
    let options = Options { layout: Some("decider".into()), ..Options::default() };
    let prompter = Package::open(Folder::new(checkpoint.path())).prompter(&options, usize::MAX).unwrap();
    assert_eq!(prompter.surface().temperatures["noul"], 2.0);
    assert_eq!(prompter.surface().release_date, None);
}

#[test]
fn a_template_and_its_tokens_are_found_in_each_file_that_may_hold_them() {
    let source = "{{ bos_token }}{{ eos_token }}{{ messages[0].content }}\n\n";
    let named = json!([{"name": "tools", "template": ""}, 7, {"name": "default", "template": source}]);
    for file in ["tokenizer_config.json", "chat_template.json"] {
        for template in [json!(source), named.clone()] {
            let checkpoint = Checkpoint::fixture("decider-chat")
                .without("chat_template.jinja")
                .with("special_tokens_map.json", json!({"bos_token": {"content": "1"}, "eos_token": "2"}))
                .with("tokenizer_config.json", json!({"eos_token": "3"}))
                .with(file, json!({"chat_template": template}));
            let prompt = checkpoint.prompts(&example()).remove(0);
            assert!(prompt.starts_with("13Context:"), "{file}: {prompt}");
        }
    }
}

#[test]
fn a_temperature_is_never_guessed() {
    check_settings("knowline", "temperatures.json", json!([{"scale": 0.7}, {"score": 0}]));
    check(Checkpoint::fixture("intern").without("inference.py"), None, "inference.py is missing");
    for script in
        ["DEFAULT_TEMPERATURE = float(T)", "DEFAULT_TEMPERATURE = nan", "DEFAULT_TEMPERATURE_OLD = 2"]
    {
        check(Checkpoint::fixture("intern").with_text("inference.py", script), None, "DEFAULT_TEMPERATURE");
    }
}

#[test]
fn a_layout_that_does_not_fit_the_checkpoint_says_why() {
    let qwen = || Checkpoint::fixture("qwen3");
    check(
        qwen(),
        Some("decidr"),
        "choose from laya, clef, decider-chat, decider, d3, intern, knowline, kev, instruct, embedding",
    );
    check(qwen(), Some("intern"), "no `<decision>` token");
    check(qwen(), Some("d3"), "decision_config.json is missing");
    check(qwen().without("chat_template.jinja"), None, "no chat template");
    check(qwen().without("chat_template.jinja"), Some("decider-chat"), "no chat template");
    check(qwen().with_text("chat_template.jinja", "{% if %}"), None, "chat template is not valid");
    check(qwen().with_text("chat_template.jinja", "Hello"), None, "does not show a user turn");
    check(qwen().with_text("tokenizer.json", "{\"model\": {\"voc"), None, "tokenizer.json is not valid");
    check(
        qwen().edited("tokenizer.json", |file| file["model"]["type"] = "WordLevel".into()),
        None,
        "only BPE",
    );
    check(
        qwen().edited("tokenizer.json", |file| file["model"]["merges"] = json!([])),
        Some("knowline"),
        "labels",
    );
}

#[test]
fn interns_marker_must_lie_inside_the_vocabulary() {
    let checkpoint = Checkpoint::fixture("intern");
    let error =
        Package::open(Folder::new(checkpoint.path())).prompter(&Options::default(), 100).err().unwrap();
    assert_contains(&format!("{error:#}"), "outside the embedding table");
}

#[test]
fn the_listed_files_are_all_that_a_layout_reads() {
    for variant in LAYOUTS {
        let checkpoint = Checkpoint::variant(variant);
        let whole = checkpoint.prompter().surface().clone();
        let files = std::fs::read_dir(checkpoint.path()).unwrap();
        let names: Vec<_> = files.map(|file| file.unwrap().file_name().into_string().unwrap()).collect();
        let unlisted = names.iter().filter(|name| !layout::FILES.contains(&name.as_str()));
        assert_eq!(unlisted.fold(checkpoint, |copy, name| copy.without(name)).prompter().surface(), &whole);
    }
}

#[test]
fn a_refused_setting_stops_the_server_with_its_name() {
    let checkpoint =
        Checkpoint::fixture("decider").with("decider_config.json", json!({"schema_first": true}));
    assert_contains(&checkpoint.serve().fail(), "`schema_first` prompts are not supported");
}
