//! A task is the evaluation of one tree by one model. This module runs tasks in passes.

use candle_core::Result;

use super::Part;
use super::cache::Entry;
use super::reading::{self, States};
use super::reuse::Reuse;
use super::trail::Trail;
use super::walk::{SegmentSpan, Walk};
use crate::memory::JobMemory;
use crate::model::{Forward, Past};
use crate::ops::Pass;
use crate::tree::Tree;

/// The results of a tree's reads.
pub type Logits = Vec<Vec<f32>>;

pub struct Task {
    pub tree: Tree,
    pub memory: JobMemory,
    pub has_begun: bool,
    pub past: Past,
    pub trail: Trail,
    pub logits: Logits,
    /// This is `None` if the task does not use the prefix cache.
    pub reuse: Option<Reuse>,
    walk: Walk,
    /// A bidirectional block that is longer than a pass, and has gone through only some of the layers.
    block: Option<RunningPass>,
}

/// A pass that has begun.
struct RunningPass {
    forward: Forward,
    tokens: usize,
    /// One list for each task.
    spans: Vec<Vec<SegmentSpan>>,
    /// The indices of the tokens whose hidden states are needed, in ascending order.
    needed_tokens: Vec<usize>,
}

impl Task {
    pub fn new(tree: Tree, part: &Part, reuse: Option<Reuse>) -> Self {
        Self {
            memory: part.footprint.job(tree.extent()),
            has_begun: false,
            past: Past::for_one_pass(),
            trail: Trail::default(),
            logits: vec![Vec::new(); tree.result_count],
            reuse,
            walk: Walk::new(&tree),
            block: None,
            tree,
        }
    }

    /// Prepares the task for its first pass. `entry` is that of its cache hit, if it has one.
    pub fn begin(&mut self, entry: Option<&Entry>, spans_passes: bool) -> Result<()> {
        debug_assert_eq!(entry.is_some(), self.cached_tokens() > 0);
        self.has_begun = true;
        if spans_passes {
            self.past = Past::for_many_passes(self.tree.extent().longest_row, self.memory.sliding);
        }
        let Some(reuse) = &self.reuse else { return Ok(()) };
        for &point in &reuse.points {
            self.tree.cut_trunk(point);
        }
        self.past.expect_points(reuse.points.clone());
        if let Some(entry) = entry {
            self.walk = Walk::resuming(&self.tree, reuse.cached_tokens());
            self.past.resume(reuse.cached_tokens(), entry.positions(), entry.point())?;
        }
        Ok(())
    }

    /// Counts the tokens that the cache supplies. The count can change until the task begins.
    pub fn cached_tokens(&self) -> usize {
        self.reuse.as_ref().map_or(0, Reuse::cached_tokens)
    }

    pub fn tokens_left(&self, part: &Part) -> usize {
        let in_block = self.block.as_ref().map_or(0, |block| block.forward.tokens_left(&part.model));
        self.unscheduled_tokens() + in_block
    }

    /// Counts the tokens that no pass has taken yet, and that the cache does not supply.
    pub fn unscheduled_tokens(&self) -> usize {
        if self.has_begun { self.walk.tokens_left() } else { self.walk.tokens_left() - self.cached_tokens() }
    }

    /// Counts the trunk's tokens that have gone through every layer.
    pub fn trunk_progress(&self) -> usize {
        let in_block = self.block.as_ref().map_or(0, |block| block.tokens);
        let computed = self.tree.token_count() - self.walk.tokens_left() - in_block;
        computed.min(self.tree.trunk.tokens().len())
    }

    /// Frees the snapshots that it kept for the prefix cache, and takes no more.
    pub fn stop_saving(&mut self) {
        if let Some(reuse) = &mut self.reuse {
            reuse.points.clear();
        }
        self.past.expect_points(Vec::new());
    }

    /// Tells whether its next tokens are a bidirectional block so long that, as one pass, it would delay
    /// other jobs.
    pub fn is_at_long_block(&self, pass_tokens: usize) -> bool {
        let next = self.walk.next_segment(&self.tree);
        self.block.is_some()
            || next.is_some_and(|next| next.bidirectional && next.token_count() > pass_tokens)
    }

    /// Does about `share` tokens' worth of work on the long block, in slices of `slice_tokens`.
    pub fn advance_long_block(&mut self, part: &Part, share: usize, slice_tokens: usize) -> Result<()> {
        let mut block = match self.block.take() {
            Some(block) => block,
            None => RunningPass::begin(part, &mut [&mut *self], &[share])?,
        };
        let goal = block.forward.tokens_left(&part.model).saturating_sub(share);
        while block.forward.tokens_left(&part.model) > goal {
            block.forward.advance(&part.model, &mut [&mut self.past], slice_tokens)?;
        }
        if block.forward.tokens_left(&part.model) == 0 {
            return block.finish(part, &mut [self]);
        }
        self.block = Some(block);
        part.model.synchronize()
    }
}

/// Runs the next `shares` tokens of `tasks` as one pass.
pub fn run_together(part: &Part, tasks: &mut [&mut Task], shares: &[usize]) -> Result<()> {
    let mut pass = RunningPass::begin(part, tasks, shares)?;
    let mut pasts: Vec<_> = tasks.iter_mut().map(|task| &mut task.past).collect();
    while pass.forward.tokens_left(&part.model) > 0 {
        pass.forward.advance(&part.model, &mut pasts, usize::MAX)?;
    }
    pass.finish(part, tasks)
}

impl RunningPass {
    fn begin(part: &Part, tasks: &mut [&mut Task], shares: &[usize]) -> Result<Self> {
        let mut pass = Pass::default();
        let mut spans = Vec::new();
        let mut needed_tokens = Vec::new();
        for (number, (task, &share)) in tasks.iter_mut().zip(shares).enumerate() {
            let pass_share = task.walk.advance(&task.tree, number, share, &mut pass);
            task.past.expect_forks(pass_share.forks);
            task.past.keep_points(number, &mut pass);
            for span in &pass_share.spans {
                needed_tokens.extend(span.seen(&task.tree).map(|position| span.token(position)));
            }
            spans.push(pass_share.spans);
        }
        let tokens = pass.tokens().len();
        Ok(Self {
            forward: Forward::new(&part.model, pass, needed_tokens.clone())?,
            tokens,
            spans,
            needed_tokens,
        })
    }

    /// Runs the head, and stores the results in the tasks.
    fn finish(self, part: &Part, tasks: &mut [&mut Task]) -> Result<()> {
        let rows = self.forward.hidden_states(&part.model)?;
        let states = States { tokens: &self.needed_tokens, rows: rows.as_ref(), pass_tokens: self.tokens };
        reading::answer(&part.head, tasks, &self.spans, &states)?;
        // Without this wait, a GPU could still be computing when a pass with no results is reported as done.
        part.model.synchronize()
    }
}
