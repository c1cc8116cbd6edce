//! Takes requests through layouts and engines, and puts an ensemble's parts back together.

use std::collections::HashMap;

use gavel_protocol::link::{JobResult, PassReport};
use gavel_protocol::{Distribution, Error, Outcome, Request};

use crate::device::Device;
use crate::engine::{Engine, Tree, TreeBuilder};
use crate::layout::{self, Allowance, PromptError, Prompter as Reader, Readout};
use crate::progress;

pub struct Service {
    device: Device,
    members: Vec<Member>,
    max_rows: usize,
    jobs: HashMap<u64, Job>,
    /// The member that had the last pass.
    turn: usize,
}

/// One checkpoint, ready to run.
pub struct Member {
    pub reader: Reader,
    pub engine: Engine,
    pub max_tokens: usize,
}

#[derive(Default)]
struct Job {
    /// By member, as are the answers.
    readouts: Vec<Readout>,
    answers: Vec<Option<Vec<Distribution>>>,
    input_tokens: usize,
    row_tokens: usize,
    tree_tokens: usize,
}

impl Service {
    pub fn new(device: Device, members: Vec<Member>, max_rows: usize) -> Self {
        Self { device, members, max_rows, jobs: HashMap::new(), turn: 0 }
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn is_idle(&self) -> bool {
        self.jobs.is_empty()
    }

    /// Checks every limit before any of the request is computed.
    pub fn submit(&mut self, id: u64, request: &Request) -> Result<(), Error> {
        let rows =
            self.members.iter().map(|member| member.reader.count_rows(request)).sum::<Result<usize, _>>()?;
        if rows > self.max_rows {
            return Err(Error::too_long(format!(
                "the request expands to {rows} prompts, over the limit of {}; send fewer questions, levels or \
                 orderings, or raise --max-rows",
                self.max_rows
            )));
        }
        self.enqueue(id, request, true)
    }

    /// Whether the job was still running.
    pub fn cancel(&mut self, id: u64) -> bool {
        self.members.iter_mut().for_each(|member| member.engine.cancel(id));
        self.jobs.remove(&id).is_some()
    }

    /// Runs one pass of the next member that has work, and gives the jobs that it completed.
    pub fn step(&mut self) -> candle_core::Result<(PassReport, Vec<(u64, JobResult)>)> {
        let count = self.members.len();
        let busy = (1..=count)
            .map(|ahead| (self.turn + ahead) % count)
            .find(|&next| !self.members[next].engine.is_idle());
        self.turn = busy.unwrap_or(self.turn);
        let step = self.members[self.turn].engine.step()?;
        let mut results = Vec::new();
        for (id, logits) in step.finished {
            let Some(job) = self.jobs.get_mut(&id) else { continue };
            job.answers[self.turn] = Some(job.readouts[self.turn].distributions(&logits));
            if job.answers.iter().all(Option::is_some) {
                results.extend(self.jobs.remove(&id).map(|job| (id, job.into_result())));
            }
        }
        Ok((PassReport { tokens: step.tokens, jobs: step.jobs, memory: self.device.memory() }, results))
    }

    /// Answers a request on an idle service, whatever the operator's limits are.
    pub fn answer_alone(&mut self, request: &Request) -> anyhow::Result<Outcome> {
        self.enqueue(0, request, false)?;
        loop {
            if let Some((_, JobResult::Answered { outcome, .. })) = self.step()?.1.pop() {
                return Ok(outcome);
            }
        }
    }

    fn enqueue(&mut self, id: u64, request: &Request, limited: bool) -> Result<(), Error> {
        let plans =
            self.members.iter().map(|member| member.plan(request, limited)).collect::<Result<Vec<_>, _>>()?;
        let mut job = Job::default();
        for (member, (tree, readout)) in self.members.iter_mut().zip(plans) {
            job.readouts.push(readout);
            job.answers.push(None);
            job.input_tokens += tree.input_tokens;
            job.row_tokens += tree.row_tokens;
            job.tree_tokens += tree.tokens();
            member.engine.submit(id, tree);
        }
        self.jobs.insert(id, job);
        Ok(())
    }
}

impl Member {
    fn plan(&self, request: &Request, limited: bool) -> Result<(Tree, Readout), Error> {
        let mut tree = TreeBuilder::default();
        let readout = self.reader.write(request, &Allowance { bytes: u64::MAX, max_tokens: self.max_tokens }, &mut |row| {
            progress::beat();
            let (count, limit) = (row.token_count(), self.max_tokens);
            if limited && count > limit {
                return Err(Error::too_long(format!(
                    "a prompt of this request has {count} tokens, over the maximum context length of {limit}; \
                     shorten the state or the question, or raise --max-tokens"
                )).into());
            }
            // Checked here, because in a pass it would end the backend.
            if !self.engine.model().covers(&row.tokens().collect::<Vec<_>>(), row.reads.iter().flat_map(|read| &read.labels)) {
                return Err(Error::invalid("the checkpoint's tokenizer gave a token that its model does not have").into());
            }
            tree.insert(row);
            Ok(())
        }).map_err(|error| match error { PromptError::Refused(error) => error, other => Error::internal(other.to_string()) })?;
        Ok((tree.finish(), readout))
    }
}

impl Job {
    fn into_result(self) -> JobResult {
        let distributions = layout::average(self.answers.into_iter().flatten().collect());
        JobResult::Answered {
            outcome: Outcome { distributions, input_tokens: self.input_tokens },
            computed_tokens: self.tree_tokens,
            saved_tokens: self.row_tokens - self.tree_tokens,
        }
    }
}
