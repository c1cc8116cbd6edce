//! A depth-first cursor over a tree, which hands out the tree's tokens one pass at a time.

use std::ops::Range;

use crate::ops::{Later, Origin, Pass};
use crate::row::overlap;
use crate::tree::{Segment, Tree};

#[derive(Debug)]
pub struct Walk {
    /// The first segment with tokens left, and how many of its tokens are done.
    segment: usize,
    offset: usize,
    tokens_left: usize,
}

/// What one job added to a pass, apart from the tokens themselves.
pub struct PassShare {
    pub spans: Vec<SegmentSpan>,
    /// The positions at which later passes resume.
    pub forks: Vec<usize>,
}

/// The positions of one segment that are in a pass.
#[derive(Clone, Debug)]
pub struct SegmentSpan {
    pub segment: usize,
    pub positions: Range<usize>,
    /// The index in the pass of its first token.
    first_token: usize,
}

impl SegmentSpan {
    /// Gives those of its positions whose hidden states a read needs, in ascending order.
    pub fn seen(&self, tree: &Tree) -> impl Iterator<Item = usize> {
        tree.segments[self.segment].seen.iter().flat_map(|seen| overlap(seen, &self.positions))
    }

    /// Gives the index in the pass of the token at `position`.
    pub fn token(&self, position: usize) -> usize {
        self.first_token + position - self.positions.start
    }
}

impl Walk {
    pub fn new(tree: &Tree) -> Self {
        Self { segment: 0, offset: 0, tokens_left: tree.token_count() }
    }

    /// Starts at `position` of the trunk, and takes all earlier tokens as computed.
    pub fn resuming(tree: &Tree, position: usize) -> Self {
        debug_assert!(position <= tree.trunk.tokens().len());
        let segment = tree.segments.iter().take_while(|segment| segment.end() <= position).count();
        let offset = position - tree.segments[segment].position;
        Self { segment, offset, tokens_left: tree.token_count() - position }
    }

    pub fn tokens_left(&self) -> usize {
        self.tokens_left
    }

    pub fn next_segment<'a>(&self, tree: &'a Tree) -> Option<&'a Segment> {
        tree.segments.get(self.segment)
    }

    /// Adds the next `room` tokens to the pass. A bidirectional block cannot be cut, so it waits for the next
    /// pass, unless it comes first and then is taken whole.
    pub fn advance(&mut self, tree: &Tree, job: usize, mut room: usize, pass: &mut Pass) -> PassShare {
        debug_assert!(room > 0 && self.tokens_left > 0);
        // Each segment adds one piece to the pass, in order, so a piece's index follows from its segment's.
        let first_segment = self.segment;
        let first_piece = pass.pieces().len();
        let piece_of =
            |segment: usize| segment.checked_sub(first_segment).map(|distance| first_piece + distance);
        let mut spans = Vec::new();
        while room > 0
            && let Some(segment) = self.next_segment(tree)
        {
            let left = segment.token_count() - self.offset;
            if segment.bidirectional && left > room && self.segment != first_segment {
                break;
            }
            let count = if segment.bidirectional { left } else { left.min(room) };
            let position = segment.position + self.offset;
            let first_token = pass.tokens().len();
            spans.push(SegmentSpan {
                segment: self.segment,
                positions: position..position + count,
                first_token,
            });
            let origin =
                segment.parent.and_then(piece_of).map_or(Origin::Root { job, position }, Origin::After);
            pass.push(origin, segment.tokens(self.offset..self.offset + count), segment.bidirectional);

            room = room.saturating_sub(count);
            self.tokens_left -= count;
            self.offset += count;
            if count == left {
                self.segment += 1;
                self.offset = 0;
            }
        }

        let mut forks = Vec::new();
        for (segment, fork) in self.open_path(tree) {
            forks.extend(fork);
            if let Some(piece) = piece_of(segment) {
                pass.keep(piece, if fork.is_some() { Later::Resume } else { Later::Attend });
            }
        }
        PassShare { spans, forks }
    }

    /// Gives the computed segments on the path to the next token, which are the only ones that later passes
    /// need. Each comes with the position at which a later pass resumes it, if one does.
    fn open_path(&self, tree: &Tree) -> Vec<(usize, Option<usize>)> {
        let mut path = Vec::new();
        let Some(next) = self.next_segment(tree) else { return path };
        let mut first_untouched = self.segment;
        if self.offset > 0 {
            path.push((self.segment, Some(next.position + self.offset)));
            first_untouched += 1;
        }
        for index in std::iter::successors(next.parent, |&index| tree.segments[index].parent) {
            let ancestor = &tree.segments[index];
            let has_children_left = ancestor.last_child >= Some(first_untouched);
            path.push((index, has_children_left.then(|| ancestor.end())));
        }
        path
    }
}
