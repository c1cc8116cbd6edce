//! From a request to its trees, checking every limit before any of it is computed.
//!
//! This runs templates and the tokenizer, which can take longer than the pass itself. So it runs on a
//! [`Pool`] of threads, and the device thread only computes.

mod pool;

use gavel_protocol::link::{Effort, ToBackend};
use gavel_protocol::{Error, Outcome, Request};

pub use pool::{Hold, Pool, Ticket, Verdict};

use crate::family::Family;
use crate::layout::{self, Allowance, PromptError, Prompter, Readout};
use crate::memory::PlannerMemory;
use crate::tree::{Tree, TreeBuilder};

pub struct Planner {
    parts: Vec<Part>,
    max_rows: usize,
}

/// What planning needs of one checkpoint.
struct Part {
    prompter: Prompter,
    max_tokens: usize,
    vocabulary: usize,
    label_count: usize,
}

/// A request that is ready for the engine.
pub struct Planned {
    /// By part.
    pub trees: Vec<Tree>,
    pub key: AnswerKey,
}

/// Turns a request's logits into its result.
#[derive(Default)]
pub struct AnswerKey {
    /// By part.
    readouts: Vec<Readout>,
    input_tokens: usize,
    row_tokens: usize,
    tree_tokens: usize,
}

/// Called after each row. An error from it ends the planning.
pub type AfterRow<'a> = &'a dyn Fn() -> Result<(), PromptError>;

impl Planner {
    pub fn new(families: Vec<Family>, max_rows: usize) -> Self {
        let part = |family: Family| Part {
            max_tokens: family.max_tokens,
            vocabulary: family.blueprint.vocabulary,
            label_count: family.label_count(),
            prompter: family.prompter,
        };
        Self { parts: families.into_iter().map(part).collect(), max_rows }
    }

    /// Plans the request in a `job` frame, within `memory`.
    pub fn plan_line(
        &self,
        line: &str,
        memory: PlannerMemory,
        after_row: AfterRow,
    ) -> Result<Planned, PromptError> {
        let scratch_bytes = memory.scratch_bytes.checked_sub(layout::parsing_bytes(line));
        let memory =
            PlannerMemory { scratch_bytes: scratch_bytes.ok_or(PromptError::NeedsMemory)?, ..memory };
        let request: Box<Request> = match serde_json::from_str(line) {
            Ok(ToBackend::Job { request, .. }) => request,
            _ => return Err(Error::internal("the backend could not read this request").into()),
        };
        self.check_rows(&request)?;
        self.plan(&request, memory, |part| part.max_tokens, after_row)
    }

    /// Plans one of the backend's own requests, whatever the operator's limits are.
    pub fn plan_unlimited(&self, request: &Request) -> Result<Planned, PromptError> {
        let memory = PlannerMemory { scratch_bytes: u64::MAX, tree_bytes: u64::MAX, waiting_bytes: u64::MAX };
        self.plan(request, memory, |_| usize::MAX, &|| Ok(()))
    }

    fn check_rows(&self, request: &Request) -> Result<(), Error> {
        let rows =
            self.parts.iter().map(|part| part.prompter.count_rows(request)).sum::<Result<usize, _>>()?;
        if rows > self.max_rows {
            return Err(Error::too_long(format!(
                "the request expands to {rows} prompts, over the limit of {}; send fewer questions, levels or \
                 orderings, or raise --max-rows",
                self.max_rows
            )));
        }
        Ok(())
    }

    fn plan(
        &self,
        request: &Request,
        memory: PlannerMemory,
        max_tokens: fn(&Part) -> usize,
        after_row: AfterRow,
    ) -> Result<Planned, PromptError> {
        let mut planned = Planned { trees: Vec::new(), key: AnswerKey::default() };
        for part in &self.parts {
            let allowance = Allowance { bytes: memory.scratch_bytes, max_tokens: max_tokens(part) };
            let earlier_bytes = planned.heap_bytes();
            let mut builder = TreeBuilder::default();
            let readout = part.prompter.write(request, &allowance, &mut |row| {
                check_length(row.token_count(), allowance.max_tokens)?;
                builder.insert(row);
                if earlier_bytes + builder.heap_bytes() > memory.tree_bytes {
                    return Err(PromptError::NeedsMemory);
                }
                after_row()
            })?;
            let tree = builder.finish();
            part.check_covers(&tree)?;
            planned.key.readouts.push(readout);
            planned.key.input_tokens += tree.input_tokens;
            planned.key.row_tokens += tree.row_tokens;
            planned.key.tree_tokens += tree.token_count();
            planned.trees.push(tree);
        }
        if planned.heap_bytes() > memory.tree_bytes {
            return Err(PromptError::NeedsMemory);
        }
        Ok(planned)
    }
}

impl Part {
    /// In a pass, a token or label that the model lacks would end the backend.
    fn check_covers(&self, tree: &Tree) -> Result<(), Error> {
        for segment in &tree.segments {
            let mut tokens = segment.tokens(0..segment.token_count());
            let mut labels = segment.reads.iter().flat_map(|read| &read.labels);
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

impl Planned {
    pub fn heap_bytes(&self) -> u64 {
        let trees = self.trees.iter().map(|tree| tree.heap_bytes);
        trees.chain(self.key.readouts.iter().map(Readout::heap_bytes)).sum()
    }
}

impl AnswerKey {
    /// `logits` are by part, and then by read.
    pub fn outcome(&self, logits: &[Vec<Vec<f32>>]) -> Outcome {
        let parts = self.readouts.iter().zip(logits).map(|(readout, logits)| readout.distributions(logits));
        Outcome { distributions: layout::average(parts.collect()), input_tokens: self.input_tokens }
    }

    /// The counts of tokens, with no times.
    pub fn effort(&self, cached_tokens: usize) -> Effort {
        Effort {
            computed_tokens: self.tree_tokens - cached_tokens,
            saved_tokens: self.row_tokens - self.tree_tokens,
            cached_tokens,
            ..Effort::default()
        }
    }
}

fn check_length(tokens: usize, limit: usize) -> Result<(), Error> {
    if tokens > limit {
        return Err(Error::too_long(format!(
            "a prompt of this request has {tokens} tokens, over the maximum context length of {limit}; shorten \
             the state or the question, or raise --max-tokens"
        )));
    }
    Ok(())
}
