//! Caches the tokens of the words in one request, since most of a text is a few common words.

use std::collections::HashMap;
use std::ops::Range;

use tokenizers::{Model, ModelWrapper};

/// A hash table of 2,048 slots holds this many without growing.
const MAX_WORDS: usize = 1792;
/// The first words are not cached, because a short text repeats too few for caching to pay.
const WORDS_BEFORE_CACHING: usize = 32;
const MAX_WORD_BYTES: usize = 32;
const MAX_WORD_TOKENS: usize = 4;

#[derive(Default)]
pub struct WordCache {
    known: HashMap<String, Vec<(u32, Range<usize>)>>,
    misses: usize,
}

impl WordCache {
    /// The most memory that it takes under the limits above.
    pub const MAX_BYTES: u64 = 512 << 10;

    /// Calls `emit` with each token of `word`, and the bytes of the word that it stands for.
    pub fn tokenize(
        &mut self,
        model: &ModelWrapper,
        word: &str,
        mut emit: impl FnMut(u32, Range<usize>),
    ) -> tokenizers::Result<()> {
        if let Some(known) = self.known.get(word) {
            for (id, bytes) in known {
                emit(*id, bytes.clone());
            }
            return Ok(());
        }
        let tokens = model.tokenize(word)?;
        let placed = tokens.iter().map(|token| (token.id, token.offsets.0..token.offsets.1));
        self.misses += 1;
        let is_small = word.len() <= MAX_WORD_BYTES && tokens.len() <= MAX_WORD_TOKENS;
        if is_small && self.misses > WORDS_BEFORE_CACHING && self.known.len() < MAX_WORDS {
            self.known.insert(word.to_owned(), placed.clone().collect());
        }
        for (id, bytes) in placed {
            emit(id, bytes);
        }
        Ok(())
    }
}
