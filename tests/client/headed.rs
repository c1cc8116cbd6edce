//! A stand-in for Gavel whose head can be swapped, and at which a test can step in before any request.
//!
//! Each head has its own fingerprint, answers and features, so a response from an earlier one always shows.

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::stub::{Incoming, Stub, refusal};

pub const ASK: &str = "ask -q q.json -i rows.csv --column text";
pub const EVAL: &str = "eval rows.csv -q q.json --column text";
pub const FIT: &str = "fit rows.csv -q q.json --column text --sample 4";
/// Enough rows for a head to be clearly better than the commonest label.
pub const ROWS: usize = 12;

pub struct Headed {
    pub stub: Stub,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub struct State {
    pub head: u32,
    /// Every request gets a 401, which ends a run.
    pub is_down: bool,
    /// Only requests whose headers hold this count towards the event.
    pub watched_key: String,
    /// How many more requests come before the event.
    countdown: usize,
    event: Option<Event>,
}

type Event = Box<dyn FnOnce(&mut State) + Send>;

impl Headed {
    /// Its desk has the question `ok` in `q.json`, and labelled rows in `rows.csv`.
    pub fn new() -> Self {
        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        let stub = Stub::with_headers(move |incoming| {
            let mut state = shared.lock().unwrap();
            if incoming.path != "/health" && incoming.headers.contains(&state.watched_key) {
                state.count_request();
            }
            let (status, body) = state.respond(incoming);
            (status, format!("x-gavel-fingerprint: {}\r\n", fingerprint(state.head)), body)
        });
        stub.desk.write("q.json", r#"{"ok": {"type": "noul", "instructions": "Is it good?"}}"#);
        stub.desk.write("rows.csv", rows(ROWS));
        Self { stub, state }
    }

    pub fn set(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock().unwrap());
    }

    pub fn swap_head(&self) {
        self.set(|state| state.head += 1);
    }

    pub fn head(&self) -> u32 {
        self.state.lock().unwrap().head
    }

    /// Runs `event` once this many more requests have been answered, and before the next is.
    pub fn after(&self, requests: usize, event: impl FnOnce(&mut State) + Send + 'static) {
        let mut state = self.state.lock().unwrap();
        state.countdown = requests;
        state.event = Some(Box::new(event));
    }

    /// Answers again, and forgets an event that has not happened.
    pub fn recover(&self) {
        self.set(|state| (state.is_down, state.event) = (false, None));
    }
}

impl State {
    fn count_request(&mut self) {
        if let Some(event) = self.event.take_if(|_| self.countdown == 0) {
            event(self);
        }
        self.countdown = self.countdown.saturating_sub(1);
    }

    /// A row's state is a word and a number. One whose word is `long` is refused.
    fn respond(&self, incoming: &Incoming) -> (u16, Value) {
        if incoming.path == "/health" {
            return (200, json!({"fingerprint": fingerprint(self.head)}));
        }
        if incoming.path.ends_with("/batch") {
            return refusal(404, "no such route");
        }
        let state = incoming.json["state"].as_str().unwrap_or_default();
        if self.is_down || state.starts_with("long") {
            return if self.is_down { refusal(401, "down") } else { refusal(422, "too long") };
        }
        let number: u32 = state.split(' ').nth(1).and_then(|number| number.parse().ok()).unwrap_or(0);
        let noise = f64::from((number * 7 + self.head * 3) % 11) / 16.0 + 0.125;
        let ids = incoming.json["questions"].as_object().unwrap().keys();
        if incoming.path == "/v1/features" {
            let vector = json!([noise + if state.starts_with("good") { 4.0 } else { 0.0 }, noise * noise]);
            let basis = json!({"model": "m@1", "digest": "d", "layout": "instruct", "precision": "f32"});
            let features: Value = ids.map(|id| (id, vector.clone())).collect();
            let usage = json!({"input_tokens": 1, "output_tokens": 0});
            return (200, json!({"basis": basis, "features": features, "usage": usage}));
        }
        let answer = if incoming.headers.contains("x-gavel-unfitted: true") {
            json!({"noul": if state.starts_with("good") { 0.25 } else { 0.75 }})
        } else {
            json!({"noul": noise, "x_fitted": format!("ok.fitted@{}", self.head)})
        };
        (200, json!({"model": "m@1", "answers": Value::from_iter(ids.map(|id| (id, answer.clone())))}))
    }
}

pub fn fingerprint(head: u32) -> String {
    format!("{head:016x}")
}

/// A table whose good rows are labelled yes.
pub fn rows(count: usize) -> String {
    let row =
        |number| if number % 2 == 0 { format!("good {number},yes\n") } else { format!("bad {number},no\n") };
    "text,ok\n".to_owned() + &(0..count).map(row).collect::<String>()
}
