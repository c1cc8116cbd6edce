//! What is kept of a request while it waits for its answer.
//!
//! A parsed [`Request`] can take a hundred times the memory of its text. An answer repeats only the
//! questions' ids, the options' names and the scores' levels, so only those are kept, packed as text.

use crate::{Content, Criteria, Error, Question, QuestionType, Request, Route, Style};

/// The blanks that the model's result fills in.
#[derive(Clone, Debug)]
pub struct AnswerForm {
    route: Route,
    /// The model that the caller named.
    model: Option<String>,
    questions: Vec<QuestionForm>,
}

#[derive(Clone, Debug)]
struct QuestionForm {
    id: String,
    kind: QuestionType,
    /// A choice's names, or a score's levels as JSON. A noul has none.
    labels: Labels,
}

/// Strings laid end to end, since one allocation for each would outweigh a short string.
#[derive(Clone, Debug, Default)]
struct Labels {
    text: String,
    ends: Vec<usize>,
}

impl AnswerForm {
    pub fn new(request: &Request) -> Self {
        let questions = request.questions.iter().map(QuestionForm::new).collect();
        Self { route: request.route, model: request.model.clone(), questions }
    }

    /// The memory that the form holds.
    pub fn bytes(&self) -> usize {
        let model = self.model.as_ref().map_or(0, String::capacity);
        size_of::<Self>() + model + self.questions.iter().map(QuestionForm::bytes).sum::<usize>()
    }

    /// As much of the request as an answer needs.
    pub fn into_outline(self) -> Result<Request, Error> {
        let questions = self.questions.into_iter().map(QuestionForm::into_question);
        Ok(Request {
            route: self.route,
            model: self.model,
            state: Content::Null,
            questions: questions.collect::<Result<_, _>>()?,
            orderings: None,
            proxy_tokens: 0,
        })
    }
}

impl QuestionForm {
    fn new(question: &Question) -> Self {
        let labels = match &question.criteria {
            Criteria::Choice(options) => Labels::new(options.iter().map(|(name, _)| name)),
            Criteria::Noul { .. } => Labels::default(),
            Criteria::Score(levels) => Labels::new(levels.iter().map(|level| level.to_json(Style::Compact))),
        };
        Self { id: question.id.clone(), kind: question.criteria.question_type(), labels }
    }

    fn bytes(&self) -> usize {
        let labels = self.labels.text.capacity() + self.labels.ends.capacity() * size_of::<usize>();
        size_of::<Self>() + self.id.capacity() + labels
    }

    /// The question without its instructions and descriptions, which no answer repeats.
    fn into_question(self) -> Result<Question, Error> {
        let labels = self.labels.to_vec().into_iter();
        let criteria = match self.kind {
            QuestionType::Choice => {
                Criteria::Choice(labels.map(|name| (name.into(), Content::Null)).collect())
            }
            QuestionType::Noul => Criteria::Noul { no: None, yes: None },
            QuestionType::Score => {
                let levels = labels.map(|json| Content::parse(json.as_bytes()));
                Criteria::Score(levels.collect::<Result<_, _>>()?)
            }
        };
        Ok(Question { id: self.id, instructions: None, criteria })
    }
}

impl Labels {
    fn new(labels: impl ExactSizeIterator<Item = impl AsRef<str>>) -> Self {
        let mut text = String::new();
        let mut ends = Vec::with_capacity(labels.len());
        for label in labels {
            text.push_str(label.as_ref());
            ends.push(text.len());
        }
        text.shrink_to_fit();
        Self { text, ends }
    }

    fn to_vec(&self) -> Vec<&str> {
        let mut labels = Vec::with_capacity(self.ends.len());
        let mut start = 0;
        for &end in &self.ends {
            labels.push(&self.text[start..end]);
            start = end;
        }
        labels
    }
}
