//! The soak's requests, and what undisturbed servers answer to them.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::harness::{Call, Server, about, fixture};

/// So few that each body meets many faults, which is what a wrong quarantine needs.
const BODIES: usize = 24;

pub struct Cases {
    pub calls: Vec<Call>,
    pub models: [Model; 2],
}

pub struct Model {
    pub folder: PathBuf,
    /// One for each call.
    pub answers: Vec<Value>,
}

impl Cases {
    pub fn answered_by(models: [&Path; 2]) -> Self {
        let calls: Vec<_> = (0..BODIES).map(|number| Call::ask(&body(number))).collect();
        let models = models.map(|model| {
            let server = Server::real(model).flags("--prefix-cache 0").start();
            let answers = calls.iter().map(|call| server.call(call).ok()).collect();
            Model { folder: fixture("").join(model), answers }
        });
        Self { calls, models }
    }
}

/// Most are small. Some have several questions, and a few take several passes.
fn body(number: usize) -> Value {
    let repeats = if number.is_multiple_of(12) { 80 } else { number % 7 };
    let state = format!("Parcel {number} {}", "is late. ".repeat(repeats));
    if number % 4 == 1 {
        return about(state);
    }
    json!({"state": state, "questions": {"late": {"type": "noul", "instructions": "Is it late?"}}})
}
