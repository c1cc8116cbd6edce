//! The tokens of one forward pass, and how they descend from each other and from earlier passes.
//!
//! Kernels index memory by what a pass says. So a [`Pass`] can only grow through [`Pass::push`], which works
//! out every index itself: pieces are never empty, cover the tokens exactly, and come in depth-first order.

use std::ops::Range;

/// Tokens of several jobs, without padding. Each token is one row of the pass's matrices.
#[derive(Clone, Debug, Default)]
pub struct Pass {
    tokens: Vec<u32>,
    pieces: Vec<Piece>,
}

/// Consecutive tokens of one branch of a job's tree.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece {
    /// Counts the jobs of this pass from 0.
    pub job: usize,
    /// Where its tokens are among the pass's.
    pub span: Range<usize>,
    /// Of its first token, in its prompts.
    pub position: usize,
    /// The piece whose last token precedes this one's first, if that is in this pass.
    pub parent: Option<usize>,
    /// In attention, each of its tokens sees all the others.
    pub bidirectional: bool,
    pub later: Later,
}

/// What comes before a new piece.
#[derive(Clone, Copy, Debug)]
pub enum Origin {
    /// Nothing in this pass. Earlier passes of the job have computed everything before `position`.
    Root { job: usize, position: usize },
    /// The latest piece, or one of its ancestors.
    After(usize),
}

/// What later passes need of a piece.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Later {
    Nothing,
    /// They attend to its tokens.
    Attend,
    /// One of their pieces also begins where this one ends.
    Resume,
}

/// Consecutive positions of a prompt whose keys and values lie together.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Run {
    pub positions: Range<usize>,
    pub place: Place,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// In this pass, from this token on.
    Present { first: usize },
    /// At the end of the past that this piece resumes.
    Past { piece: usize },
}

impl Pass {
    /// Adds a piece and gives its number.
    ///
    /// # Panics
    /// If there are no tokens, or `origin` names a piece whose branch is already complete.
    pub fn push(
        &mut self,
        origin: Origin,
        tokens: impl IntoIterator<Item = u32>,
        bidirectional: bool,
    ) -> usize {
        let (job, position, parent) = match origin {
            Origin::Root { job, position } => (job, position, None),
            Origin::After(parent) => {
                let latest = self.pieces.len().checked_sub(1);
                let is_open = latest.is_some_and(|latest| self.lineage(latest).any(|piece| piece == parent));
                assert!(is_open, "pieces come in depth-first order");
                (self.pieces[parent].job, self.pieces[parent].end(), Some(parent))
            }
        };
        let first = self.tokens.len();
        self.tokens.extend(tokens);
        let span = first..self.tokens.len();
        assert!(!span.is_empty(), "a piece has tokens");
        self.pieces.push(Piece { job, span, position, parent, bidirectional, later: Later::Nothing });
        self.pieces.len() - 1
    }

    pub fn keep(&mut self, piece: usize, later: Later) {
        self.pieces[piece].later = later;
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn pieces(&self) -> &[Piece] {
        &self.pieces
    }

    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.pieces.iter().flat_map(|piece| piece.position..piece.end())
    }

    /// A piece and then its ancestors in this pass, nearest first.
    pub fn lineage(&self, piece: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(piece), |&piece| self.pieces[piece].parent)
    }

    /// For each piece, the last of its children in this pass.
    pub fn last_children(&self) -> Vec<Option<usize>> {
        let mut last_children = vec![None; self.pieces.len()];
        for (index, piece) in self.pieces.iter().enumerate() {
            if let Some(parent) = piece.parent {
                last_children[parent] = Some(index);
            }
        }
        last_children
    }

    /// Where to find every position from `first_position` to the end of `piece`, in order.
    pub fn runs(&self, piece: usize, first_position: usize) -> Vec<Run> {
        let mut runs = Vec::new();
        for index in self.lineage(piece) {
            let piece = &self.pieces[index];
            if piece.end() <= first_position {
                break;
            }
            let skipped = first_position.saturating_sub(piece.position);
            let place = Place::Present { first: piece.span.start + skipped };
            runs.push(Run { positions: piece.position + skipped..piece.end(), place });
            if piece.resumes() && first_position < piece.position {
                runs.push(Run {
                    positions: first_position..piece.position,
                    place: Place::Past { piece: index },
                });
            }
        }
        runs.reverse();
        runs
    }
}

impl Piece {
    pub fn end(&self) -> usize {
        self.position + self.span.len()
    }

    /// Those of its tokens that lie in `span`, counted from its own first.
    pub fn offsets_in(&self, span: &Range<usize>) -> Range<usize> {
        let offset = |token: usize| token.clamp(self.span.start, self.span.end) - self.span.start;
        offset(span.start)..offset(span.end)
    }

    /// Whether it continues from an earlier pass.
    pub fn resumes(&self) -> bool {
        self.parent.is_none() && self.position > 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Origin = Origin::Root { job: 0, position: 0 };

    #[test]
    #[should_panic(expected = "a piece has tokens")]
    fn a_piece_cannot_be_empty() {
        Pass::default().push(START, [], false);
    }

    #[test]
    #[should_panic(expected = "depth-first order")]
    fn a_piece_cannot_follow_a_branch_that_is_complete() {
        let mut pass = Pass::default();
        let root = pass.push(START, [1], false);
        let first_branch = pass.push(Origin::After(root), [2], false);
        pass.push(Origin::After(root), [3], false);
        pass.push(Origin::After(first_branch), [4], false);
    }

    #[test]
    fn runs_reach_back_through_ancestors_into_the_past_and_no_further_than_asked() {
        let mut pass = Pass::default();
        let root = pass.push(Origin::Root { job: 0, position: 10 }, [0; 3], false);
        pass.push(Origin::After(root), [0; 4], false);
        let branch = pass.push(Origin::After(root), [0; 2], false);
        let present = |positions, first| Run { positions, place: Place::Present { first } };
        let past = Run { positions: 8..10, place: Place::Past { piece: root } };
        assert_eq!(pass.runs(branch, 8), [past, present(10..13, 0), present(13..15, 7)]);
        assert_eq!(pass.runs(branch, 12), [present(12..13, 2), present(13..15, 7)]);
        assert_eq!(pass.runs(branch, 14), [present(14..15, 8)]);
    }
}
