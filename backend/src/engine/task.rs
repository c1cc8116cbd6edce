//! One tree on its way through one model, and the passes that carry such tasks.

use candle_core::Result;

use super::Part;
use super::cache::Entry;
use super::reading::{self, States};
use super::reuse::Reuse;
use super::trail::Trail;
use super::walk::{Visit, Walk};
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
    /// `None` if it has nothing to do with the prefix cache.
    pub reuse: Option<Reuse>,
    walk: Walk,
    /// A block that is longer than a pass, part of the way through the layers.
    block: Option<Underway>,
}

/// A pass that has begun.
struct Underway {
    forward: Forward,
    tokens: usize,
    /// By task.
    visits: Vec<Vec<Visit>>,
    /// The tokens that reads see, in rising order.
    wanted: Vec<usize>,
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

    /// Call before its first pass, with the entry of its hit if it has one.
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

    /// Until it has begun, this changes with the cache.
    pub fn cached_tokens(&self) -> usize {
        self.reuse.as_ref().map_or(0, Reuse::cached_tokens)
    }

    pub fn tokens_left(&self, part: &Part) -> usize {
        let in_block = self.block.as_ref().map_or(0, |block| block.forward.tokens_left(&part.model));
        self.unwalked_tokens() + in_block
    }

    /// The tokens that no pass has taken yet, and that the cache does not supply.
    pub fn unwalked_tokens(&self) -> usize {
        if self.has_begun { self.walk.tokens_left() } else { self.walk.tokens_left() - self.cached_tokens() }
    }

    /// How many of the trunk's tokens its past holds in every layer.
    pub fn trunk_progress(&self) -> usize {
        let in_block = self.block.as_ref().map_or(0, |block| block.tokens);
        let computed = self.tree.token_count() - self.walk.tokens_left() - in_block;
        computed.min(self.tree.trunk.tokens().len())
    }

    /// Lets go of what it kept for the prefix cache, and keeps no more.
    pub fn stop_saving(&mut self) {
        if let Some(reuse) = &mut self.reuse {
            reuse.points.clear();
        }
        self.past.expect_points(Vec::new());
    }

    /// Whether its next tokens are a block that would hold everyone up as one pass.
    pub fn is_at_long_block(&self, pass_tokens: usize) -> bool {
        let next = self.walk.next_segment(&self.tree);
        self.block.is_some()
            || next.is_some_and(|next| next.bidirectional && next.token_count() > pass_tokens)
    }

    /// Does about `share` tokens' worth of work on the long block, in slices of `slice_tokens`.
    pub fn advance_long_block(&mut self, part: &Part, share: usize, slice_tokens: usize) -> Result<()> {
        let mut block = match self.block.take() {
            Some(block) => block,
            None => Underway::begin(part, &mut [&mut *self], &[share])?,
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
    let mut pass = Underway::begin(part, tasks, shares)?;
    let mut pasts: Vec<_> = tasks.iter_mut().map(|task| &mut task.past).collect();
    while pass.forward.tokens_left(&part.model) > 0 {
        pass.forward.advance(&part.model, &mut pasts, usize::MAX)?;
    }
    pass.finish(part, tasks)
}

impl Underway {
    fn begin(part: &Part, tasks: &mut [&mut Task], shares: &[usize]) -> Result<Self> {
        let mut pass = Pass::default();
        let mut visits = Vec::new();
        let mut wanted = Vec::new();
        for (number, (task, &share)) in tasks.iter_mut().zip(shares).enumerate() {
            let stride = task.walk.advance(&task.tree, number, share, &mut pass);
            task.past.expect_forks(stride.forks);
            task.past.keep_points(number, &mut pass);
            for visit in &stride.visits {
                wanted.extend(visit.seen(&task.tree).map(|position| visit.token(position)));
            }
            visits.push(stride.visits);
        }
        let tokens = pass.tokens().len();
        Ok(Self { forward: Forward::new(&part.model, pass, wanted.clone())?, tokens, visits, wanted })
    }

    /// Gives each read of the pass its results.
    fn finish(self, part: &Part, tasks: &mut [&mut Task]) -> Result<()> {
        let rows = self.forward.hidden_states(&part.model)?;
        let states = States { tokens: &self.wanted, rows: rows.as_ref(), pass_tokens: self.tokens };
        reading::answer(&part.head, tasks, &self.visits, &states)?;
        // With nothing to fetch, a device would go on computing behind a report that the pass is over.
        part.model.synchronize()
    }
}
