//! A request's rows merged so that no token is computed twice.

use crate::progress;
use crate::row::Row;

/// Segments in depth-first order. Of a segment's children the one with most leaves comes last, and a
/// parent's state is dropped on entering its last child, so at most log₂(leaves) states wait at once.
#[derive(Debug, Default)]
pub struct Tree {
    pub segments: Vec<Segment>,
    pub read_count: usize,
    /// Tokens of all rows, each counted in full.
    pub row_tokens: usize,
    /// The same, but with the prefix common to all rows counted once.
    pub input_tokens: usize,
}

/// Tokens with no branch between them.
#[derive(Debug, Default)]
pub struct Segment {
    pub tokens: Vec<u32>,
    pub position: usize,
    pub parent: Option<usize>,
    pub last_child: Option<usize>,
    /// A block whose tokens all see each other: it is shared, and computed, only whole.
    pub bidirectional: bool,
    pub reads: Vec<NumberedRead>,
}

#[derive(Debug)]
pub struct NumberedRead {
    /// Its place among the request's reads.
    pub number: usize,
    pub position: usize,
    pub labels: Vec<u32>,
}

/// Takes rows one at a time, so that a long state is never held once for each of them.
pub struct TreeBuilder {
    /// The first is an empty root.
    nodes: Vec<Node>,
    common_prefix: Option<Vec<u32>>,
    rows: usize,
    row_tokens: usize,
    read_count: usize,
}

#[derive(Default)]
struct Node {
    segment: Segment,
    children: Vec<usize>,
}

impl Default for TreeBuilder {
    fn default() -> Self {
        Self { nodes: vec![Node::default()], common_prefix: None, rows: 0, row_tokens: 0, read_count: 0 }
    }
}

impl TreeBuilder {
    /// # Panics
    /// If a read or a block's end lies outside the row.
    pub fn insert(&mut self, row: Row) {
        let tokens: Vec<u32> = row.tokens().collect();
        self.rows += 1;
        self.row_tokens += tokens.len();
        let common = self.common_prefix.get_or_insert_with(|| tokens.clone());
        common.truncate(shared_length(common, &tokens));

        let path = if row.block_ends.is_empty() {
            // No read can see what follows the last one.
            self.descend(&tokens[..row.reads.iter().map(|read| read.position + 1).max().unwrap_or(0)])
        } else {
            self.descend_by_blocks(&tokens, &row.block_ends)
        };
        for read in row.reads {
            let holder = path.iter().find(|&&node| read.position < self.nodes[node].segment.end());
            let read = NumberedRead { number: self.read_count, position: read.position, labels: read.labels };
            self.nodes[*holder.expect("a read lies inside its row")].segment.reads.push(read);
            self.read_count += 1;
        }
    }

    pub fn finish(mut self) -> Tree {
        let mut parents_first = vec![0];
        for at in 0..self.nodes.len() {
            parents_first.extend(&self.nodes[parents_first[at]].children);
        }
        let mut leaves = vec![1; self.nodes.len()];
        for &node in parents_first.iter().rev() {
            leaves[node] = self.nodes[node].children.iter().map(|&child| leaves[child]).sum::<usize>().max(1);
            self.nodes[node].children.sort_by_key(|&child| leaves[child]);
        }

        let mut segments: Vec<Segment> = Vec::new();
        let mut pending: Vec<_> = self.nodes[0].children.iter().rev().map(|&node| (node, None)).collect();
        while let Some((node, parent)) = pending.pop() {
            let (Node { segment, children }, index) = (std::mem::take(&mut self.nodes[node]), segments.len());
            parent.inspect(|&parent: &usize| segments[parent].last_child = Some(index));
            segments.push(Segment { parent, ..segment });
            pending.extend(children.into_iter().rev().map(|child| (child, Some(index))));
        }
        let repeated = self.common_prefix.map_or(0, |common| common.len() * (self.rows - 1));
        Tree {
            segments,
            read_count: self.read_count,
            row_tokens: self.row_tokens,
            input_tokens: self.row_tokens - repeated,
        }
    }

    /// Gives the nodes that spell `tokens`, splitting and adding as needed.
    fn descend(&mut self, mut tokens: &[u32]) -> Vec<usize> {
        let (mut path, mut node) = (Vec::new(), 0);
        while let Some(&first) = tokens.first() {
            let child = self.child(node, |segment| !segment.bidirectional && segment.tokens[0] == first);
            node = child.unwrap_or_else(|| self.add_child(node, tokens, false));
            let shared = shared_length(&self.nodes[node].segment.tokens, tokens);
            self.split(node, shared);
            tokens = &tokens[shared..];
            path.push(node);
        }
        path
    }

    fn descend_by_blocks(&mut self, tokens: &[u32], ends: &[usize]) -> Vec<usize> {
        let (mut path, mut node, mut start) = (Vec::new(), 0, 0);
        for &end in ends {
            let block = &tokens[std::mem::replace(&mut start, end)..end];
            if !block.is_empty() {
                let child = self.child(node, |segment| segment.bidirectional && segment.tokens == block);
                node = child.unwrap_or_else(|| self.add_child(node, block, true));
                path.push(node);
            }
        }
        path
    }

    fn child(&self, parent: usize, matches: impl Fn(&Segment) -> bool) -> Option<usize> {
        self.nodes[parent].children.iter().copied().find(|&child| matches(&self.nodes[child].segment))
    }

    fn add_child(&mut self, parent: usize, tokens: &[u32], bidirectional: bool) -> usize {
        let (position, index) = (self.nodes[parent].segment.end(), self.nodes.len());
        let segment = Segment { tokens: tokens.to_vec(), position, bidirectional, ..Segment::default() };
        self.nodes.push(Node { segment, children: Vec::new() });
        self.nodes[parent].children.push(index);
        index
    }

    /// Moves all but the first `length` tokens of a node into a new only child.
    fn split(&mut self, node: usize, length: usize) {
        let index = self.nodes.len();
        let Node { segment, children } = &mut self.nodes[node];
        if length < segment.tokens.len() {
            let position = segment.position + length;
            let reads = segment.reads.extract_if(.., |read| read.position >= position).collect();
            let segment =
                Segment { tokens: segment.tokens.split_off(length), position, reads, ..Segment::default() };
            let children = std::mem::replace(children, vec![index]);
            self.nodes.push(Node { segment, children });
        }
    }
}

impl Tree {
    /// As large as the limits allow: rows of `length` tokens that share a long start and then fork evenly,
    /// which keeps most states waiting.
    pub fn largest(length: usize, rows: usize, bidirectional: bool) -> Self {
        // Enough of its own in each row for passes to end among the forks.
        const TAIL: usize = 24;
        let (mut tree, shared) = (TreeBuilder::default(), length.saturating_sub(TAIL));
        let block_ends = if bidirectional { vec![shared, length] } else { Vec::new() };
        for number in 0..rows {
            let mut tokens = vec![0; shared];
            tokens.extend((0..length - shared).map(|bit| (number >> bit) as u32 & 1));
            tree.insert(Row { block_ends: block_ends.clone(), ..Row::read_at_end(Default::default(), tokens, vec![0, 1]) });
            progress::beat();
        }
        tree.finish()
    }

    pub fn tokens(&self) -> usize {
        self.segments.iter().map(|segment| segment.tokens.len()).sum()
    }

    pub fn longest_row(&self) -> usize {
        self.segments.iter().map(Segment::end).max().unwrap_or(0)
    }

    pub fn largest_block(&self) -> usize {
        let blocks = self.segments.iter().filter(|segment| segment.bidirectional);
        blocks.map(|segment| segment.tokens.len()).max().unwrap_or(0)
    }

    pub fn leaves(&self) -> usize {
        self.segments.iter().filter(|segment| segment.last_child.is_none()).count()
    }
}

impl Segment {
    pub fn end(&self) -> usize {
        self.position + self.tokens.len()
    }
}

fn shared_length(left: &[u32], right: &[u32]) -> usize {
    left.iter().zip(right).take_while(|(left, right)| left == right).count()
}
