//! What planning needs of one model, whichever way it reads a request.

use gavel_protocol::count::Count;
use gavel_protocol::link::{Owner, Wanted};
use gavel_protocol::{Error, Request};

use super::answer_key::Drafted;
use super::embedding::EmbeddingPlanner;
use super::prompts::PromptPlanner;
use super::{AfterRow, Heads};
use crate::family::Family;
use crate::layout::{PromptError, Prompter, Reader};
use crate::row::Target;
use crate::tree::Tree;

pub struct ModelPlanner {
    kind: Kind,
    heads: Heads,
    /// Why this model gives no features, if it does not.
    unfittable: Option<String>,
    /// By part.
    pub(super) tables: Vec<Tables>,
}

enum Kind {
    Prompts(PromptPlanner),
    Embedding(EmbeddingPlanner),
}

/// The heights of a checkpoint's embedding and of its head.
pub(super) struct Tables {
    vocabulary: usize,
    label_count: usize,
}

/// What every draft is held to.
#[derive(Clone, Copy)]
pub(super) struct Budget<'a> {
    /// The most that the finished plan may hold.
    pub tree_bytes: u64,
    /// The backend's own requests are answered whatever `--max-tokens` is.
    pub ignores_max_tokens: bool,
    pub after_row: AfterRow<'a>,
}

/// A job's trees while they grow. Each call gets the same questions, and the states of a batch share the trees.
pub(super) trait Draft {
    /// How many copies of a parsed state there may be while its rows are written.
    fn state_copies(&self) -> u64;

    /// How many rows count against `--max-rows`, for so many states. It builds none.
    fn count_rows(&self, request: &Request, states: usize) -> Result<usize, Error>;

    /// Counts the tokens of one state's rows. Nothing may be added after that.
    fn count(&mut self, request: &Request, scratch_bytes: u64) -> Result<Count, PromptError>;

    /// Adds the rows of one state.
    fn add(&mut self, request: &Request, scratch_bytes: u64) -> Result<(), PromptError>;

    /// The same, but a state that is refused leaves no trace.
    fn add_or_leave_out(&mut self, request: &Request, scratch_bytes: u64) -> Result<(), PromptError>;

    fn finish(self: Box<Self>) -> Drafted;
}

impl ModelPlanner {
    /// `run` computes a tree on the model's first part. An embedding model keeps up to `cache_bytes` of vectors.
    pub fn new(
        families: Vec<Family>,
        heads: Heads,
        cache_bytes: u64,
        run: impl FnOnce(Tree) -> anyhow::Result<Vec<Vec<f32>>>,
    ) -> anyhow::Result<Self> {
        let unfittable = why_unfittable(&families);
        let tables = |family: &Family| Tables {
            vocabulary: family.blueprint.vocabulary,
            label_count: family.label_count(),
        };
        let tables: Vec<_> = families.iter().map(tables).collect();
        let mut prompts = PromptPlanner::default();
        for family in families {
            let (max_tokens, width) = (family.max_tokens, family.feature_width());
            match family.reader {
                Reader::Prompts(prompter) => prompts.add_part(*prompter, max_tokens, width),
                Reader::Texts(embedder) => {
                    let run =
                        |tree| tables[0].check_covers(&tree).map_err(Into::into).and_then(|()| run(tree));
                    let kind =
                        Kind::Embedding(EmbeddingPlanner::new(*embedder, max_tokens, cache_bytes, run)?);
                    return Ok(Self { kind, heads, unfittable, tables });
                }
            }
        }
        Ok(Self { kind: Kind::Prompts(prompts), heads, unfittable, tables })
    }

    /// Begins the plan of a request. Without an `owner` it leaves every cache alone.
    pub(super) fn draft<'a>(
        &'a self,
        request: &Request,
        wanted: Wanted,
        owner: Option<Owner>,
        budget: Budget<'a>,
    ) -> Result<Box<dyn Draft + 'a>, Error> {
        let readers = self.heads.readers(request, wanted)?;
        if let (Wanted::Features, Some(reason)) = (wanted, &self.unfittable) {
            return Err(Error::invalid(reason));
        }
        Ok(match &self.kind {
            Kind::Prompts(planner) => Box::new(planner.draft(request, readers, budget)),
            Kind::Embedding(planner) => Box::new(planner.draft(request, readers, owner, budget)?),
        })
    }
}

impl Tables {
    /// In a pass, a token or label that the model lacks would end the backend.
    pub fn check_covers(&self, tree: &Tree) -> Result<(), Error> {
        for segment in &tree.segments {
            let mut tokens = segment.tokens(0..segment.token_count());
            let mut labels = segment.reads.iter().flat_map(|numbered| match &numbered.read.target {
                Target::Labels(labels) => &labels[..],
                Target::Form(_) | Target::Pooled { .. } => &[],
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
    let layouts: Vec<_> = families.iter().map(|family| family.reader.surface().layout).collect();
    let layout = layouts.join("+");
    match families {
        [only] if only.reader.prompter().is_none_or(Prompter::has_bare_prompts) => None,
        [_] => Some(format!(
            "the `{layout}` layout reads all its questions in one prompt, so it cannot be fitted"
        )),
        _ => Some(format!("an ensemble (`{layout}`) cannot be fitted; serve one of its models alone")),
    }
}
