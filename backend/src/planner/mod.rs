//! From a request to its trees, checking every limit before any of it is computed.
//!
//! This runs templates and the tokenizer, which can take longer than the pass itself. So it runs on a
//! [`Pool`] of threads, and the device thread only computes.

mod answer_key;
mod heads;
mod pool;

use gavel_protocol::link::{ToBackend, Wanted};
use gavel_protocol::{Error, Request};

pub use answer_key::AnswerKey;
pub use heads::Heads;
pub use pool::{Hold, Pool, Ticket, Verdict};

use crate::family::Family;
use crate::layout::{self, Allowance, PromptError, Prompter, Readout};
use crate::memory::PlannerMemory;
use crate::tree::{Tree, TreeBuilder};
use answer_key::BareReads;

pub struct Planner {
    parts: Vec<Part>,
    max_rows: usize,
    heads: Heads,
    /// Why this model gives no features, if it does not.
    unfittable: Option<String>,
}

/// What planning needs of one checkpoint.
struct Part {
    prompter: Prompter,
    max_tokens: usize,
    vocabulary: usize,
    label_count: usize,
    /// Of a hidden state.
    width: usize,
}

/// A request that is ready for the engine.
#[derive(Default)]
pub struct Planned {
    /// By part.
    pub trees: Vec<Tree>,
    pub key: AnswerKey,
    /// The memory of the hidden states that will be read.
    state_bytes: u64,
}

/// Called after each row. An error from it ends the planning.
pub type AfterRow<'a> = &'a dyn Fn() -> Result<(), PromptError>;

impl Planner {
    pub fn new(families: Vec<Family>, max_rows: usize, heads: Heads) -> Self {
        let unfittable = why_unfittable(&families);
        let part = |family: Family| Part {
            max_tokens: family.max_tokens,
            vocabulary: family.blueprint.vocabulary,
            label_count: family.label_count(),
            width: family.blueprint.hidden,
            prompter: family.prompter,
        };
        Self { parts: families.into_iter().map(part).collect(), max_rows, heads, unfittable }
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
        let Ok(ToBackend::<Box<Request>>::Job { wanted, request, .. }) = serde_json::from_str(line) else {
            return Err(Error::internal("the backend could not read this request").into());
        };
        let bare = self.bare_reads(&request, wanted)?;
        self.check_rows(&request, &bare.which(request.questions.len()))?;
        self.plan(&request, bare, memory, |part| part.max_tokens, after_row)
    }

    /// Plans one of the backend's own requests, whatever the operator's limits are.
    pub fn plan_unlimited(&self, request: &Request) -> Result<Planned, PromptError> {
        let memory = PlannerMemory { scratch_bytes: u64::MAX, tree_bytes: u64::MAX, waiting_bytes: u64::MAX };
        self.plan(request, BareReads::None, memory, |_| usize::MAX, &|| Ok(()))
    }

    fn bare_reads(&self, request: &Request, wanted: Wanted) -> Result<BareReads, Error> {
        match (wanted, &self.unfittable) {
            (Wanted::Features, Some(reason)) => Err(Error::invalid(reason)),
            (Wanted::Features, None) => Ok(BareReads::ToCaller),
            (Wanted::UnfittedAnswers, _) => Ok(BareReads::None),
            (Wanted::Answers, _) => {
                let heads: Vec<_> =
                    request.questions.iter().map(|question| self.heads.find(question).cloned()).collect();
                Ok(if heads.iter().any(Option::is_some) {
                    BareReads::ToHeads(heads)
                } else {
                    BareReads::None
                })
            }
        }
    }

    fn check_rows(&self, request: &Request, is_bare: &[bool]) -> Result<(), Error> {
        let counts = self.parts.iter().map(|part| part.prompter.count_rows(request, is_bare));
        let rows = counts.sum::<Result<usize, _>>()?;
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
        bare: BareReads,
        memory: PlannerMemory,
        max_tokens: fn(&Part) -> usize,
        after_row: AfterRow,
    ) -> Result<Planned, PromptError> {
        let is_bare = bare.which(request.questions.len());
        let bare_count = is_bare.iter().filter(|&&is_bare| is_bare).count();
        let mut planned = Planned::default();
        for part in &self.parts {
            planned.state_bytes += (bare_count * part.width * size_of::<f32>()) as u64;
            let allowance = Allowance { bytes: memory.scratch_bytes, max_tokens: max_tokens(part) };
            let earlier_bytes = planned.heap_bytes();
            let mut builder = TreeBuilder::default();
            let readout = part.prompter.write(request, &is_bare, &allowance, &mut |row| {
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
        if let BareReads::ToHeads(heads) = &bare {
            for (index, (question, head)) in request.questions.iter().zip(heads).enumerate() {
                if let Some(head) = head {
                    planned.key.readouts[0].add_read(index, head.order_in(question));
                }
            }
        }
        planned.key.bare = bare;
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
        trees.chain(self.key.readouts.iter().map(Readout::heap_bytes)).sum::<u64>() + self.state_bytes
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

fn check_length(tokens: usize, limit: usize) -> Result<(), Error> {
    if tokens > limit {
        return Err(Error::too_long(format!(
            "a prompt of this request has {tokens} tokens, over the maximum context length of {limit}; shorten \
             the state or the question, or raise --max-tokens"
        )));
    }
    Ok(())
}
