//! From a request to its trees, checking every limit before any of it is computed.
//!
//! This runs templates and the tokenizer, which can take longer than the pass itself. So it runs on a
//! [`Pool`] of threads, and the device thread only computes.

mod answer_key;
mod embedding;
mod heads;
mod model;
mod pool;
mod prompts;
mod queue;

use gavel_protocol::link::{Owner, Served, Wanted, Work};
use gavel_protocol::{Code, Content, Error, Request};

pub use answer_key::AnswerKey;
pub use heads::Heads;
pub use model::{ModelPlanner, why_unfittable};
pub use pool::{PlanResult, Pool};
pub use queue::{Lease, Ticket};

use crate::layout::{self, PromptError};
use crate::memory::PlannerMemory;
use crate::tree::Tree;
use answer_key::{Drafted, Shape};
use model::{Budget, Draft};

pub struct Planner {
    /// These two are by model.
    served: Vec<Served>,
    models: Vec<ModelPlanner>,
    max_rows: usize,
}

/// A request that is ready for the engine.
#[derive(Default)]
pub struct Planned {
    /// By part of its model. There are none if nothing is to be computed.
    pub trees: Vec<Tree>,
    /// The engine's number for that model's first part.
    pub first_part: usize,
    pub key: AnswerKey,
    pub heap_bytes: u64,
}

/// Called after each row. An error from it ends the planning.
pub type AfterRow<'a> = &'a dyn Fn() -> Result<(), PromptError>;

impl Planner {
    pub fn new(max_rows: usize) -> Self {
        Self { served: Vec::new(), models: Vec::new(), max_rows }
    }

    /// Models are added in the order of the engine's parts.
    pub fn add_model(&mut self, served: Served, model: ModelPlanner) {
        self.served.push(served);
        self.models.push(model);
    }

    /// Plans the [`Work`] on a line, within `memory`.
    pub fn plan_line(
        &self,
        owner: Owner,
        line: &str,
        memory: PlannerMemory,
        after_row: AfterRow,
    ) -> Result<Planned, PromptError> {
        let parsed_bytes = layout::parsing_bytes(line);
        left_beside(memory.scratch_bytes, parsed_bytes)?;
        let Ok(Work { wanted, mut request, states }) = serde_json::from_str(line) else {
            return Err(Error::internal("the backend could not read this request").into());
        };
        let index = Served::choose(&self.served, request.model.as_deref())?;
        let budget = Budget { tree_bytes: memory.tree_bytes, ignores_max_tokens: false, after_row };
        let mut draft = self.models[index].draft(&request, wanted, Some(owner), budget)?;
        let copies = draft.state_copies();
        let scratch_bytes = left_beside(memory.scratch_bytes, copies * parsed_bytes)?;
        let rows = draft.count_rows(&request, states.as_ref().map_or(1, Vec::len))?;
        let shape = match states {
            _ if matches!(wanted, Wanted::Count | Wanted::UnfittedCount) => {
                let mut count = draft.count(&request, scratch_bytes)?;
                count.fits &= rows <= self.max_rows;
                Shape::Count(count)
            }
            None => {
                self.check_rows(rows, "questions, levels or orderings")?;
                draft.add(&request, scratch_bytes)?;
                Shape::OneState
            }
            Some(states) => {
                self.check_rows(rows, "states, questions or orderings")?;
                let add = |state: &String| {
                    let scratch_bytes = left_beside(scratch_bytes, copies * layout::parsing_bytes(state))?;
                    add_to_batch(&mut *draft, &mut request, state, scratch_bytes)
                };
                Shape::Batch(states.iter().map(add).collect::<Result<_, _>>()?)
            }
        };
        self.finish(draft.finish(), index, shape)
    }

    /// Plans one of the backend's own requests, whatever the operator's limits are.
    pub fn plan_unlimited(&self, model: usize, request: &Request) -> Result<Planned, PromptError> {
        let budget = Budget { tree_bytes: u64::MAX, ignores_max_tokens: true, after_row: &|| Ok(()) };
        let mut draft = self.models[model].draft(request, Wanted::UnfittedAnswers, None, budget)?;
        draft.add(request, u64::MAX)?;
        self.finish(draft.finish(), model, Shape::OneState)
    }

    /// The model that each of the engine's parts belongs to.
    pub fn models_by_part(&self) -> Vec<usize> {
        self.models.iter().enumerate().flat_map(|(index, model)| vec![index; model.tables.len()]).collect()
    }

    fn finish(&self, drafted: Drafted, model: usize, shape: Shape) -> Result<Planned, PromptError> {
        let Drafted { mut trees, states, heap_bytes } = drafted;
        for (tables, tree) in self.models[model].tables.iter().zip(&trees) {
            tables.check_covers(tree)?;
        }
        trees.retain(|tree| tree.token_count() > 0);
        let key = AnswerKey {
            model,
            shape,
            states,
            row_tokens: trees.iter().map(|tree| tree.row_tokens).sum(),
            tree_tokens: trees.iter().map(|tree| tree.token_count()).sum(),
        };
        let first_part = self.models[..model].iter().map(|earlier| earlier.tables.len()).sum();
        Ok(Planned { trees, first_part, key, heap_bytes })
    }

    fn check_rows(&self, rows: usize, causes: &str) -> Result<(), Error> {
        if rows > self.max_rows {
            return Err(Error::too_long(format!(
                "the request expands to {rows} prompts, over the limit of {}; send fewer {causes}, or raise --max-rows",
                self.max_rows
            )));
        }
        Ok(())
    }
}

/// Adds one state of a batch, or gives the refusal of that state alone.
fn add_to_batch(
    draft: &mut dyn Draft,
    request: &mut Request,
    state: &str,
    scratch_bytes: u64,
) -> Result<Option<Error>, PromptError> {
    // The last state is dropped first, since there is room for only one.
    request.state = Content::Null;
    request.state = Content::parse(state.as_bytes())?;
    match draft.add_or_leave_out(request, scratch_bytes) {
        Ok(()) => Ok(None),
        Err(PromptError::Refused(refusal)) if matches!(refusal.code, Code::TooLong | Code::NotFitted) => {
            Ok(Some(refusal))
        }
        Err(error) => Err(error),
    }
}

fn left_beside(scratch_bytes: u64, taken_bytes: u64) -> Result<u64, PromptError> {
    scratch_bytes.checked_sub(taken_bytes).ok_or(PromptError::NeedsMemory)
}
