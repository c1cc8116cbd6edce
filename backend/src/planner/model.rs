//! What planning needs of one model.

use gavel_protocol::link::Wanted;
use gavel_protocol::{Error, Request};

use super::Heads;
use super::answer_key::BareReads;
use crate::family::Family;
use crate::layout::Prompter;
use crate::row::Target;
use crate::tree::Tree;

pub struct ModelPlanner {
    pub(super) parts: Vec<Part>,
    heads: Heads,
    /// Why this model gives no features, if it does not.
    unfittable: Option<String>,
}

/// One checkpoint.
pub(super) struct Part {
    pub prompter: Prompter,
    pub max_tokens: usize,
    /// Of a hidden state.
    pub width: usize,
    vocabulary: usize,
    label_count: usize,
}

impl ModelPlanner {
    pub fn new(families: Vec<Family>, heads: Heads) -> Self {
        let unfittable = why_unfittable(&families);
        let part = |family: Family| Part {
            max_tokens: family.max_tokens,
            vocabulary: family.blueprint.vocabulary,
            label_count: family.label_count(),
            width: family.blueprint.hidden,
            prompter: family.prompter,
        };
        Self { parts: families.into_iter().map(part).collect(), heads, unfittable }
    }

    pub(super) fn bare_reads(&self, request: &Request, wanted: Wanted) -> Result<BareReads, Error> {
        match (wanted, &self.unfittable) {
            (Wanted::Features, Some(reason)) => Err(Error::invalid(reason)),
            (Wanted::Features, None) => Ok(BareReads::ToCaller),
            (Wanted::UnfittedAnswers | Wanted::UnfittedCount, _) => Ok(BareReads::None),
            (Wanted::Answers | Wanted::Count, _) => {
                let heads = self.heads.assign(request)?;
                Ok(if heads.iter().any(Option::is_some) {
                    BareReads::ToHeads(heads)
                } else {
                    BareReads::None
                })
            }
        }
    }

    pub(super) fn count_rows(&self, request: &Request, is_bare: &[bool]) -> Result<usize, Error> {
        self.parts.iter().map(|part| part.prompter.count_rows(request, is_bare)).sum()
    }
}

impl Part {
    /// In a pass, a token or label that the model lacks would end the backend.
    pub fn check_covers(&self, tree: &Tree) -> Result<(), Error> {
        for segment in &tree.segments {
            let mut tokens = segment.tokens(0..segment.token_count());
            let mut labels = segment.reads.iter().flat_map(|numbered| match &numbered.read.target {
                Target::Labels(labels) => &labels[..],
                Target::Form(_) => &[],
            });
            if tokens.any(|token| token as usize >= self.vocabulary)
                || labels.any(|&label| label as usize >= self.label_count)
            {
                return Err(Error::invalid(
                    "the checkpoint's tokenizer gave a token that its model does not have",
                ));
            }
        }
        Ok(())
    }
}

/// Why these families can have no fitted heads, if they cannot.
pub fn why_unfittable(families: &[Family]) -> Option<String> {
    let layouts: Vec<_> = families.iter().map(|family| family.prompter.surface().layout).collect();
    let layout = layouts.join("+");
    match families {
        [only] if only.prompter.has_bare_prompts() => None,
        [_] => Some(format!(
            "the `{layout}` layout reads all its questions in one prompt, so it cannot be fitted"
        )),
        _ => Some(format!("an ensemble (`{layout}`) cannot be fitted; serve one of its models alone")),
    }
}
