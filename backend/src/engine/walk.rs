//! One job's way through its tree, a pass at a time.

use super::tree::Tree;
use crate::model::Probe;
use crate::ops::{Pass, Piece};

#[derive(Debug)]
pub struct Walk {
    /// The first segment with tokens left, and how many of its tokens are done.
    segment: usize,
    offset: usize,
    pub remaining: usize,
}

/// What one job has in a pass, besides its pieces.
pub struct Share<'a> {
    /// Each with its read's number.
    pub probes: Vec<(usize, Probe<'a>)>,
    /// The positions at which later passes resume.
    pub resume_at: Vec<usize>,
}

impl Walk {
    pub fn new(tree: &Tree) -> Self {
        Self { segment: 0, offset: 0, remaining: tree.tokens() }
    }

    /// Adds the next `budget` tokens to the pass. A bidirectional block cannot be cut, so it waits for the
    /// next pass, unless it comes first and then is taken whole.
    pub fn advance<'a>(
        &mut self,
        tree: &'a Tree,
        job: usize,
        mut budget: usize,
        pass: &mut Pass,
    ) -> Share<'a> {
        // Segments are taken in order, so the piece of each is at a fixed distance.
        let (first_segment, first_piece) = (self.segment, pass.pieces.len());
        let piece_of =
            |segment: usize| segment.checked_sub(first_segment).map(|distance| first_piece + distance);
        let mut probes = Vec::new();
        while let Some(segment) = tree.segments.get(self.segment).filter(|_| budget > 0) {
            let left = &segment.tokens[self.offset..];
            let tokens = match segment.bidirectional {
                false => &left[..left.len().min(budget)],
                true if left.len() <= budget || self.segment == first_segment => left,
                true => break,
            };
            let piece = Piece {
                job,
                rows: pass.tokens.len()..pass.tokens.len() + tokens.len(),
                position: segment.position + self.offset,
                parent: segment.parent.and_then(piece_of),
                bidirectional: segment.bidirectional,
                ..Piece::default()
            };
            for read in
                segment.reads.iter().filter(|read| (piece.position..piece.end()).contains(&read.position))
            {
                let row = piece.rows.start + read.position - piece.position;
                probes.push((read.number, Probe { row, labels: &read.labels }));
            }
            pass.tokens.extend(tokens);
            pass.pieces.push(piece);
            budget = budget.saturating_sub(tokens.len());
            self.remaining -= tokens.len();
            (self.segment, self.offset) = if tokens.len() == left.len() {
                (self.segment + 1, 0)
            } else {
                (self.segment, self.offset + tokens.len())
            };
        }

        // What is left hangs from the path to the next token.
        let mut resume_at = Vec::new();
        let begun = self.offset > 0;
        let nearest = if begun {
            Some(self.segment)
        } else {
            tree.segments.get(self.segment).and_then(|next| next.parent)
        };
        for index in std::iter::successors(nearest, |&index| tree.segments[index].parent) {
            let segment = &tree.segments[index];
            let cut = index == self.segment;
            let resumed =
                cut || segment.last_child.is_some_and(|child| child >= self.segment + usize::from(begun));
            if resumed {
                resume_at.push(if cut { segment.position + self.offset } else { segment.end() });
            }
            if let Some(piece) = piece_of(index).and_then(|piece| pass.pieces.get_mut(piece)) {
                (piece.attended_later, piece.resumed_later) = (true, resumed);
            }
        }
        Share { probes, resume_at }
    }
}
