//! Every layout and precision reuses a state, and answers as a server without the cache does.

use std::path::Path;

use gavel_protocol::link::Precision;
use serde_json::{Value, json};

use crate::harness::{Call, Server, assert_same_answers, changed_fixture, example, fixture};
use crate::{measure, question_about, sentences, text};

const SENTENCES: usize = 120;
/// KnowLine repeats a shorter state after the question, where no prefix reaches it.
const SENTENCES_READ_ONCE: usize = 400;

fn record(topic: usize, count: usize) -> Value {
    json!({"customer": topic, "notes": sentences(topic, count)})
}

fn conversation(topic: usize, count: usize) -> Value {
    let roles = ["user", "assistant"];
    let turn =
        |(number, said): (usize, &[String])| json!({"role": roles[number % 2], "content": said.join(" ")});
    sentences(topic, count).chunks(5).enumerate().map(turn).collect()
}

/// A server with the cache, and one without.
struct Pair {
    cached: Server,
    uncached: Server,
    name: String,
}

impl Pair {
    fn start(model: &Path, flags: &str) -> Self {
        let launch = || Server::real(model).flags("--max-tokens 8192").flags(flags);
        Self {
            cached: launch().start(),
            uncached: launch().flags("--prefix-cache 0").start(),
            name: format!("{} {flags}", model.display()),
        }
    }

    /// The tokens that the cache spares, and those that the request has without it. `usage` must be the same too.
    #[track_caller]
    fn spared(&self, request: &Value) -> (f64, f64) {
        let (cached, computed) = measure(&self.cached, &Call::ask(request));
        let (uncached, whole) = measure(&self.uncached, &Call::ask(request));
        assert_same_answers(&cached, &uncached);
        (whole - computed, whole)
    }

    #[track_caller]
    fn assert_mostly_spared(&self, request: &Value) {
        let (spared, whole) = self.spared(request);
        assert!(spared > 0.85 * whole, "{}: {spared} of {whole} tokens were spared", self.name);
    }
}

fn d3_with(attention: &str) -> tempfile::TempDir {
    changed_fixture("d3", "decision_config.json", json!({"attention_mode": attention, "prompt_layout": null}))
}

fn assert_states_are_reused_as_they_grow(model: &Path, sentences: usize) {
    let pair = Pair::start(model, "");
    for (topic, form) in [text, record, conversation].into_iter().enumerate() {
        let state = form(topic, sentences);
        pair.cached.ask(&question_about(&state, 0)).ok();
        pair.assert_mostly_spared(&question_about(&state, 1));
        pair.assert_mostly_spared(&question_about(&form(topic, sentences + 5), 1));
    }
}

#[test]
fn the_decider_layout_reuses_growing_states() {
    assert_states_are_reused_as_they_grow(&fixture("decider"), SENTENCES);
}

#[test]
fn the_decider_chat_layout_reuses_growing_states() {
    assert_states_are_reused_as_they_grow(&fixture("decider-chat"), SENTENCES);
}

#[test]
fn the_intern_layout_reuses_growing_states() {
    assert_states_are_reused_as_they_grow(&fixture("intern"), SENTENCES);
}

#[test]
fn the_knowline_layout_reuses_growing_states() {
    assert_states_are_reused_as_they_grow(&fixture("knowline"), SENTENCES_READ_ONCE);
}

#[test]
fn the_instruct_layout_reuses_growing_states() {
    assert_states_are_reused_as_they_grow(&fixture("llama"), SENTENCES);
}

#[test]
fn the_causal_d3_layout_reuses_growing_states() {
    assert_states_are_reused_as_they_grow(d3_with("causal").path(), SENTENCES);
}

#[test]
fn a_bidirectional_state_is_reused_only_whole() {
    let model = d3_with("prefix_bidir");
    let pair = Pair::start(model.path(), "");
    pair.spared(&question_about(&text(1, 100), 0));
    pair.assert_mostly_spared(&question_about(&text(1, 100), 1));
    assert_eq!(pair.spared(&question_about(&text(1, 110), 1)).0, 0.0);
}

#[test]
fn the_fixed_opening_is_spared_from_the_second_request_and_the_warm_up_leaves_nothing() {
    for model in ["intern", "llama"] {
        let pair = Pair::start(&fixture(model), "");
        assert_eq!(pair.spared(&example()).0, 0.0, "{model}");
        assert!(pair.spared(&question_about(&text(1, 1), 0)).0 >= 16.0, "{model}");
    }
}

#[test]
fn a_hit_and_a_restart_change_no_bit_at_any_precision() {
    for precision in Precision::ALL {
        let pair = Pair::start(&fixture("decider"), &format!("--precision {}", precision.name()));
        let request = question_about(&text(1, 60), 0);
        pair.spared(&request);
        pair.assert_mostly_spared(&request);
        assert!(pair.cached.run("restart").status.success());
        assert_eq!(pair.spared(&request).0, 0.0);
        pair.assert_mostly_spared(&request);
    }
}
