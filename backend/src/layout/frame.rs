//! A prompt with slots for a question, tokenized once except where a slot lies.
//!
//! Filling it gives the tokens of the whole text tokenized at once.

use gavel_protocol::Error;

use super::tokenizer::{Piece, SLOT, Tokenizer, unquote};

pub struct Frame<'a> {
    tokenizer: &'a Tokenizer,
    /// Each is tokens, then the texts that surround the slots of one stretch.
    parts: Vec<(Vec<u32>, Vec<String>)>,
    end: Vec<u32>,
}

impl<'a> Frame<'a> {
    pub fn new(tokenizer: &'a Tokenizer, markup: &str) -> Result<Self, Error> {
        let (mut parts, mut tokens) = (Vec::new(), Vec::new());
        for piece in tokenizer.pieces(markup) {
            let opens_prompt = parts.is_empty() && tokens.is_empty();
            match piece {
                Piece::Marker(id) => tokens.push(id),
                Piece::Text(text) => {
                    let mut texts: Vec<String> = text.split(SLOT).map(|text| unquote(text).into()).collect();
                    let settled =
                        if texts.len() == 1 { texts[0].len() } else { safe_cut(tokenizer, &texts[0])? };
                    tokens.extend(tokenizer.stretch(&texts[0][..settled], opens_prompt)?);
                    if texts.len() > 1 {
                        texts[0].drain(..settled);
                        parts.push((std::mem::take(&mut tokens), texts));
                    }
                }
            }
        }
        Ok(Self { tokenizer, parts, end: tokens })
    }

    /// The prompt with `text` in every slot.
    pub fn fill(&self, text: &str) -> Result<Vec<u32>, Error> {
        let mut tokens = Vec::new();
        for (before, around) in &self.parts {
            tokens.extend(before);
            tokens.extend(self.tokenizer.stretch(&around.join(text), tokens.is_empty())?);
        }
        tokens.extend(&self.end);
        Ok(tokens)
    }

    /// How many tokens the text before the first slot has on its own.
    pub fn opening_length(&self) -> Result<usize, Error> {
        let Some((before, around)) = self.parts.first() else { return Ok(self.end.len()) };
        Ok(before.len() + self.tokenizer.stretch(&around[0], before.is_empty())?.len())
    }
}

/// Where `text` can be tokenized in two without changing a token: between its last two words, if this
/// tokenizer agrees, and otherwise at 0.
fn safe_cut(tokenizer: &Tokenizer, text: &str) -> Result<usize, Error> {
    const CONTEXT: usize = 64;
    let between_words = |w: &[u8]| w[0].is_ascii_alphabetic() && w[1] == b' ' && w[2].is_ascii_alphabetic();
    let Some(cut) = text.as_bytes().windows(3).rposition(between_words).map(|at| at + 1) else {
        return Ok(0);
    };
    let from = text.floor_char_boundary(cut.saturating_sub(CONTEXT));
    let apart =
        [tokenizer.stretch(&text[from..cut], false)?, tokenizer.stretch(&text[cut..], false)?].concat();
    Ok(if apart == tokenizer.stretch(&text[from..], false)? { cut } else { 0 })
}
