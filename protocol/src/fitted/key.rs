//! When two questions are the same one to a head.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{Content, Criteria, Question};

/// A hash of a question's type, instructions and criteria. Its id and the order of a choice's options do not
/// count, and neither does whether an empty value is absent, null or `""`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct QuestionKey([u8; 32]);

impl QuestionKey {
    pub fn of(question: &Question) -> Self {
        let mut criteria: Vec<(&str, Option<&Content>)> = match &question.criteria {
            Criteria::Choice(options) => options.iter().map(|(name, text)| (&**name, Some(text))).collect(),
            Criteria::Noul { no, yes } => vec![("", no.as_ref()), ("", yes.as_ref())],
            Criteria::Score(levels) => levels.iter().map(|level| ("", Some(level))).collect(),
        };
        for (_, text) in &mut criteria {
            text.take_if(|text| text.is_blank());
        }
        // The sort is stable, so levels, which have no names, keep their order.
        criteria.sort_by_key(|&(name, _)| name);
        let parts = (question.criteria.question_type(), question.filled_instructions(), criteria);
        Self(Sha256::digest(serde_json::to_vec(&parts).expect("a question has string keys")).into())
    }
}
