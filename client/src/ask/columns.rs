//! The columns of a table of answers: the input's, and then those that `ask` adds.

use gavel_protocol::{Content, QuestionType};
use indexmap::IndexSet;

use super::review::{NEEDS_REVIEW, Review};
use crate::answer::{Question, field, text};
use crate::aspect::{Aspect, PREFIX};
use crate::input::Record;
use crate::server::Reply;
use crate::sheet::Cell;

pub struct Columns<'a> {
    input: &'a IndexSet<String>,
    questions: &'a [Question],
    added: Vec<Added<'a>>,
}

enum Added<'a> {
    /// About the question with this index.
    Answer(usize, Aspect),
    Model,
    Error,
    /// A record that is not an object has no cells of its own, so this shows it whole.
    Row,
    NeedsReview(&'a Review<'a>),
}

impl<'a> Columns<'a> {
    /// Programs read these by position, so a new column goes at the end.
    pub fn new(
        input: &'a IndexSet<String>,
        questions: &'a [Question],
        review: Option<&'a Review<'a>>,
    ) -> Self {
        let mut added = Vec::new();
        let mut after_row = Vec::new();
        for (index, question) in questions.iter().enumerate() {
            let about = |aspect| Added::Answer(index, aspect);
            added.extend([Aspect::Pick, Aspect::Probability].map(about));
            if question.kind == QuestionType::Score {
                added.push(about(Aspect::Score));
            }
            if question.kind == QuestionType::Noul {
                after_row.push(about(Aspect::Yes));
            } else {
                after_row.extend([Aspect::Confidence, Aspect::Second].map(about));
            }
        }
        added.extend([Added::Model, Added::Error, Added::Row]);
        added.extend(after_row);
        added.extend(review.map(Added::NeedsReview));
        added.extend((0..questions.len()).map(|index| Added::Answer(index, Aspect::Fitted)));
        Self { input, questions, added }
    }

    /// An added name that is taken gets a prefix.
    pub fn header(&self) -> Vec<String> {
        let mut names = self.input.clone();
        for added in &self.added {
            let mut name = match added {
                Added::Answer(index, aspect) => format!("{}{}", self.questions[*index].id, aspect.ending()),
                Added::Model => "model".into(),
                Added::Error => "error".into(),
                Added::Row => "row".into(),
                Added::NeedsReview(_) => NEEDS_REVIEW.into(),
            };
            while names.contains(&name) {
                name.insert_str(0, PREFIX);
            }
            names.insert(name);
        }
        names.into_iter().collect()
    }

    /// One cell for each name in the header.
    pub fn cells(&self, record: &Record, outcome: Result<&Reply, &str>) -> Vec<Cell> {
        let answer_to = |question: &Question| question.answer_in(outcome.ok()?).ok();
        let answers: Vec<_> = self.questions.iter().map(answer_to).collect();
        let own = |column: &String| Cell::Text(field(&record.content, column).map(text).unwrap_or_default());
        let added = |added: &Added| match added {
            Added::Answer(index, aspect) => match &answers[*index] {
                Some(answer) => aspect.cell(&self.questions[*index], answer),
                None => Cell::empty(),
            },
            Added::Model => outcome.map_or("", Reply::model).into(),
            Added::Error => outcome.err().unwrap_or("").into(),
            Added::Row if matches!(record.content, Content::Object(_)) => Cell::empty(),
            Added::Row => Cell::Text(text(&record.content)),
            Added::NeedsReview(review) if review.is_needed(outcome.ok()) => "yes".into(),
            Added::NeedsReview(_) => "no".into(),
        };
        self.input.iter().map(own).chain(self.added.iter().map(added)).collect()
    }
}
