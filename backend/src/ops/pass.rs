//! How the rows of one packed matrix descend from each other and from earlier passes.

use std::ops::Range;

/// Tokens of several jobs, without padding. A job's pieces are adjacent and in depth-first order.
#[derive(Clone, Debug, Default)]
pub struct Pass {
    pub tokens: Vec<u32>,
    pub pieces: Vec<Piece>,
}

/// Consecutive tokens of one branch of a job's prefix tree.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Piece {
    /// Counts the jobs of this pass from 0.
    pub job: usize,
    pub rows: Range<usize>,
    /// Of its first token, in its prompts.
    pub position: usize,
    /// The piece whose last token precedes this one's first, if that is in this pass.
    pub parent: Option<usize>,
    /// In attention, each of its tokens sees all the others.
    pub bidirectional: bool,
    /// A later pass attends to it.
    pub attended_later: bool,
    /// A later pass has a piece that begins where this one ends.
    pub resumed_later: bool,
}

/// Consecutive positions of a prompt whose keys and values lie in consecutive rows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Run {
    pub positions: Range<usize>,
    /// The pass's row for the first position, or `None` for the job's past, where a row is its position.
    pub first_row: Option<usize>,
}

impl Pass {
    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.pieces.iter().flat_map(|piece| piece.position..piece.end())
    }

    /// A piece and then its ancestors in this pass, nearest first.
    pub fn lineage(&self, piece: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(piece), |&piece| self.pieces[piece].parent)
    }

    /// Where to find every position from 0 to the end of `piece`, in order.
    pub fn runs(&self, piece: usize) -> Vec<Run> {
        let mut runs = Vec::new();
        for piece in self.lineage(piece).map(|piece| &self.pieces[piece]) {
            runs.push(Run { positions: piece.position..piece.end(), first_row: Some(piece.rows.start) });
            if piece.resumes() {
                runs.push(Run { positions: 0..piece.position, first_row: None });
            }
        }
        runs.reverse();
        runs
    }

    /// The rows of up to `count` tokens that end with `piece`, oldest first, and the piece that its
    /// lineage starts with. If the rows are too few, the rest precede that piece.
    pub fn last_rows(&self, piece: usize, count: usize) -> (Vec<usize>, usize) {
        let newest_first = self.lineage(piece).flat_map(|piece| self.pieces[piece].rows.clone().rev());
        let mut rows: Vec<_> = newest_first.take(count).collect();
        rows.reverse();
        (rows, self.lineage(piece).last().unwrap_or(piece))
    }
}

impl Piece {
    pub fn end(&self) -> usize {
        self.position + self.rows.len()
    }

    /// Whether it continues from an earlier pass.
    pub fn resumes(&self) -> bool {
        self.parent.is_none() && self.position > 0
    }
}
