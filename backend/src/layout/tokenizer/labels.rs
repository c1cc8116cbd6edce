//! The labels of options. An answer is read from one position, so each label must be one token.

use gavel_protocol::MAX_OPTIONS;

use super::{Encoder, Tokenizer};
use crate::layout::PromptError;

/// How vocabularies spell the space before a word.
const SPACE_SPELLINGS: [char; 3] = ['Ġ', '▁', ' '];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Label {
    pub name: String,
    pub id: u32,
}

impl Tokenizer {
    /// Finds the first 255 of `A`..`Z`, `AA`..`ZZ` that are one token when they follow the markup `context`
    /// and `gap`. This follows `find_labels` in llm2jev's prompt.py, and `label_table` in Decider's.
    pub fn labels(&self, context: &str, gap: &str) -> Result<Vec<Label>, PromptError> {
        let letters = || ('A'..='Z').map(String::from);
        let pairs = letters().flat_map(|first| letters().map(move |second| first.clone() + &second));
        // Only the text after the last marker can merge with a label.
        let context = self.markers.last_marker_onwards(context);
        let mut encoder = Encoder::unlimited(self);
        let before = encoder.markup(context)?;
        let mut labels = Vec::new();
        for name in letters().chain(pairs) {
            let after = encoder.markup(&format!("{context}{gap}{name}"))?;
            if let Some(&[id]) = after.strip_prefix(&before[..])
                && let Some(spelling) = self.pipeline.spelling(id)
                && spelling.trim_start_matches(SPACE_SPELLINGS) == name
            {
                labels.push(Label { name, id });
            }
            if labels.len() == MAX_OPTIONS {
                break;
            }
        }
        Ok(labels)
    }
}

/// Gives the tokens of the first `count` labels.
pub fn label_ids(labels: &[Label], count: usize) -> Vec<u32> {
    debug_assert!(count <= labels.len(), "the surface limits the options to the labels that exist");
    labels[..count].iter().map(|label| label.id).collect()
}
