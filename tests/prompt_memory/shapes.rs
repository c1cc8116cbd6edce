//! Request bodies: hostile ones that cost the most memory for their size, and the largest ordinary ones.

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use serde_json::{Value, json};

/// Repeated, each makes the most words, the longest word, the most escapes or the most growth.
const COSTLY_TEXTS: [&str; 14] =
    ["7", "a", "the", " ", "\n", " \n", "a!", "é", "<", "\\", "\u{1}", "\u{301}", "\u{1d160}", "\u{fdd0}"];
/// One such character keeps a text from the cheaper way in which ASCII is tokenized.
const NOT_ASCII: &str = "é";
const ENGLISH: &str =
    "The parcel arrived late, and the customer asked whether the team would answer the question. ";
/// The deepest that a request may nest its state, less the levels that the shapes add.
const DEPTH: usize = 56;

pub struct Shapes(TestRng);

impl Shapes {
    pub fn seeded() -> Self {
        Self(TestRng::from_seed(RngAlgorithm::ChaCha, &[10; 32]))
    }

    pub fn below(&mut self, bound: u64) -> u64 {
        self.0.random_range(0..bound)
    }

    /// Each with a name for a failure. They hold about `bytes` bytes.
    pub fn hostile(&mut self, bytes: usize) -> Vec<(String, Value)> {
        // This comes first, so that it meets the regular expressions' caches while they are empty.
        let mut bodies =
            vec![("a few characters of every kind".into(), about(json!(self.any_characters(200))))];
        for text in COSTLY_TEXTS {
            let repeated = text.repeat(self.about(bytes) / text.len());
            bodies.push((format!("{text:?} repeated"), about(json!(NOT_ASCII.to_owned() + &repeated))));
        }
        let mixed = self.mixed_text(bytes);
        let digits = "7".repeat(bytes.next_power_of_two());
        let items = self.about(bytes) / 8;
        let turns = self.about(bytes) / 32;
        let block = json!({"type": "text", "text": "a"});
        let call = |arguments| {
            json!({"role": "assistant", "content": "</think>", "tool_calls": [
                {"function": {"name": "f", "arguments": {"x": arguments}}}
            ]})
        };
        let named = [
            ("mixed text", about(json!(mixed))),
            ("characters of every kind", about(json!(self.any_characters(bytes / 3)))),
            // A list is at its most wasteful just after it has doubled.
            ("words that just double a list", about(json!(digits + NOT_ASCII))),
            ("one word of ASCII", about(json!("a".repeat(bytes)))),
            ("empty objects", about(json!(vec![json!({}); items]))),
            ("small objects", about(json!(vec![json!({"": 0}); items]))),
            ("small lists", about(json!(vec![json!([""]); items]))),
            ("many keys", about(Value::from_iter((0..items).map(|key| (key.to_string(), json!(0)))))),
            ("deep numbers", about(nested(json!(vec![0; items / 8])))),
            ("deep lines", about(nested(json!("\n".repeat(items / 4))))),
            ("deep lists", about(json!(vec![nested(json!(0)); items / 128]))),
            ("many turns", about(json!(vec![json!({"role": "user"}); turns]))),
            ("many blocks", about(json!([{"role": "user", "content": vec![block; turns]}]))),
            ("a long turn", about(json!([{"role": "system", "content": mixed}, call(json!(0))]))),
            ("wide arguments", about(json!([call(json!(vec![json!({"<": []}); items]))]))),
            (
                "a hidden field",
                about(json!([{"role": "user", "content": "", "x": vec![json!({"": 0}); items]}])),
            ),
            ("long instructions", asking(json!({"type": "noul", "instructions": [mixed]}), 1, 1)),
            (
                "long levels",
                asking(json!({"type": "score", "instructions": "How?", "criteria": [[mixed], "low"]}), 1, 1),
            ),
            ("many options", asking(choice(62), 4, 4)),
        ];
        bodies.extend(named.map(|(name, body)| (name.to_owned(), body)));
        bodies
    }

    /// Between half of `count` and all of it, so that lists end at different points of their growth.
    fn about(&mut self, count: usize) -> usize {
        count / 2 + self.below(count as u64 / 2) as usize
    }

    fn any_characters(&mut self, count: usize) -> String {
        (0..count).filter_map(|_| char::from_u32(self.below(1 << 17) as u32)).collect()
    }

    fn mixed_text(&mut self, bytes: usize) -> String {
        let mut text = String::new();
        while text.len() < bytes {
            let run = COSTLY_TEXTS[self.below(COSTLY_TEXTS.len() as u64) as usize];
            text += &run.repeat(1 << self.below(9));
        }
        text
    }
}

pub fn english(bytes: usize) -> String {
    ENGLISH.chars().cycle().take(bytes).collect()
}

/// A request with one short question.
pub fn about(state: Value) -> Value {
    json!({"state": state, "questions": {"q": {"type": "noul", "instructions": "Late?"}}})
}

/// A request with a short state and `count` copies of `question`.
pub fn asking(question: Value, count: usize, orderings: usize) -> Value {
    let questions = Value::from_iter((0..count).map(|name| (format!("q{name}"), question.clone())));
    json!({"state": "Late.", "questions": questions, "orderings": orderings})
}

pub fn choice(options: usize) -> Value {
    let criteria = Value::from_iter((0..options).map(|name| (name.to_string(), json!("A team"))));
    json!({"type": "choice", "instructions": "Which team?", "criteria": criteria})
}

fn nested(mut value: Value) -> Value {
    for _ in 0..DEPTH {
        value = json!([value]);
    }
    value
}
