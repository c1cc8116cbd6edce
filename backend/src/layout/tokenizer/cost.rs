//! Estimates the memory that tokenizing a text will take, before it is tokenized.
//!
//! The tokenizers crate keeps two offsets for every byte and three allocations for every word, so the cost
//! runs from about 150 bytes a byte for prose to over 600 where each byte is a word. To tell them apart, the
//! stretch is first tokenized in small chunks. Those tokens are only counted, because they differ where a
//! chunk ends.

use gavel_protocol::Error;

use super::pipeline::{Counts, Pipeline};
use super::words::WordCache;

const CHUNK_BYTES: usize = 256;
/// The most tokens that the end of a chunk is taken to add.
const TOKENS_ADDED_BY_A_CUT: usize = 4;
/// A chunk with no more words than this may lie inside one long word.
const FEW_WORDS: usize = 4;

/// For each byte of normalised text: its copies, their offsets and the list of a pattern's matches.
const PER_BYTE: u64 = 80;
/// For each byte of a long word, which is merged as a whole: its offsets, symbols and queue of merges.
const PER_BYTE_OF_LONG_WORD: u64 = 116;
/// For each word: its three allocations, and its place in lists that grow by doubling.
const PER_WORD: u64 = 520;
/// For each token: its spelling and offsets until its word is done.
const PER_TOKEN: u64 = 80;

pub enum Fit {
    Fits,
    /// It does not fit, and it clearly has more tokens than are left in its prompt.
    TooLong,
    NeedsMemory,
}

/// Finds whether `text` can be tokenized in `room` bytes. Counting stops as soon as it is known that it
/// cannot.
pub fn check(
    pipeline: &Pipeline,
    cache: &mut WordCache,
    text: &str,
    room: u64,
    tokens_left: usize,
) -> Result<Fit, Error> {
    if worst_case(pipeline, text.len()) <= room {
        return Ok(Fit::Fits);
    }
    // This covers the counting itself, and a long word that fills no chunk.
    let mut cost = worst_case(pipeline, CHUNK_BYTES);
    let mut fewest_tokens = 0;
    let mut rest = text;
    while cost <= room {
        if rest.is_empty() {
            return Ok(Fit::Fits);
        }
        let (chunk, after) = rest.split_at(rest.floor_char_boundary(CHUNK_BYTES));
        let counts = pipeline.run(chunk, false, cache, &mut |_| {})?;
        cost += cost_of_chunk(chunk, counts);
        fewest_tokens += counts.tokens.saturating_sub(TOKENS_ADDED_BY_A_CUT);
        rest = after;
    }
    Ok(if fewest_tokens > tokens_left { Fit::TooLong } else { Fit::NeedsMemory })
}

/// Tells whether `text` certainly has more than `most_tokens`. It stops counting as soon as it knows.
pub fn clearly_exceeds(
    pipeline: &Pipeline,
    cache: &mut WordCache,
    text: &str,
    most_tokens: usize,
) -> Result<bool, Error> {
    let mut fewest_tokens = 0;
    let mut rest = text;
    // Few texts have more tokens than bytes, and those are found when they are tokenized whole.
    while fewest_tokens <= most_tokens && fewest_tokens + rest.len() > most_tokens {
        let (chunk, after) = rest.split_at(rest.floor_char_boundary(CHUNK_BYTES));
        fewest_tokens +=
            pipeline.run(chunk, false, cache, &mut |_| {})?.tokens.saturating_sub(TOKENS_ADDED_BY_A_CUT);
        rest = after;
    }
    Ok(fewest_tokens > most_tokens)
}

/// Gives the cost if normalising grows the text as much as it can, and each byte is then a word and a token.
fn worst_case(pipeline: &Pipeline, bytes: usize) -> u64 {
    (bytes * pipeline.growth()) as u64 * (PER_BYTE_OF_LONG_WORD + PER_WORD + PER_TOKEN)
}

fn cost_of_chunk(chunk: &str, counts: Counts) -> u64 {
    let for_bytes = if counts.words <= FEW_WORDS {
        PER_BYTE_OF_LONG_WORD * counts.word_bytes.max(chunk.len()) as u64
    } else {
        PER_BYTE * counts.normalized_bytes.max(chunk.len()) as u64
    };
    for_bytes + PER_WORD * counts.words as u64 + PER_TOKEN * counts.tokens as u64
}
