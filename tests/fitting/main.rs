//! `gavel fit`, `gavel pick`, `--fitted`, `--decision-log` and `/v1/features`, on the real backend.

#[path = "../harness/mod.rs"]
mod harness;

mod decision_log;
mod files;
mod fit;
mod learning;
mod matching;
mod serving;

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use harness::{Launch, Server, fixture, repository};

/// A fixture for each layout that can be fitted. Each has a stored head for [`team`].
const FITTABLE: [&str; 5] = ["decider", "decider-chat", "llama", "knowline", "d3"];

fn stored_path(model: &str) -> PathBuf {
    fixture(&format!("stored/{model}-1.fitted"))
}

fn stored(model: &str) -> String {
    fs::read_to_string(stored_path(model)).unwrap()
}

/// A server whose `team.fitted` holds this text.
fn with_file(model: &str, text: &str) -> Launch {
    Server::real(model).file("team.fitted", text).flags("--fitted team.fitted")
}

fn team() -> Value {
    let questions: Value =
        serde_json::from_slice(&fs::read(repository().join("examples/team.json")).unwrap()).unwrap();
    questions["team"].clone()
}

fn asking(questions: Value) -> Value {
    json!({"state": "Where is my parcel?", "questions": questions})
}

fn team_answer(server: &Server) -> Value {
    server.ask(&asking(json!({"team": team()}))).ok()["answers"]["team"].take()
}
