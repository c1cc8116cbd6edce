//! A request as the queue holds it.

use axum::body::Bytes;
use gavel_protocol::link::{Owner, Work};
use sha2::{Digest, Sha256};

use super::blame::ContentHash;

#[derive(Clone, Debug)]
pub(crate) struct Job {
    pub id: u64,
    pub owner: Owner,
    /// The name of its model. The main one has none.
    pub model: Option<String>,
    /// Its [`Work`], as the backend reads it.
    pub line: Bytes,
    /// Of the model and all that it reads. Questions' ids, unknown fields, the route and spacing do not change it.
    pub content: ContentHash,
}

impl Job {
    pub fn new(id: u64, owner: Owner, model: Option<String>, work: &Work) -> Self {
        let Work { wanted, request, states } = work;
        let questions: Vec<_> =
            request.questions.iter().map(|asked| (&asked.instructions, &asked.criteria)).collect();
        let read = (&model, wanted, &request.state, states, questions, request.orderings.unwrap_or(1));
        let content = Sha256::digest(serde_json::to_vec(&read).expect("a request has string keys")).into();
        // Boxing gives back the vector's spare capacity, which the pool does not count.
        Self { id, owner, model, line: work.to_line().into_boxed_slice().into(), content }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.line.len() as u64
    }
}

#[cfg(test)]
mod tests {
    use gavel_protocol::Call;
    use gavel_protocol::link::Wanted;

    use super::*;

    fn content(body: &str) -> ContentHash {
        let work =
            Work { wanted: Wanted::Answers, request: Call::unlimited(body).unwrap().request, states: None };
        Job::new(1, Owner::default(), None, &work).content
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
