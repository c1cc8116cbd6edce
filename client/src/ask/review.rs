//! `--threshold`: which answers are too unsure to act on without a person.

use anyhow::{Context, Result};
use gavel_protocol::excerpt;

use crate::answer::Question;
use crate::server::Reply;

/// The name of the column or field that holds the verdict.
pub const NEEDS_REVIEW: &str = "needs_review";

/// One use of the flag.
#[derive(Clone)]
pub struct Threshold {
    /// `None` for every question.
    question: Option<String>,
    confidence: f64,
}

/// Each question that has a threshold, with its threshold.
pub struct Review<'a>(Vec<(&'a Question, f64)>);

impl<'a> Review<'a> {
    /// `None` if no threshold was given. A question's own threshold beats the general one.
    pub fn new(thresholds: &[Threshold], questions: &'a [Question]) -> Result<Option<Self>> {
        for id in thresholds.iter().filter_map(|threshold| threshold.question.as_deref()) {
            let known = questions.iter().find(|question| question.id == id);
            known.with_context(|| format!("--threshold: there is no question `{}`", excerpt(id)))?;
        }
        let last =
            |id: Option<&str>| thresholds.iter().rfind(|threshold| threshold.question.as_deref() == id);
        let mut limits = Vec::new();
        for question in questions {
            if let Some(threshold) = last(Some(&question.id)).or(last(None)) {
                limits.push((question, threshold.confidence));
            }
        }
        Ok(if limits.is_empty() { None } else { Some(Self(limits)) })
    }

    /// A record with no reply needs a person too.
    pub fn is_needed(&self, reply: Option<&Reply>) -> bool {
        let Some(reply) = reply else { return true };
        let is_sure = |&(question, least): &(&Question, f64)| {
            question.answer_in(reply).is_ok_and(|answer| answer.confidence >= least)
        };
        !self.0.iter().all(is_sure)
    }
}

pub fn parse_threshold(given: &str) -> Result<Threshold, &'static str> {
    let (question, value) = match given.rsplit_once('=') {
        Some((question, value)) => (Some(question.to_owned()), value),
        None => (None, given),
    };
    let confidence = crate::terminal::parse_share(value).filter(|share| (0.0..=1.0).contains(share));
    Ok(Threshold {
        question,
        confidence: confidence.ok_or("give a confidence from 0 to 1, as 0.8 or team=0.8")?,
    })
}
