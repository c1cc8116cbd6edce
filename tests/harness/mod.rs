//! Runs the real `gavel` binary and drives it from outside. Tests wait for conditions, never for a time.
//!
//! ```ignore
//! #[path = "../harness/mod.rs"]
//! mod harness;
//!
//! let server = harness::Server::real("decider").flags("--max-tokens 512").start();
//! let answers = server.ask(&harness::example()).ok();
//! ```

// Each test program uses only some of this.
#![allow(dead_code, unused_imports)]

mod http;
mod load;
mod models;
pub mod process;
mod scripted;
mod server;

use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

pub use http::{Call, Connection, Reply};
pub use load::{heavy_bodies, percentile, send_at_once};
pub use models::{changed_fixture, copy_of, copy_to, files_of, under_smallest_cap};
pub use server::{Launch, Server};

/// Long enough for a loaded machine. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// The manual's example request.
pub fn example() -> Value {
    json!({
        "state": {"ticket": "A parcel arrived late."},
        "questions": {
            "route": {
                "type": "choice",
                "instructions": "Which team?",
                "criteria": {"delivery": "Delivery", "billing": "Billing"},
            },
            "urgent": {"type": "noul", "instructions": "Does this need an urgent fix?"},
            "satisfaction": {
                "type": "score",
                "instructions": "Rate the response.",
                "criteria": ["poor", "adequate", "good"],
            },
        },
    })
}

/// The example's questions about another state.
pub fn about(state: impl Into<Value>) -> Value {
    let mut request = example();
    request["state"] = state.into();
    request
}

/// The example's questions about several states.
pub fn batch_about(states: &[Value]) -> Value {
    json!({"states": states, "questions": example()["questions"]})
}

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

pub fn fixture(name: &str) -> PathBuf {
    repository().join("tests/fixtures").join(name)
}

/// The `gavel` command, clear of the developer's own `GAVEL_` variables and of the network.
pub fn gavel() -> Command {
    isolated(Command::new(env!("CARGO_BIN_EXE_gavel")))
}

fn isolated(mut command: Command) -> Command {
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("GAVEL_")) {
        command.env_remove(name);
    }
    command.env("HF_HUB_OFFLINE", "1");
    command
}

/// A finished command's stdout and stderr.
pub fn printed(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned()
}

#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(started.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

#[track_caller]
pub fn assert_contains(text: &str, phrase: &str) {
    assert!(text.contains(phrase), "expected `{phrase}` in: {text}");
}

/// Whether two replies agree in every bit and in the order of their keys, which `==` on a `Value` ignores.
pub fn same_answers(a: &Value, b: &Value) -> bool {
    let a = a.to_string();
    let b = b.to_string();
    a == b
}

#[track_caller]
pub fn assert_same_answers(a: &Value, b: &Value) {
    assert!(same_answers(a, b), "the answers differ:\n{a}\n{b}");
}
