//! Parsing a request and writing its prompts stay within the memory that they are said to take.
//!
//! This is a program of its own because it replaces the allocator with one that counts, thread by thread.

mod shapes;

use std::fs;
use std::path::{Path, PathBuf};

use allocation_counter::AllocationInfo;
use gavel_backend::family::Package;
use gavel_backend::folder::Folder;
use gavel_backend::layout::{Allowance, Options, PromptError, Prompter, Readout, parsing_bytes};
use gavel_protocol::{Api, Call, Code, MOST_QUESTIONS, Request, Rules};
use serde_json::{Value, json};

use shapes::{Shapes, about, asking, choice, english};

const MIB: u64 = 1 << 20;
/// The most that glibc's malloc adds to an allocation.
const MALLOC_OVERHEAD: u64 = 32;
/// Large enough that the costs which grow with a request outweigh the fixed ones.
const HOSTILE_BYTES: usize = 32 << 10;
/// What a thread may keep for one tokenizer: the states that its regular expressions have met.
const MAX_CACHED_BYTES: u64 = 3 * MIB / 2;
const DEFAULT_MAX_TOKENS: usize = 36_864;

/// Every layout, with every kind of tokenizer and template among the fixtures.
const CHECKPOINTS: [(&str, &str); 11] = [
    ("decider", "decider"),
    ("gemma4-shared", "decider-chat"),
    ("llama", "instruct"),
    ("intern", "intern"),
    ("knowline", "knowline"),
    ("qwen3", "knowline"),
    ("llama3", "knowline"),
    ("d3", "d3"),
    ("laya", "laya"),
    ("kev-full", "kev"),
    ("clef", "clef"),
];

/// What one call of `write` did.
struct Written {
    result: Result<Readout, PromptError>,
    peak: u64,
    /// What was still allocated afterwards: the readout, and whatever the thread caches.
    kept: u64,
}

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn load(folder: &Path, layout: &str) -> Prompter {
    let options = Options { layout: Some(layout.into()), ..Options::default() };
    Package::open(Folder::new(folder)).prompter(&options, usize::MAX).unwrap()
}

/// SmolLM2 splits words in two steps, which costs more for each word than any fixture's tokenizer does.
fn with_smollm2s_words() -> Prompter {
    let folder = tempfile::tempdir().unwrap();
    let mut tokenizer: Value = Folder::new(fixture("decider")).json("tokenizer.json").unwrap();
    tokenizer["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": [
        {"type": "Digits", "individual_digits": true},
        {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true},
    ]});
    fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    load(folder.path(), "decider")
}

/// Each with a name for a failure.
fn prompters() -> Vec<(String, Prompter)> {
    let mut prompters = vec![("SmolLM2's words".to_owned(), with_smollm2s_words())];
    for (name, layout) in CHECKPOINTS {
        prompters.push((format!("{name} as {layout}"), load(&fixture(name), layout)));
    }
    prompters
}

fn request(body: &Value) -> Request {
    let mut rules = Rules::new(usize::MAX);
    rules.max_questions = MOST_QUESTIONS;
    Call::parse(Api::SystemOne, body.to_string().as_bytes(), &rules).unwrap().request
}

fn peak(counted: &AllocationInfo) -> u64 {
    counted.bytes_max + MALLOC_OVERHEAD * counted.count_max
}

fn kept(counted: &AllocationInfo) -> u64 {
    (counted.bytes_current + MALLOC_OVERHEAD as i64 * counted.count_current).max(0) as u64
}

/// Each row is dropped as it comes, since rows that were handed over are not on the allowance.
fn write(prompter: &Prompter, request: &Request, bytes: u64, max_tokens: usize) -> Written {
    let mut result = None;
    let counted = allocation_counter::measure(|| {
        result = Some(prompter.write(request, &[], &Allowance::new(bytes, max_tokens), &mut |_| Ok(())));
    });
    Written { result: result.unwrap(), peak: peak(&counted), kept: kept(&counted) }
}

#[test]
fn no_hostile_request_takes_more_than_its_allowance() {
    let mut shapes = Shapes::seeded();
    for (checkpoint, prompter) in prompters() {
        let mut cached = 0;
        for (shape, body) in shapes.hostile(HOSTILE_BYTES) {
            let what = format!("{checkpoint}, {shape}");
            let request = request(&body);
            let unlimited = write(&prompter, &request, u64::MAX, usize::MAX);
            let readout = unlimited.result.unwrap_or_else(|error| panic!("{what}: {error}"));
            cached += unlimited.kept.saturating_sub(readout.heap_bytes());
            // A larger allowance never refuses more, so a refusal just under the peak covers all that pass.
            for bytes in [unlimited.peak - 1, 1024 + shapes.below(unlimited.peak - 1024)] {
                let limited = write(&prompter, &request, bytes, usize::MAX);
                assert!(limited.peak <= bytes, "{what}: took {} of {bytes}", limited.peak);
                assert!(matches!(limited.result, Err(PromptError::NeedsMemory)), "{what}: passed in {bytes}");
            }
        }
        assert!(cached <= MAX_CACHED_BYTES, "{checkpoint}: the thread keeps {cached} bytes");
    }
}

#[test]
fn ordinary_requests_fit_the_tightest_allowances() {
    let record = json!({"id": 1042, "status": "late", "tags": ["parcel"]});
    let chat = |turns: usize| {
        let turn = |index| json!({"role": if index % 2 == 0 { "user" } else { "assistant" }, "content": english(90)});
        about(Value::from_iter((0..turns).map(turn)))
    };
    for (checkpoint, prompter) in prompters() {
        let most_questions = prompter.surface().max_questions;
        for (shape, bytes, body) in [
            ("4 KB of English", 4 * MIB, about(json!(english(4_000)))),
            ("30 records", 4 * MIB, about(json!(vec![&record; 30]))),
            ("30 turns", 4 * MIB, chat(30)),
            ("128 KB of English", 40 * MIB, about(json!(english(128 << 10)))),
            ("36,000 digits", 40 * MIB, about(json!("7".repeat(36_000)))),
            ("700 records", 40 * MIB, about(json!(vec![&record; 700]))),
            ("1,000 turns", 40 * MIB, chat(1000)),
            ("256 questions", 40 * MIB, asking(choice(8), most_questions.min(256), 1)),
            ("many questions in 16 orderings", 40 * MIB, asking(choice(8), most_questions.min(64), 16)),
        ] {
            let written = write(&prompter, &request(&body), bytes, usize::MAX);
            assert!(written.result.is_ok(), "{checkpoint}, {shape}: {:?}", written.result.err());
            assert!(written.peak <= bytes, "{checkpoint}, {shape}: took {}", written.peak);
        }
    }
}

#[test]
fn a_state_that_is_too_costly_to_count_is_still_called_too_long() {
    for (checkpoint, prompter) in prompters() {
        let mut states = vec![(json!("7".repeat(250_000)), DEFAULT_MAX_TOKENS)];
        // As Clef's compact JSON this is cheap enough to count.
        if prompter.surface().layout != "clef" {
            states.push((json!(vec![json!({}); 42_000]), 2048));
        }
        for (state, max_tokens) in states {
            let written = write(&prompter, &request(&about(state)), 40 * MIB, max_tokens);
            assert!(written.peak <= 40 * MIB, "{checkpoint}: took {}", written.peak);
            let Err(PromptError::Refused(error)) = written.result else {
                panic!("{checkpoint}, {max_tokens}: {:?}", written.result.err());
            };
            assert_eq!(error.code, Code::TooLong);
            assert!(error.message.contains(&format!("maximum context length of {max_tokens}")), "{error}");
        }
    }
}

#[test]
fn a_readout_holds_no_more_than_it_says() {
    for (checkpoint, prompter) in prompters() {
        let readout =
            write(&prompter, &request(&asking(choice(20), 3, 5)), u64::MAX, usize::MAX).result.unwrap();
        let said = readout.heap_bytes();
        let freed = allocation_counter::measure(|| drop(readout));
        let held = freed.bytes_current.unsigned_abs() + MALLOC_OVERHEAD * freed.count_current.unsigned_abs();
        assert!(0 < held && held <= said, "{checkpoint}: holds {held} and says {said}");
    }
}

#[test]
fn parsing_takes_no_more_than_its_bound() {
    let mut shapes = Shapes::seeded();
    for bytes in [256, HOSTILE_BYTES, 8 * HOSTILE_BYTES] {
        let mut bodies = shapes.hostile(bytes);
        bodies.push(("the most options".into(), asking(choice(255), 64, 1)));
        for (shape, body) in bodies {
            let json = serde_json::to_string(&request(&body)).unwrap();
            let counted =
                allocation_counter::measure(|| drop(serde_json::from_str::<Request>(&json).unwrap()));
            let bound = parsing_bytes(&json);
            assert!(peak(&counted) <= bound, "{shape} in {bytes} bytes: took {} of {bound}", peak(&counted));
        }
    }
}
