//! A job's trees while they grow. The states of a batch share them, and so share a layout's opening and their passes.

use gavel_protocol::count::Count;
use gavel_protocol::{Error, Request};

use super::answer_key::{AnswerKey, BareReads, Shape, StateKey};
use super::model::ModelPlanner;
use super::{AfterRow, Planned};
use crate::layout::{Allowance, PromptError};
use crate::tree::{Tally, TreeBuilder};

pub struct Draft<'a> {
    model: &'a ModelPlanner,
    bare: BareReads,
    is_bare: Vec<bool>,
    /// These two are by part.
    builders: Vec<TreeBuilder>,
    max_tokens: Vec<usize>,
    states: Vec<StateKey>,
    /// What the readouts take, and the hidden states that will be read.
    key_bytes: u64,
    tree_bytes: u64,
    after_row: AfterRow<'a>,
}

impl<'a> Draft<'a> {
    /// `tree_bytes` is the most that the finished plan may hold.
    pub fn new(
        model: &'a ModelPlanner,
        request: &Request,
        bare: BareReads,
        tree_bytes: u64,
        after_row: AfterRow<'a>,
    ) -> Self {
        Self {
            model,
            is_bare: bare.which(request.questions.len()),
            bare,
            builders: model.parts.iter().map(|_| TreeBuilder::default()).collect(),
            max_tokens: model.parts.iter().map(|part| part.max_tokens).collect(),
            states: Vec::new(),
            key_bytes: 0,
            tree_bytes,
            after_row,
        }
    }

    pub fn ignore_max_tokens(&mut self) {
        self.max_tokens.fill(usize::MAX);
    }

    /// Adds the rows of one state.
    pub fn add(&mut self, request: &Request, scratch_bytes: u64) -> Result<(), PromptError> {
        let bare_count = self.is_bare.iter().filter(|&&is_bare| is_bare).count();
        let mut key = StateKey::default();
        for (index, part) in self.model.parts.iter().enumerate() {
            self.key_bytes += (bare_count * part.width * size_of::<f32>()) as u64;
            let allowance = Allowance { bytes: scratch_bytes, max_tokens: self.max_tokens[index] };
            let other_bytes = self.heap_bytes() - self.builders[index].heap_bytes();
            let builder = &mut self.builders[index];
            let mut tally = Tally::default();
            let mut add_row = |row| {
                tally.add(&row);
                check_length(&tally, allowance.max_tokens)?;
                builder.insert(row);
                if other_bytes + builder.heap_bytes() > self.tree_bytes {
                    return Err(PromptError::NeedsMemory);
                }
                (self.after_row)()
            };
            key.readouts.push(part.prompter.write(request, &self.is_bare, &allowance, &mut add_row)?);
            self.bare.write(&part.prompter, request, &allowance, &mut add_row)?;
            key.result_counts.push(tally.results);
            key.input_tokens += tally.input_tokens(part.prompter.surface().usage);
        }
        if let BareReads::ToHeads(heads) = &self.bare {
            for (index, (question, head)) in request.questions.iter().zip(heads).enumerate() {
                if let Some(head) = head {
                    key.readouts[0].add_read(index, head.expects.order_in(question));
                }
            }
        }
        self.key_bytes += key.readouts.iter().map(|readout| readout.heap_bytes()).sum::<u64>();
        self.states.push(key);
        if self.heap_bytes() > self.tree_bytes { Err(PromptError::NeedsMemory) } else { Ok(()) }
    }

    /// Refuses what [`Self::add`] would refuse for its length, and adds nothing.
    pub fn check_lengths(&self, request: &Request, scratch_bytes: u64) -> Result<(), PromptError> {
        for (tally, &max_tokens) in self.tallies(request, scratch_bytes)?.iter().zip(&self.max_tokens) {
            check_length(tally, max_tokens)?;
        }
        Ok(())
    }

    pub fn count(&self, request: &Request, scratch_bytes: u64) -> Result<Count, PromptError> {
        let mut count = Count::default();
        count.fits = true;
        count.max_tokens = self.max_tokens.iter().copied().min().unwrap_or(0);
        for (index, tally) in self.tallies(request, scratch_bytes)?.iter().enumerate() {
            count.input_tokens += tally.input_tokens(self.model.parts[index].prompter.surface().usage);
            count.prompts += tally.rows;
            count.longest_prompt = count.longest_prompt.max(tally.longest_row);
            count.fits &= check_length(tally, self.max_tokens[index]).is_ok();
        }
        Ok(count)
    }

    pub fn finish(self, model: usize, first_part: usize, shape: Shape) -> Result<Planned, PromptError> {
        let heap_bytes = self.heap_bytes();
        let mut trees: Vec<_> = self.builders.into_iter().map(TreeBuilder::finish).collect();
        for (part, tree) in self.model.parts.iter().zip(&trees) {
            part.check_covers(tree)?;
        }
        trees.retain(|tree| tree.token_count() > 0);
        let key = AnswerKey {
            model,
            shape,
            states: self.states,
            bare: self.bare,
            row_tokens: trees.iter().map(|tree| tree.row_tokens).sum(),
            tree_tokens: trees.iter().map(|tree| tree.token_count()).sum(),
        };
        Ok(Planned { trees, first_part, key, heap_bytes })
    }

    /// By part.
    fn tallies(&self, request: &Request, scratch_bytes: u64) -> Result<Vec<Tally>, PromptError> {
        let mut tallies = Vec::new();
        for (part, &max_tokens) in self.model.parts.iter().zip(&self.max_tokens) {
            let mut tally = Tally::default();
            let allowance = Allowance { bytes: scratch_bytes, max_tokens };
            let mut count_row = |row| {
                tally.add(&row);
                (self.after_row)()
            };
            part.prompter.write(request, &self.is_bare, &allowance, &mut count_row)?;
            self.bare.write(&part.prompter, request, &allowance, &mut count_row)?;
            tallies.push(tally);
        }
        Ok(tallies)
    }

    fn heap_bytes(&self) -> u64 {
        self.builders.iter().map(TreeBuilder::heap_bytes).sum::<u64>() + self.key_bytes
    }
}

fn check_length(tally: &Tally, limit: usize) -> Result<(), Error> {
    if let Some(excess) = &tally.excess {
        return Err(excess.clone());
    }
    let tokens = tally.longest_row;
    if tokens > limit {
        return Err(Error::too_many_tokens(&format!(
            "a prompt of this request has {tokens} tokens, over the maximum context length of {limit}; shorten \
             the state or the question, or raise --max-tokens"
        )));
    }
    Ok(())
}
