//! A request as the queue holds it: its frame, and what can be told from its text without a tokenizer.

use std::hash::{DefaultHasher, Hasher};

use axum::body::Bytes;
use gavel_protocol::fitted::QuestionKey;
use gavel_protocol::link::{Owner, Served, ToBackend, Wanted};
use gavel_protocol::{Call, Question};
use serde::Serialize;
use sha2::{Digest, Sha256};

use crate::lifecycle::blame::ContentHash;

/// A shorter opening saves too little to matter.
const SHORTEST_OPENING: usize = 128;

#[derive(Clone, Debug)]
pub(crate) struct Job {
    pub id: u64,
    pub owner: Owner,
    /// The name of its model. The main one has none.
    pub model: Option<String>,
    /// The `job` frame.
    pub line: Bytes,
    /// Of the model and all that it reads. Questions' ids, unknown fields, the route and the JSON's spacing do not change it.
    pub content: ContentHash,
    pub text: Text,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Text {
    pub state_bytes: usize,
    /// This and the count take each question once for each ordering and each state.
    pub question_bytes: usize,
    pub questions: usize,
    /// Shortest first. The last is the whole state.
    pub openings: Vec<Opening>,
}

/// The first bytes of a state. Equal hashes mean the same bytes from the same owner.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Opening {
    pub bytes: usize,
    pub hash: u64,
}

impl Job {
    /// `served` is the model that would answer it now.
    pub fn new(id: u64, owner: Owner, wanted: Wanted, call: &Call, served: Option<&Served>) -> Self {
        let fitted = served.map_or(&[][..], |served| &served.fitting.questions);
        let is_bare = |question: &Question| match wanted {
            Wanted::Answers | Wanted::Count => {
                !fitted.is_empty() && fitted.contains(&QuestionKey::of(question))
            }
            Wanted::UnfittedAnswers | Wanted::UnfittedCount => false,
            Wanted::Features => true,
        };
        let model = served.and_then(|served| served.name.clone());
        let is_count = matches!(wanted, Wanted::Count | Wanted::UnfittedCount);
        let mut content = Sha256::new_with_prefix(json(&(&model, is_count)));
        let text = examine(owner, call, is_bare, &mut content);
        let Call { request, states, .. } = call;
        // Boxing gives back the vector's spare capacity, which the budget does not count.
        let line = ToBackend::Job { id, owner, wanted, request, states }.to_line().into_boxed_slice().into();
        // What takes no pass counts as the smallest of jobs.
        let text = if is_count || request.questions.is_empty() { Text::default() } else { text };
        Self { id, owner, model, line, content: content.finalize().into(), text }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.line.len() as u64
    }
}

/// The model reads only the instructions of a question that `is_bare`, and reads them once.
fn examine(owner: Owner, call: &Call, is_bare: impl Fn(&Question) -> bool, content: &mut Sha256) -> Text {
    let Call { request, states, .. } = call;
    let orderings = request.orderings.unwrap_or(1);
    content.update(orderings.to_le_bytes());
    let mut text = Text::default();
    if let Some(states) = states {
        for state in states {
            content.update(state);
            text.state_bytes += state.len();
        }
    } else {
        let state = json(&request.state);
        text.state_bytes = state.len();
        text.openings = openings(owner, &state);
        content.update(state);
    }
    let state_count = states.as_ref().map_or(1, Vec::len);
    for question in &request.questions {
        let (read, times) = if is_bare(question) {
            (json(&question.instructions), 1)
        } else {
            (json(&(&question.instructions, &question.criteria)), orderings)
        };
        text.question_bytes += read.len() * times * state_count;
        text.questions += times * state_count;
        content.update(read);
    }
    text
}

/// Each is an eighth longer than the last, so even the longest state has only about a hundred.
fn openings(owner: Owner, state: &[u8]) -> Vec<Opening> {
    let mut openings = Vec::new();
    if state.len() < SHORTEST_OPENING {
        return openings;
    }
    let mut hasher = DefaultHasher::new();
    hasher.write(&owner);
    let mut hashed = 0;
    while hashed < state.len() {
        let bytes = (hashed + hashed / 8).clamp(SHORTEST_OPENING, state.len());
        hasher.write(&state[hashed..bytes]);
        openings.push(Opening { bytes, hash: hasher.finish() });
        hashed = bytes;
    }
    openings
}

fn json(part: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(part).expect("a request has string keys and valid content")
}

#[cfg(test)]
mod tests {
    use gavel_protocol::{Api, Rules};

    use super::*;

    fn content(body: &str) -> ContentHash {
        let call = Call::parse(Api::SystemOne, body.as_bytes(), &Rules::new(usize::MAX)).unwrap();
        Job::new(1, Owner::default(), Wanted::Answers, &call, None).content
    }

    #[test]
    fn the_content_follows_the_state_and_the_questions_and_nothing_else() {
        let body = r#"{"state": "late", "questions": {"q": {"type": "noul", "instructions": "Urgent?"}}}"#;
        for (old, new, is_same) in [
            (r#""state""#, r#""x_trace_id": "a1b2c3d4", "state""#, true),
            (r#""state""#, r#""model": "any",   "state""#, true),
            (r#""q""#, r#""another""#, true),
            ("late", "lost", false),
            ("Urgent", "Angry", false),
        ] {
            assert_eq!(content(&body.replace(old, new)) == content(body), is_same, "{new}");
        }
    }
}
