//! One job's way through its tree, a pass at a time.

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

/// What one job has in a pass, besides its pieces.
pub struct Stride {
    pub visits: Vec<Visit>,
    /// The positions at which later passes resume.
    pub forks: Vec<usize>,
}

/// The positions of one segment that are in a pass.
#[derive(Clone, Debug)]
pub struct Visit {
    pub segment: usize,
    pub positions: Range<usize>,
    /// The place of its first token in the pass.
    first_token: usize,
}

impl Visit {
    /// Those of its positions that reads see, in rising order.
    pub fn seen(&self, tree: &Tree) -> impl Iterator<Item = usize> {
        tree.segments[self.segment].seen.iter().flat_map(|seen| overlap(seen, &self.positions))
    }

    /// The place in the pass of the token at one of its positions.
    pub fn token(&self, position: usize) -> usize {
        self.first_token + position - self.positions.start
    }
}

impl Walk {
    pub fn new(tree: &Tree) -> Self {
        Self { segment: 0, offset: 0, tokens_left: tree.token_count() }
    }

    /// Begins at `position` of the trunk, with all before that taken as computed.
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
    pub fn advance(&mut self, tree: &Tree, job: usize, mut room: usize, pass: &mut Pass) -> Stride {
        debug_assert!(room > 0 && self.tokens_left > 0);
        // Segments are taken in order, so the piece of each is at a fixed distance.
        let first_segment = self.segment;
        let first_piece = pass.pieces().len();
        let piece_of =
            |segment: usize| segment.checked_sub(first_segment).map(|distance| first_piece + distance);
        let mut visits = Vec::new();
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
            visits.push(Visit { segment: self.segment, positions: position..position + count, first_token });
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
        Stride { visits, forks }
    }

    /// All that is left hangs from the path to the next token. Gives that path's segments, as far as they are
    /// computed, each with the position at which a later pass resumes it, if one does.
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
