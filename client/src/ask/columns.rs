//! The columns of a table of answers: the input's, and then those that `ask` adds.

use gavel_protocol::Content;
use indexmap::IndexSet;

use super::review::{NEEDS_REVIEW, Review};
use crate::answer::{Question, field, text};
use crate::aspect::{Aspect, free_name};
use crate::input::{Input, Record};
use crate::server::Reply;
use crate::sheet::{Cell, Column};

pub struct Columns<'a> {
    own: IndexSet<String>,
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
    /// `own` are the input's columns.
    pub fn new(own: IndexSet<String>, questions: &'a [Question], review: Option<&'a Review<'a>>) -> Self {
        let mut added = Vec::new();
        for (index, question) in questions.iter().enumerate() {
            added
                .extend(Aspect::all_of(question.kind).into_iter().map(|aspect| Added::Answer(index, aspect)));
        }
        added.extend(review.map(Added::NeedsReview));
        added.extend([Added::Model, Added::Error, Added::Row]);
        Self { own, questions, added }
    }

    /// An added name that is taken gets a prefix.
    pub fn header(&self, input: &Input) -> Vec<Column> {
        let mut header = Vec::from_iter(self.own.iter().map(|key| input.column(key)));
        let mut taken = self.own.clone();
        for added in &self.added {
            let name = match added {
                Added::Answer(index, aspect) => format!("{}{}", self.questions[*index].id, aspect.ending()),
                Added::Model => "model".into(),
                Added::Error => "error".into(),
                Added::Row => "row".into(),
                Added::NeedsReview(_) => NEEDS_REVIEW.into(),
            };
            let name = free_name(name, &taken);
            let holds_numbers = matches!(added, Added::Answer(_, aspect) if aspect.is_number());
            header.push(Column { holds_numbers, ..Column::of_text(&name) });
            taken.insert(name);
        }
        header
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
        self.own.iter().map(own).chain(self.added.iter().map(added)).collect()
    }
}
