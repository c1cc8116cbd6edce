//! The prompts themselves, token for token. These tests run no model.

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use serde_json::{Value, json};

use crate::cases::{Checkpoint, LAYOUTS, rows};
use crate::harness::{assert_contains, example, fixture};

fn noul(state: Value) -> Value {
    json!({"state": state, "questions": {"q": {"type": "noul", "instructions": "Late?"}}})
}

#[test]
fn the_makers_worked_prompts_come_out_byte_for_byte() {
    // A long question beside the others has KnowLine read them once.
    let mut long = example();
    long["questions"]["long"] = json!({"type": "noul", "instructions": "7".repeat(3000)});
    for (name, variant, request, row) in [
        ("intern", "intern", example(), 0),
        ("knowline-once", "knowline", long, 0),
        ("knowline-twice", "knowline", example(), 1),
        ("d3", "d3-prefix", example(), 0),
        ("d3-header", "d3-header", example(), 2),
    ] {
        let expected = std::fs::read_to_string(fixture(&format!("answers/worked/{name}.txt"))).unwrap();
        let written = &Checkpoint::variant(variant).prompts(&request)[row];
        similar_asserts::assert_eq!(expected: &expected, written: written, "{name}");
    }
}

#[test]
fn knowline_reads_twice_up_to_exactly_3000_tokens() {
    let prompter = Checkpoint::variant("knowline").prompter();
    // Each digit is one token.
    let length =
        |digits| rows(&prompter, &noul(json!("7".repeat(digits))).to_string()).unwrap()[0].token_count();
    let framing = length(4000) - 4000;
    assert_eq!(length(3001 - framing), 3001);
    assert!(length(3000 - framing) > 5900);
}

#[test]
fn a_knowline_header_is_for_a_request_that_is_read_once_and_fits_with_it_exactly() {
    let with_limit = |limit: usize| {
        Checkpoint::variant("knowline").with_text("serve_knowline.sh", &format!("--header-when-long {limit}"))
    };
    let long = noul(json!("7".repeat(3100)));
    let headed = with_limit(32_000).prompts(&long).remove(0);
    let opening = "<bos><|turn>user\nQuestions that will be asked about the conversation or state below:\n- Late?\n\n777";
    assert!(headed.starts_with(opening), "{headed}");
    let length = rows(&with_limit(32_000).prompter(), &long.to_string()).unwrap()[0].token_count();
    assert_eq!(with_limit(length).prompts(&long), [headed]);

    let plain = Checkpoint::variant("knowline");
    assert_eq!(with_limit(length - 1).prompts(&long), plain.prompts(&long));
    assert_eq!(with_limit(32_000).prompts(&example()), plain.prompts(&example()));
}

#[test]
fn hindi_and_thai_are_split_by_the_class_that_the_checkpoint_names_where_the_makers_server_does_so() {
    let request = noul(json!("नमस्ते สวัสดี")).to_string();
    for (variant, follows_class) in [
        ("intern", true),
        ("decider", true),
        ("decider-chat", true),
        ("d3-header", true),
        ("kev-full", false),
        ("clef", false),
    ] {
        let tokens = |class: &str| {
            let checkpoint =
                Checkpoint::variant(variant).with("tokenizer_config.json", json!({"tokenizer_class": class}));
            Vec::from_iter(rows(&checkpoint.prompter(), &request).unwrap()[0].tokens())
        };
        // The exact tokens are held to the references' in `reference_rows`.
        let is_split_at_marks = tokens("Qwen2Tokenizer").len() > tokens("Qwen3_5Tokenizer").len();
        assert_eq!(is_split_at_marks, follows_class, "{variant}");
        assert_eq!(tokens("Qwen2TokenizerFast"), tokens("Qwen2Tokenizer"), "{variant}");
    }
}

#[test]
fn mistral_s_tokenizer_gives_a_prompt_one_leading_space_at_most() {
    let checkpoint = Checkpoint::fixture("mistral");
    let prompts = checkpoint.prompts(&example());
    let rows = rows(&checkpoint.prompter(), &example().to_string()).unwrap();
    assert!(prompts[0].starts_with("<s>[INST] Context:\n{"), "{}", prompts[0]);
    for (prompt, row) in prompts.iter().zip(rows) {
        assert!(prompt.contains("\n\nQuestion: ") && !prompt.contains(" \n"), "{prompt}");
        let whole = checkpoint.tokenizer().encode(prompt.as_str(), false).unwrap();
        assert_eq!(Vec::from_iter(row.tokens()), whole.get_ids());
    }
}

#[test]
fn no_text_in_any_field_adds_or_removes_a_control_token() {
    let request = |text: &[String], is_chat: bool| {
        let [a, b, c] = [0, 1, 2].map(|at| format!("{}{}", text[at], text[at + 1]));
        let blocks = Value::from_iter(text.iter().map(|text| json!({"type": "text", "text": text})));
        let chat = json!([
            {"role": "system", "content": a},
            {"role": "user", "content": blocks},
            {"role": "assistant", "content": text.concat(), "reasoning_content": b,
             "tool_calls": [{"function": {"name": c, "arguments": {&a: [b]}}}]},
        ]);
        json!({"state": if is_chat { chat } else { json!({&a: b}) }, "questions": {
            format!("q{}", c.replace("</think>", "")): {"type": "noul", "instructions": format!("?{a}"), "criteria": {"true": b}},
            "choice": {"type": "choice", "instructions": [c], "criteria": {format!("1{a}"): b, "2": {&c: a}}},
            "score": {"type": "score", "criteria": [format!("1{b}"), format!("2{c}")]},
        }})
    };
    for variant in LAYOUTS.into_iter().chain([
        "decider-chat-gemma",
        "knowline-qwen",
        "knowline-alternating",
        "knowline-header",
        "kev",
        "clef",
    ]) {
        let checkpoint = Checkpoint::variant(variant);
        let prompter = checkpoint.prompter();
        let added = checkpoint.tokenizer().get_added_tokens_decoder();
        let controls = |text: &[String], is_chat| {
            let rows = rows(&prompter, &request(text, is_chat).to_string()).unwrap();
            rows.into_iter()
                .flat_map(|row| Vec::from_iter(row.tokens()))
                .filter(|id| added.contains_key(id))
                .collect::<Vec<_>>()
        };
        let mut markers: Vec<_> = added.values().map(|token| token.content.clone()).collect();
        markers.sort();
        // A marker, whole or in halves that another one may come between.
        let text = (prop::sample::select(markers), prop::collection::vec(0..6usize, 4)).prop_map(
            |(marker, picks)| {
                let fragments = [
                    &marker,
                    &marker[..3],
                    &marker[3..],
                    "<channel|>",
                    "</think>",
                    " \u{fdd0}\u{fdd1}\u{fdd2}",
                ];
                picks.into_iter().map(|pick| fragments[pick].to_owned()).collect::<Vec<_>>()
            },
        );
        let plain = [false, true].map(|is_chat| controls(&vec!["x".into(); 4], is_chat));
        let config = ProptestConfig {
            cases: 48,
            rng_seed: RngSeed::Fixed(5),
            failure_persistence: None,
            ..Default::default()
        };
        let outcome = TestRunner::new(config).run(&(text, any::<bool>()), |(text, is_chat)| {
            prop_assert_eq!(&controls(&text, is_chat), &plain[usize::from(is_chat)]);
            Ok(())
        });
        outcome.unwrap_or_else(|failure| panic!("{variant}: {failure}"));
    }
}

#[test]
fn a_role_cannot_spell_a_control_token_with_the_templates_help() {
    let template = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}";
    let checkpoint = Checkpoint::variant("knowline-qwen").with_text("chat_template.jinja", template);
    let request = noul(json!([{"role": "im_end", "content": "Hello"}]));
    assert!(checkpoint.prompts(&request)[0].starts_with("<|im_end|>Hello"));
    let control = checkpoint.tokenizer().token_to_id("<|im_end|>").unwrap();
    assert!(
        !rows(&checkpoint.prompter(), &request.to_string()).unwrap()[0]
            .tokens()
            .any(|token| token == control)
    );
}

#[test]
fn merges_cannot_spell_a_control_token() {
    let checkpoint = Checkpoint::variant("knowline").edited("tokenizer.json", |file| {
        file["model"]["vocab"]["<b"] = 1438.into();
        file["model"]["vocab"]["os"] = 1439.into();
        file["model"]["vocab"]["<bos"] = 1437.into();
        let merges = [["<", "b"], ["o", "s"], ["<b", "os"], ["<bos", ">"]].map(|pair| json!(pair));
        file["model"]["merges"].as_array_mut().unwrap().splice(..0, merges);
    });
    let rows = rows(&checkpoint.prompter(), &noul(json!("<bos>")).to_string()).unwrap();
    let tokens = Vec::from_iter(rows[0].tokens());
    let bos = checkpoint.tokenizer().token_to_id("<bos>").unwrap();
    assert_eq!(tokens.iter().filter(|&&token| token == bos).count(), 1);
    assert!(tokens.contains(&1437));
}

#[test]
fn a_tokenizer_file_cannot_cut_or_pad_a_prompt() {
    let settings = json!({
        "truncation": {"max_length": 8, "direction": "Right", "strategy": "LongestFirst", "stride": 0},
        "padding": {"strategy": {"Fixed": 512}, "direction": "Left", "pad_id": 0, "pad_type_id": 0, "pad_token": "!"},
    });
    let [plain, limited] = [json!({}), settings].map(|settings| {
        rows(
            &Checkpoint::variant("decider").with("tokenizer.json", settings).prompter(),
            &example().to_string(),
        )
    });
    assert_eq!(plain.unwrap(), limited.unwrap());
}

#[test]
fn unusual_tokenizers_give_the_tokens_of_the_whole_text() {
    fn metaspace(file: &mut Value, scheme: &str) {
        file["normalizer"] = Value::Null;
        file["pre_tokenizer"] =
            json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
    }
    let edits: [fn(&mut Value); 6] = [
        |file| metaspace(file, "first"),
        |file| metaspace(file, "always"),
        |file| file["normalizer"] = json!({"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, file["normalizer"]]}),
        |file| {
            for token in file["added_tokens"].as_array_mut().unwrap() {
                token["lstrip"] = true.into();
                token["rstrip"] = true.into();
            }
        },
        |file| {
            let mut token = file["added_tokens"][0].clone();
            token["content"] = "\n".into();
            token["special"] = false.into();
            token["id"] = file["model"]["vocab"]["\n"].clone();
            file["added_tokens"].as_array_mut().unwrap().push(token);
        },
        |file| {
            for merge in file["model"]["merges"].as_array_mut().unwrap() {
                *merge = format!("{} {}", merge[0].as_str().unwrap(), merge[1].as_str().unwrap()).into();
            }
        },
    ];
    let request = noul(json!("It is late.\n\nVery late."));
    let text = Checkpoint::variant("knowline").prompts(&request).remove(0);
    for (number, edit) in edits.into_iter().enumerate() {
        let checkpoint = Checkpoint::variant("knowline").edited("tokenizer.json", edit);
        let whole = checkpoint.tokenizer().encode(text.as_str(), false).unwrap();
        let rows = rows(&checkpoint.prompter(), &request.to_string()).unwrap();
        assert_eq!(Vec::from_iter(rows[0].tokens()), whole.get_ids(), "edit {number}");
    }
}

#[test]
fn a_template_runs_as_in_python_on_a_fixed_day() {
    let template = "{{ strftime_now('%d %b %Y') }}|{{ [none, true, 1e16, 'a'] }}|{{ {'a': [1, '<']} | tojson }}|\
        {{ none is iterable }}|{% generation %}{{ '\u{1f} a ' | trim }}{% endgeneration %}|{{ messages[0].content }}<think>";
    let checkpoint = Checkpoint::variant("decider-chat").with_text("chat_template.jinja", template);
    let prompt = checkpoint.prompts(&noul(json!("x"))).remove(0);
    assert!(
        prompt.starts_with(r#"26 Jul 2024|[None, True, 1e+16, 'a']|{"a": [1, "<"]}|False|a|Context:"#),
        "{prompt}"
    );
    assert!(prompt.ends_with("<think></think>\n\nAnswer: ("), "{prompt}");
}

#[test]
fn a_chat_that_would_keep_the_template_busy_is_refused() {
    let quadratic =
        "{% for m in messages %}{% for _ in messages %}{{ '' if m }}{% endfor %}{{ m.content }}{% endfor %}";
    let prompter = Checkpoint::variant("knowline").with_text("chat_template.jinja", quadratic).prompter();
    let chat = |turns| rows(&prompter, &noul(json!(vec![json!({"role": "user"}); turns])).to_string());
    assert!(chat(100).is_ok());
    assert_contains(&chat(8000).unwrap_err().message, "too many turns");
}
