//! What a piece's tokens look back on: the tokens of its ancestors in the pass, and a past before those.

use std::ops::Range;

use candle_core::{Result, Tensor, bail};

use super::{AttentionShape, Pass, Place};

/// Each `[tokens, kv heads · head size]`.
#[derive(Clone, Debug)]
pub struct KeysAndValues {
    pub keys: Tensor,
    pub values: Tensor,
}

/// The keys and values that one layer attends to.
#[derive(Clone, Debug)]
pub struct History {
    /// Of the pass's tokens.
    pub present: KeysAndValues,
    /// By piece. One that resumes an earlier pass has those of the positions just before it: all of them, or
    /// at least those in its window.
    pub past: Vec<Option<KeysAndValues>>,
}

impl History {
    /// Fails unless `span` holds tokens of the pass, and every token finds all that it sees.
    pub fn check(&self, pass: &Pass, shape: &AttentionShape, span: &Range<usize>) -> Result<()> {
        if span.is_empty() || span.end > pass.tokens().len() {
            bail!("a pass of {} tokens has none at {span:?}", pass.tokens().len());
        }
        for (index, piece) in pass.pieces().iter().enumerate().filter(|(_, piece)| piece.resumes()) {
            let Some(Some(past)) = self.past.get(index) else {
                bail!("a piece resumes a job that has no past")
            };
            let needed = piece.position - shape.visible(piece, piece.position).start;
            let height = past.keys.dim(0)?;
            if height != past.values.dim(0)? || !(needed..=piece.position).contains(&height) {
                bail!("a piece at position {} has a past of {height} tokens", piece.position);
            }
        }
        Ok(())
    }

    /// A copy of the keys and values from `first_position` to the end of `piece`.
    pub fn gather(&self, pass: &Pass, piece: usize, first_position: usize) -> Result<KeysAndValues> {
        let gather = |of: fn(&KeysAndValues) -> &Tensor| {
            let past = |piece: usize| self.past[piece].as_ref().map(of);
            gather(pass, piece, first_position, of(&self.present), past)
        };
        Ok(KeysAndValues { keys: gather(|both| &both.keys)?, values: gather(|both| &both.values)? })
    }
}

/// A copy of what `present` and `past` hold for each position from `first_position` to the end of `piece`.
pub fn gather<'a>(
    pass: &Pass,
    piece: usize,
    first_position: usize,
    present: &Tensor,
    past: impl Fn(usize) -> Option<&'a Tensor>,
) -> Result<Tensor> {
    let mut stretches = Vec::new();
    for run in pass.runs(piece, first_position) {
        let count = run.positions.len();
        stretches.push(match run.place {
            Place::Present { first } => present.narrow(0, first, count)?,
            Place::Past { piece } => match past(piece) {
                Some(past) if past.dim(0)? >= count => past.narrow(0, past.dim(0)? - count, count)?,
                _ => bail!("a piece looks further back than its past"),
            },
        });
    }
    match &stretches[..] {
        // Joining one tensor would only give a view, which keeps all of its source alive.
        [only] => only.force_contiguous(),
        _ => Tensor::cat(&stretches, 0)?.contiguous(),
    }
}
