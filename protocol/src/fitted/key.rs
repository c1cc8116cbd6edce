//! When two questions are the same one to a head.

use sha2::{Digest, Sha256};

use crate::{Content, Criteria, Question, Style};

/// A hash of a question's type, instructions and criteria.
///
/// These do not count: its id, the order of a choice's options, white space at the ends of a text, and whether
/// an empty value is absent, null or `""`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct QuestionKey([u8; 32]);

/// The words of a question, without what does not count.
pub(super) struct Wording {
    pub instructions: Text,
    /// A choice's are sorted by name.
    pub options: Vec<WordedOption>,
}

pub(super) struct WordedOption {
    /// A level's name is its text, and a noul's names are `false` and `true`.
    pub name: String,
    pub description: Text,
    /// Its index in the question.
    pub index: usize,
}

/// A trimmed string, or other content as JSON. It is empty if nothing was said.
type Text = String;

impl QuestionKey {
    pub fn of(question: &Question) -> Self {
        let Wording { instructions, options } = Wording::of(question);
        let options: Vec<_> = options.iter().map(|option| (&option.name, &option.description)).collect();
        let parts = (question.criteria.question_type(), instructions, options);
        Self(Sha256::digest(serde_json::to_vec(&parts).expect("strings can be written")).into())
    }
}

impl Wording {
    pub fn of(question: &Question) -> Self {
        let named: Vec<(String, Text)> = match &question.criteria {
            Criteria::Choice(options) => options
                .iter()
                .map(|(name, description)| (name.trim().into(), text(Some(description))))
                .collect(),
            Criteria::Noul { no, yes } => {
                vec![("false".into(), text(no.as_ref())), ("true".into(), text(yes.as_ref()))]
            }
            Criteria::Score(levels) => levels.iter().map(|level| (text(Some(level)), Text::new())).collect(),
        };
        let worded = |(index, (name, description))| WordedOption { name, description, index };
        let mut options: Vec<_> = named.into_iter().enumerate().map(worded).collect();
        if matches!(question.criteria, Criteria::Choice(_)) {
            options.sort_by(|a, b| (&a.name, &a.description).cmp(&(&b.name, &b.description)));
        }
        Self { instructions: text(question.instructions.as_ref()), options }
    }
}

fn text(content: Option<&Content>) -> Text {
    match content {
        None | Some(Content::Null) => Text::new(),
        Some(Content::String(text)) => text.trim().into(),
        Some(other) => other.to_json(Style::Compact),
    }
}
