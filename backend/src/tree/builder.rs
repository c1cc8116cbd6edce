//! Builds a radix tree, one row at a time. Rows that share one allocation of their prefix skip comparing it.

use std::ops::Range;
use std::sync::Arc;

use super::{NumberedRead, Segment, Tally, Tree, Trunk};
use crate::row::{Row, Target, merged, overlap, shared_length};

const ROOT: usize = 0;
const TOKEN_BYTES: u64 = size_of::<u32>() as u64;
/// The memory of a node, of the spare capacity in its lists, and of the segment that it becomes.
const NODE_BYTES: u64 = 4 * size_of::<Node>() as u64;
/// The memory of a result, of its field if it has one, and of its read's entry in a segment.
const RESULT_BYTES: u64 = 480;
/// The memory of a label and its logit.
const LABEL_BYTES: u64 = 8;
/// The memory of a form's option, of its logit, and of its range in a segment's `seen`.
const OPTION_BYTES: u64 = 96;

pub struct TreeBuilder {
    /// The root has no tokens. A segment's `parent` indexes this list, until `finish` renumbers the segments.
    nodes: Vec<Node>,
    latest_prefix: Arc<[u32]>,
    /// The node that ends where the latest prefix does, once a causal row has gone that way.
    latest_prefix_end: Option<usize>,
    tally: Tally,
    result_count: usize,
    heap_bytes: u64,
}

#[derive(Default)]
struct Node {
    segment: Segment,
    children: Vec<usize>,
}

impl Default for TreeBuilder {
    fn default() -> Self {
        Self {
            nodes: vec![Node::default()],
            latest_prefix: Arc::default(),
            latest_prefix_end: None,
            tally: Tally::default(),
            result_count: 0,
            heap_bytes: 0,
        }
    }
}

impl TreeBuilder {
    /// # Panics
    /// If a read or a block's end lies outside the row.
    pub fn insert(&mut self, row: Row) {
        self.tally.add(&row);
        if !Arc::ptr_eq(&self.latest_prefix, &row.prefix) {
            self.latest_prefix = row.prefix.clone();
            self.latest_prefix_end = None;
            self.heap_bytes += TOKEN_BYTES * row.prefix.len() as u64;
        }
        let leaf = if row.block_ends.is_empty() { self.add_causal(&row) } else { self.add_blocks(&row) };
        for read in row.reads {
            assert!(read.position < self.nodes[leaf].segment.end(), "a read lies inside its row");
            let mut holder = leaf;
            while read.position < self.nodes[holder].segment.position {
                holder = self.parent_of(holder);
            }
            let logit_counts = read.logit_counts();
            let logit_bytes = if matches!(read.target, Target::Form(_)) { OPTION_BYTES } else { LABEL_BYTES };
            self.heap_bytes +=
                logit_counts.iter().map(|&count| RESULT_BYTES + logit_bytes * count as u64).sum::<u64>();
            self.nodes[holder].segment.reads.push(NumberedRead { number: self.result_count, read });
            self.result_count += logit_counts.len();
        }
    }

    /// See [`Tree::heap_bytes`].
    pub fn heap_bytes(&self) -> u64 {
        self.heap_bytes
    }

    pub fn finish(mut self) -> Tree {
        self.sort_children_by_leaf_count();
        let mut segments: Vec<Segment> = Vec::with_capacity(self.nodes.len());
        let mut pending: Vec<(usize, Option<usize>)> =
            self.nodes[ROOT].children.iter().rev().map(|&node| (node, None)).collect();
        while let Some((node, parent)) = pending.pop() {
            let Node { segment, children } = std::mem::take(&mut self.nodes[node]);
            let index = segments.len();
            if let Some(parent) = parent {
                segments[parent].last_child = Some(index);
            }
            segments.push(Segment { parent, ..segment });
            pending.extend(children.into_iter().rev().map(|child| (child, Some(index))));
        }
        mark_what_is_seen(&mut segments);
        Tree {
            row_tokens: self.tally.row_tokens,
            trunk: Trunk::of(&segments, self.tally.first_row.unwrap_or_default()),
            segments,
            result_count: self.result_count,
            heap_bytes: self.heap_bytes,
        }
    }

    /// Adds a causal row up to its last read, since no read can see a later token. It gives the node that
    /// ends there.
    fn add_causal(&mut self, row: &Row) -> usize {
        let end = row.reads.iter().map(|read| read.position + 1).max().unwrap_or(0);
        let Some(suffix_length) = end.checked_sub(row.prefix.len()) else {
            return self.descend(ROOT, &row.prefix[..end]);
        };
        let prefix_end = match self.latest_prefix_end {
            Some(node) => node,
            None => self.descend(ROOT, &row.prefix),
        };
        self.latest_prefix_end = Some(prefix_end);
        self.descend(prefix_end, &row.suffix[..suffix_length])
    }

    /// Follows `tokens` down from `node`, splitting and adding nodes as needed. It gives the node that ends
    /// with them.
    fn descend(&mut self, mut node: usize, mut tokens: &[u32]) -> usize {
        while let Some(&first) = tokens.first() {
            let Some(child) = self.child(node, |segment| !segment.bidirectional && segment.own[0] == first)
            else {
                return self.add_child(node, Segment { own: tokens.to_vec(), ..Segment::default() });
            };
            let shared = shared_length(&self.nodes[child].segment.own, tokens);
            node = self.split(child, shared);
            tokens = &tokens[shared..];
        }
        node
    }

    /// Adds a bidirectional row, and gives the node of its last block.
    fn add_blocks(&mut self, row: &Row) -> usize {
        assert_eq!(row.block_ends.last(), Some(&row.token_count()), "blocks end with their row");
        let mut node = ROOT;
        let mut start = 0;
        for &end in &row.block_ends {
            if end > start {
                let block = block_of(row, start..end);
                let is_same = |other: &Segment| {
                    other.bidirectional && other.own == block.own && other.opening == block.opening
                };
                node = match self.child(node, is_same) {
                    Some(child) => child,
                    None => self.add_child(node, block),
                };
            }
            start = end;
        }
        node
    }

    fn child(&self, parent: usize, matches: impl Fn(&Segment) -> bool) -> Option<usize> {
        self.nodes[parent].children.iter().copied().find(|&child| matches(&self.nodes[child].segment))
    }

    fn parent_of(&self, node: usize) -> usize {
        self.nodes[node].segment.parent.expect("only the root has no parent")
    }

    fn add_child(&mut self, parent: usize, segment: Segment) -> usize {
        let index = self.nodes.len();
        let position = self.nodes[parent].segment.end();
        self.heap_bytes += NODE_BYTES + TOKEN_BYTES * segment.own.len() as u64;
        self.nodes.push(Node {
            segment: Segment { position, parent: Some(parent), ..segment },
            children: Vec::new(),
        });
        self.nodes[parent].children.push(index);
        index
    }

    /// Splits `node` after `length` tokens, and gives the first part. That part is the new node, so that
    /// every existing index still names a node that ends where it did.
    fn split(&mut self, node: usize, length: usize) -> usize {
        if length == self.nodes[node].segment.own.len() {
            return node;
        }
        let parent = self.parent_of(node);
        let upper = self.nodes.len();
        let lower = &mut self.nodes[node].segment;
        let position = lower.position;
        let own = lower.own.drain(..length).collect();
        let reads =
            lower.reads.extract_if(.., |numbered| numbered.read.position < position + length).collect();
        lower.own.shrink_to_fit();
        lower.position += length;
        lower.parent = Some(upper);

        let segment = Segment { own, position, parent: Some(parent), reads, ..Segment::default() };
        self.nodes.push(Node { segment, children: vec![node] });
        self.heap_bytes += NODE_BYTES;
        let place = self.nodes[parent].children.iter_mut().find(|child| **child == node);
        *place.expect("a node is among its parent's children") = upper;
        upper
    }

    fn sort_children_by_leaf_count(&mut self) {
        let mut parents_first = vec![ROOT];
        for at in 0..self.nodes.len() {
            parents_first.extend(&self.nodes[parents_first[at]].children);
        }
        let mut leaves = vec![1; self.nodes.len()];
        for &node in parents_first.iter().rev() {
            leaves[node] = self.nodes[node].children.iter().map(|&child| leaves[child]).sum::<usize>().max(1);
            self.nodes[node].children.sort_by_key(|&child| leaves[child]);
        }
    }
}

/// Fills in each segment's `seen`. It goes from the leaves up, and hands each parent the positions that lie
/// before its child.
fn mark_what_is_seen(segments: &mut [Segment]) {
    for index in (0..segments.len()).rev() {
        let segment = &mut segments[index];
        let mut seen = std::mem::take(&mut segment.seen);
        seen.extend(segment.reads.iter().flat_map(|numbered| numbered.read.seen()));
        let seen = merged(seen);
        let within = |positions: Range<usize>| {
            seen.iter().map(move |seen| overlap(seen, &positions)).filter(|part| !part.is_empty())
        };
        let (position, parent) = (segment.position, segment.parent);
        segment.seen = within(position..segment.end()).collect();
        if let Some(parent) = parent {
            segments[parent].seen.extend(within(0..position));
        }
    }
}

fn block_of(row: &Row, positions: Range<usize>) -> Segment {
    let holds_prefix = positions.start == 0 && positions.end >= row.prefix.len();
    let opening = if holds_prefix { row.prefix.clone() } else { Arc::default() };
    let own = row.tokens().take(positions.end).skip(positions.start + opening.len()).collect();
    Segment { opening, own, bidirectional: true, ..Segment::default() }
}
