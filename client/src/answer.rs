//! Questions and their answers as probabilities over named options, whichever server gave them.

use std::sync::Arc;

use gavel_protocol::{Content, QuestionType, Style, excerpt, first_maximum};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use crate::server::Reply;

/// As much of a question as it takes to read its answer. The server judges the rest.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Question {
    #[serde(rename = "question")]
    pub id: String,
    #[serde(rename = "type")]
    pub kind: QuestionType,
    /// A choice's names, a score's levels, or `no` and `yes`.
    pub options: Arc<[String]>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Answer {
    /// One for each of the question's options, in the same order.
    pub probabilities: Vec<f64>,
    /// The server's `confidence`, or where there is none, the largest probability.
    pub confidence: f64,
    /// Each level's own p(yes), for a score that was read level by level.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub level_fit: Option<Vec<f64>>,
    /// The fitted file that gave it, if one did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fitted: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub familiarity: Option<f64>,
}

impl Question {
    /// Reads a request's `questions`.
    pub fn all(questions: &Content) -> Result<Vec<Self>, String> {
        match questions {
            Content::Object(entries) if !entries.is_empty() => {
                entries.iter().map(|(id, question)| Self::new(id, question)).collect()
            }
            _ => Err("questions: must be an object with at least one question, by id".into()),
        }
    }

    pub fn new(id: &str, question: &Content) -> Result<Self, String> {
        let problem = |problem| format!("question `{}`: {problem}", excerpt(id));
        let kind = field(question, "type").and_then(|kind| QuestionType::from_name(&text(kind)));
        let kind = kind.ok_or_else(|| problem("`type` must be choice, noul or score"))?;
        let options: Vec<String> = match (kind, field(question, "criteria")) {
            (QuestionType::Noul, _) => vec!["no".into(), "yes".into()],
            (QuestionType::Choice, Some(Content::Object(options))) => options.keys().cloned().collect(),
            (QuestionType::Score, Some(Content::Array(levels))) => levels.iter().map(text).collect(),
            (QuestionType::Choice, _) => return Err(problem("`criteria` must be an object of options")),
            (QuestionType::Score, _) => return Err(problem("`criteria` must be an array of levels")),
        };
        if options.len() < 2 {
            return Err(problem("needs at least 2 options or levels"));
        }
        Ok(Self { id: id.into(), kind, options: options.into() })
    }

    /// Gives the options in a form that ignores padding, and the order of a choice's.
    pub fn options_in_any_order(&self) -> Vec<&str> {
        let mut options = Vec::from_iter(self.options.iter().map(|name| name.trim()));
        if self.kind == QuestionType::Choice {
            options.sort();
        }
        options
    }

    /// Gives the index here of an option of `other`, which has the same options apart from order and padding.
    pub fn same_option(&self, other: &Self, option: usize) -> usize {
        if self.kind != QuestionType::Choice {
            return option;
        }
        let name = &other.options[option];
        let exact = self.options.iter().position(|own| own == name);
        let padded = || self.options.iter().position(|own| own.trim() == name.trim());
        exact.or_else(padded).expect("both have the same options")
    }

    pub fn answer_in(&self, reply: &Reply) -> Result<Answer, String> {
        let answer = reply.body.get("answers").and_then(|answers| field(answers, &self.id));
        let answer = answer.and_then(|answer| self.read(answer));
        answer.ok_or_else(|| format!("the server gave no probabilities for `{}`", excerpt(&self.id)))
    }

    /// Gives `None` if a probability is missing or outside 0 to 1.
    fn read(&self, answer: &Content) -> Option<Answer> {
        let by_option = |name| -> Option<Vec<f64>> {
            let values = field(answer, name)?;
            let value = |(index, option): (usize, &String)| match self.kind {
                QuestionType::Choice => probability(field(values, option)?),
                _ => probability(field(values, &index.to_string())?),
            };
            self.options.iter().enumerate().map(value).collect()
        };
        let probabilities = match self.kind {
            QuestionType::Noul => probability(field(answer, "noul")?).map(|yes| vec![1.0 - yes, yes])?,
            _ => by_option("probabilities")?,
        };
        let stated = if self.kind == QuestionType::Noul { None } else { field(answer, "confidence") };
        let confidence = stated.and_then(probability).unwrap_or(probabilities[first_maximum(&probabilities)]);
        let fitted = field(answer, "x_fitted").map(text);
        let familiarity = field(answer, "x_familiarity").and_then(probability);
        Some(Answer { probabilities, confidence, level_fit: by_option("level_fit"), fitted, familiarity })
    }
}

impl Answer {
    /// The index of the first most probable option.
    pub fn pick(&self) -> usize {
        debug_assert!(!self.probabilities.is_empty());
        first_maximum(&self.probabilities)
    }

    /// The index of the most probable option after the pick.
    pub fn runner_up(&self) -> usize {
        let mut others = self.probabilities.clone();
        others[self.pick()] = f64::NEG_INFINITY;
        first_maximum(&others)
    }

    pub fn top_probability(&self) -> f64 {
        self.probabilities[self.pick()]
    }

    /// A score's value: the mean of the level indices, weighted by their probabilities.
    pub fn mean_level(&self) -> f64 {
        self.probabilities.iter().enumerate().map(|(level, p)| level as f64 * p).sum()
    }
}

pub fn field<'a>(object: &'a Content, name: &str) -> Option<&'a Content> {
    match object {
        Content::Object(entries) => entries.get(name),
        _ => None,
    }
}

pub fn object<const N: usize>(entries: [(&str, Content); N]) -> IndexMap<String, Content> {
    entries.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
}

/// A string as it is, null as nothing, and anything else as JSON.
pub fn text(content: &Content) -> String {
    match content {
        Content::String(text) => text.clone(),
        Content::Null => String::new(),
        other => other.to_json(Style::Line),
    }
}

fn probability(content: &Content) -> Option<f64> {
    let Content::Number(number) = content else { return None };
    number.as_str().parse().ok().filter(|p| (0.0..=1.0).contains(p))
}
