//! Merges a request's rows into a prefix tree, so that no token is computed twice.

mod builder;
mod tally;
mod trunk;

use std::ops::Range;
use std::sync::Arc;

pub use builder::TreeBuilder;
pub use tally::{Tally, Usage};
pub use trunk::Trunk;

use crate::row::{Read, Row};

/// A prefix tree, held as its segments in depth-first order.
///
/// Among a segment's children, the one with the most leaves comes last. The model's state at a parent's end
/// is dropped when its last child begins, so at most log₂(leaves) + 1 such states are held at once.
#[derive(Debug, Default)]
pub struct Tree {
    pub segments: Vec<Segment>,
    pub trunk: Trunk,
    pub result_count: usize,
    /// The sum of the rows' lengths, before merging.
    pub row_tokens: usize,
    /// An upper bound on the memory of this tree and of its reads' logits.
    pub heap_bytes: u64,
}

/// A run of tokens with no branch inside it.
#[derive(Debug, Default)]
pub struct Segment {
    /// Blocks that begin alike and end differently cannot be merged, so they share their opening's memory.
    /// Every other segment has an empty opening.
    opening: Arc<[u32]>,
    own: Vec<u32>,
    /// The position of its first token in its rows.
    pub position: usize,
    pub parent: Option<usize>,
    pub last_child: Option<usize>,
    /// Whether it is a block whose tokens all attend to each other. A block can only be shared or computed
    /// whole.
    pub bidirectional: bool,
    pub reads: Vec<NumberedRead>,
    /// Its positions whose hidden states a read needs, here or in a descendant. The ranges ascend.
    pub seen: Vec<Range<usize>>,
}

#[derive(Debug)]
pub struct NumberedRead {
    /// The index of its first result among the tree's results.
    pub number: usize,
    pub read: Read,
}

/// The dimensions of a tree that decide how much memory it takes to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub longest_row: usize,
    pub leaves: usize,
    /// The most tokens in one bidirectional block, or 0.
    pub largest_block: usize,
}

impl Extent {
    /// Makes the rows that take the most memory at this extent. They share a long prefix and then fork
    /// evenly, which keeps the most branches waiting.
    pub fn largest_rows(self) -> impl Iterator<Item = Row> {
        // Each row has enough tokens of its own for passes to end among the forks.
        const OWN_TOKENS: usize = 24;
        let shared = self.longest_row.saturating_sub(OWN_TOKENS);
        let prefix: Arc<[u32]> = vec![0; shared].into();
        let block_ends = if self.largest_block > 0 { vec![shared, self.longest_row] } else { Vec::new() };
        (0..self.leaves).map(move |number| {
            let bits = (0..self.longest_row - shared).map(|bit| (number >> bit) as u32 & 1);
            let row = Row::read_at_end(prefix.clone(), bits.collect(), vec![0, 1]);
            Row { block_ends: block_ends.clone(), ..row }
        })
    }
}

impl FromIterator<Row> for Tree {
    fn from_iter<I: IntoIterator<Item = Row>>(rows: I) -> Self {
        let mut builder = TreeBuilder::default();
        for row in rows {
            builder.insert(row);
        }
        builder.finish()
    }
}

impl Tree {
    /// Gives the tokens at these positions of the rows that go through `segment`.
    pub fn tokens(&self, segment: usize, positions: Range<usize>) -> Vec<u32> {
        let path = std::iter::successors(Some(segment), |&index| self.segments[index].parent);
        let path: Vec<_> = path.map(|index| &self.segments[index]).collect();
        let tokens = path.into_iter().rev().flat_map(|segment| segment.tokens(0..segment.token_count()));
        tokens.skip(positions.start).take(positions.len()).collect()
    }

    pub fn token_count(&self) -> usize {
        self.segments.iter().map(Segment::token_count).sum()
    }

    pub fn extent(&self) -> Extent {
        let blocks = self.segments.iter().filter(|segment| segment.bidirectional);
        Extent {
            longest_row: self.segments.iter().map(Segment::end).max().unwrap_or(0),
            leaves: self.segments.iter().filter(|segment| segment.last_child.is_none()).count(),
            largest_block: blocks.map(Segment::token_count).max().unwrap_or(0),
        }
    }
}

impl Segment {
    pub fn token_count(&self) -> usize {
        self.opening.len() + self.own.len()
    }

    pub fn end(&self) -> usize {
        self.position + self.token_count()
    }

    /// Gives some of its tokens. `offsets` count from the segment's first token.
    pub fn tokens(&self, offsets: Range<usize>) -> impl Iterator<Item = u32> {
        self.opening.iter().chain(&self.own).copied().skip(offsets.start).take(offsets.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_tree_reaches_both_limits() {
        for (longest_row, leaves, largest_block) in [(1000, 100, 0), (1000, 100, 976), (8, 3, 0), (8, 3, 8)] {
            let extent = Extent { longest_row, leaves, largest_block };
            assert_eq!(Tree::from_iter(extent.largest_rows()).extent(), extent);
        }
    }

    #[test]
    fn usage_counts_the_common_prefix_once_wherever_the_rows_divide_it() {
        for divide in 0..=3 {
            let row =
                |tokens: &[u32]| Row::read_at_end(tokens[..divide].into(), tokens[divide..].into(), vec![0]);
            let rows = [row(&[1, 2, 3, 4]), row(&[1, 2, 3, 5]), row(&[1, 2, 6])];
            let mut tally = Tally::default();
            for row in &rows {
                tally.add(row);
            }
            assert_eq!(tally.input_tokens(Usage::CommonStartOnce), 7);
            assert_eq!(tally.input_tokens(Usage::PrefixOnce), 11 - 2 * divide.min(2));
            let tree = Tree::from_iter(rows);
            assert_eq!((tree.row_tokens, tree.token_count()), (11, 6));
        }
    }

    #[test]
    fn a_state_block_is_computed_once() {
        let prefix: Arc<[u32]> = [1, 2, 3, 4].into();
        let row =
            |last| Row { block_ends: vec![3, 5], ..Row::read_at_end(prefix.clone(), vec![last], vec![0]) };
        assert_eq!(Tree::from_iter([row(5), row(6)]).token_count(), 3 + 2 + 2);
    }

    #[test]
    fn blocks_that_begin_with_one_state_hold_it_once() {
        let prefix: Arc<[u32]> = vec![7; 30_000].into();
        let row =
            |last| Row { block_ends: vec![30_001], ..Row::read_at_end(prefix.clone(), vec![last], vec![0]) };
        let tree = Tree::from_iter((0..100).map(row));
        assert_eq!(tree.token_count(), 100 * 30_001);
        assert!(tree.heap_bytes < 3 * 4 * 30_000, "{}", tree.heap_bytes);
    }
}
