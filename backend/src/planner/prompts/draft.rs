//! A job's trees while they grow. The states of a batch share them, and so share a layout's opening and their passes.

use gavel_protocol::count::Count;
use gavel_protocol::{Error, Question, Request};

use super::Part;
use super::key::{PromptKey, StateKey};
use crate::layout::{Allowance, Meaning, PromptError, Prompter};
use crate::planner::answer_key::{Drafted, States};
use crate::planner::heads::FeatureReaders;
use crate::planner::model::{Budget, Draft};
use crate::row::Row;
use crate::tree::{Tally, TreeBuilder};

pub struct PromptDraft<'a> {
    parts: &'a [Part],
    key: PromptKey,
    is_bare: Vec<bool>,
    /// These two are by part.
    builders: Vec<TreeBuilder>,
    max_tokens: Vec<usize>,
    /// What the readouts take, and the hidden states that will be read.
    key_bytes: u64,
    budget: Budget<'a>,
}

impl<'a> PromptDraft<'a> {
    pub(super) fn new(
        parts: &'a [Part],
        request: &Request,
        readers: FeatureReaders,
        budget: Budget<'a>,
    ) -> Self {
        let max_tokens = |part: &Part| if budget.ignores_max_tokens { usize::MAX } else { part.max_tokens };
        Self {
            parts,
            is_bare: readers.which(request.questions.len()),
            key: PromptKey { states: Vec::new(), readers },
            builders: parts.iter().map(|_| TreeBuilder::default()).collect(),
            max_tokens: parts.iter().map(max_tokens).collect(),
            key_bytes: 0,
            budget,
        }
    }

    /// By part.
    fn tallies(
        &self,
        request: &Request,
        scratch_bytes: u64,
        stops_early: bool,
    ) -> Result<Vec<Tally>, PromptError> {
        let mut tallies = Vec::new();
        for (part, &max_tokens) in self.parts.iter().zip(&self.max_tokens) {
            let mut tally = Tally::default();
            let allowance = Allowance { bytes: scratch_bytes, max_tokens, stops_early };
            let mut count_row = |row| {
                tally.add(&row);
                (self.budget.after_row)()
            };
            part.prompter.write(request, &self.is_bare, &allowance, &mut count_row)?;
            write_bare(&self.key.readers, &part.prompter, request, &allowance, &mut count_row)?;
            tallies.push(tally);
        }
        Ok(tallies)
    }

    fn heap_bytes(&self) -> u64 {
        self.builders.iter().map(TreeBuilder::heap_bytes).sum::<u64>() + self.key_bytes
    }
}

impl Draft for PromptDraft<'_> {
    fn state_copies(&self) -> u64 {
        self.key.readers.state_copies()
    }

    fn count_rows(&self, request: &Request, states: usize) -> Result<usize, Error> {
        self.parts.iter().map(|part| Ok(states * part.prompter.count_rows(request, &self.is_bare)?)).sum()
    }

    fn count(&mut self, request: &Request, scratch_bytes: u64) -> Result<Count, PromptError> {
        let max_tokens = self.max_tokens.iter().copied().min().unwrap_or(0);
        let mut count = Count { fits: true, max_tokens, ..Count::default() };
        for (index, tally) in self.tallies(request, scratch_bytes, false)?.iter().enumerate() {
            count.input_tokens += tally.input_tokens(self.parts[index].prompter.surface().usage);
            count.prompts += tally.rows;
            count.longest_prompt = count.longest_prompt.max(tally.longest_row);
            count.fits &= check_length(tally, self.max_tokens[index]).is_ok();
        }
        Ok(count)
    }

    fn add(&mut self, request: &Request, scratch_bytes: u64) -> Result<(), PromptError> {
        let Budget { tree_bytes, after_row, .. } = self.budget;
        let bare_count = self.is_bare.iter().filter(|&&is_bare| is_bare).count();
        let mut key = StateKey::default();
        for (index, part) in self.parts.iter().enumerate() {
            self.key_bytes += (bare_count * part.width * size_of::<f32>()) as u64;
            let allowance = Allowance::new(scratch_bytes, self.max_tokens[index]);
            let other_bytes = self.heap_bytes() - self.builders[index].heap_bytes();
            let builder = &mut self.builders[index];
            let mut tally = Tally::default();
            let mut add_row = |row| {
                tally.add(&row);
                check_length(&tally, allowance.max_tokens)?;
                builder.insert(row);
                if other_bytes + builder.heap_bytes() > tree_bytes {
                    return Err(PromptError::NeedsMemory);
                }
                after_row()
            };
            key.readouts.push(part.prompter.write(request, &self.is_bare, &allowance, &mut add_row)?);
            write_bare(&self.key.readers, &part.prompter, request, &allowance, &mut add_row)?;
            key.result_counts.push(tally.results);
            key.input_tokens += tally.input_tokens(part.prompter.surface().usage);
        }
        for (index, (question, head)) in request.questions.iter().zip(self.key.readers.heads()).enumerate() {
            if let Some(head) = head {
                // A head's logits are already at their temperature.
                key.readouts[0].add_read(
                    Meaning::Options { question: index, order: head.expects.order_in(question) },
                    1.0,
                );
            }
        }
        self.key_bytes += key.readouts.iter().map(|readout| readout.heap_bytes()).sum::<u64>();
        self.key.states.push(key);
        if self.heap_bytes() > tree_bytes { Err(PromptError::NeedsMemory) } else { Ok(()) }
    }

    /// Rows cannot be taken out of a tree, so the state is tried first. Counting every token of many states that are
    /// all too long would hold a planner for many seconds.
    fn add_or_leave_out(&mut self, request: &Request, scratch_bytes: u64) -> Result<(), PromptError> {
        for (tally, &max_tokens) in self.tallies(request, scratch_bytes, true)?.iter().zip(&self.max_tokens) {
            check_length(tally, max_tokens)?;
        }
        self.add(request, scratch_bytes)
    }

    fn finish(self: Box<Self>) -> Drafted {
        Drafted {
            heap_bytes: self.heap_bytes(),
            trees: self.builders.into_iter().map(TreeBuilder::finish).collect(),
            states: States::Prompts(self.key),
        }
    }
}

/// Hands `sink` the bare prompts of a request, in the order of their questions.
fn write_bare(
    readers: &FeatureReaders,
    prompter: &Prompter,
    request: &Request,
    allowance: &Allowance,
    sink: &mut dyn FnMut(Row) -> Result<(), PromptError>,
) -> Result<(), PromptError> {
    if matches!(readers, FeatureReaders::Caller) {
        let instructions: Vec<_> = request.questions.iter().map(Question::filled_instructions).collect();
        return prompter.write_bare(&request.state, &instructions, allowance, sink);
    }
    let heads: Vec<_> = readers.heads().iter().flatten().map(|head| &head.expects).collect();
    // Heads that read the state alike share the work of tokenizing it.
    for alike in heads.chunk_by(|a, b| a.states() == b.states()) {
        let state = alike[0].read_state(&request.state)?;
        let instructions: Vec<_> = alike.iter().map(|head| head.instructions()).collect();
        prompter.write_bare(&state, &instructions, allowance, sink)?;
    }
    Ok(())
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
