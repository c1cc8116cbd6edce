//! A prompt with slots for a question. It is tokenized once, and only the text around the slots is tokenized
//! again for each question.
//!
//! Filling it gives the tokens of the whole text tokenized at once.

use std::sync::Arc;

use super::PromptError;
use super::tokenizer::{Element, Encoder, SLOT, unquote};

pub struct SlottedPrompt {
    /// The tokens that no filling can change, from the start of the prompt.
    prefix: Arc<[u32]>,
    stretches: Vec<SlottedStretch>,
}

/// The text between two markers that has slots in it, and the fixed tokens from there to the next such text.
struct SlottedStretch {
    around_slots: Vec<String>,
    tokens_after: Vec<u32>,
}

impl SlottedPrompt {
    pub fn new(encoder: &mut Encoder, markup: &str) -> Result<Self, PromptError> {
        let mut prefix = Vec::new();
        let mut stretches: Vec<SlottedStretch> = Vec::new();
        for element in encoder.tokenizer().elements(markup) {
            let opens_prompt = stretches.is_empty() && prefix.is_empty();
            let settled = match stretches.last_mut() {
                Some(stretch) => &mut stretch.tokens_after,
                None => &mut prefix,
            };
            match element {
                Element::Marker(id) => settled.push(id),
                Element::Text(text) if !text.contains(SLOT) => {
                    encoder.append(settled, &unquote(text), opens_prompt)?;
                }
                Element::Text(text) => {
                    let mut around_slots: Vec<String> =
                        text.split(SLOT).map(|text| unquote(text).into()).collect();
                    let cut = safe_cut(encoder, &around_slots[0])?;
                    encoder.append(settled, &around_slots[0][..cut], opens_prompt)?;
                    around_slots[0].drain(..cut);
                    stretches.push(SlottedStretch { around_slots, tokens_after: Vec::new() });
                }
            }
        }
        Ok(Self { prefix: prefix.into(), stretches })
    }

    pub fn prefix(&self) -> &Arc<[u32]> {
        &self.prefix
    }

    /// Gives the tokens after the prefix, with `text` in every slot.
    pub fn fill(&self, encoder: &mut Encoder, text: &str) -> Result<Vec<u32>, PromptError> {
        let mut suffix = Vec::new();
        for stretch in &self.stretches {
            let opens_prompt = self.prefix.is_empty() && suffix.is_empty();
            encoder.append(&mut suffix, &stretch.around_slots.join(text), opens_prompt)?;
            suffix.extend(&stretch.tokens_after);
        }
        Ok(suffix)
    }

    /// Counts the tokens that the text before the first slot has on its own.
    pub fn opening_length(&self, encoder: &mut Encoder) -> Result<usize, PromptError> {
        let mut unsettled = Vec::new();
        if let Some(first) = self.stretches.first() {
            encoder.append(&mut unsettled, &first.around_slots[0], self.prefix.is_empty())?;
        }
        Ok(self.prefix.len() + unsettled.len())
    }
}

/// Finds an offset at which splitting `text` changes no token. That is between its last two words if a trial
/// with this tokenizer confirms it, and otherwise 0.
fn safe_cut(encoder: &mut Encoder, text: &str) -> Result<usize, PromptError> {
    // How much of the text before the cut is tokenized both ways, to see whether the tokenizer agrees.
    const COMPARED_BYTES: usize = 64;
    let is_between_words =
        |bytes: &[u8]| bytes[0].is_ascii_alphabetic() && bytes[1] == b' ' && bytes[2].is_ascii_alphabetic();
    let Some(last_letter) = text.as_bytes().windows(3).rposition(is_between_words) else {
        return Ok(0);
    };
    let cut = last_letter + 1;
    let from = text.floor_char_boundary(cut.saturating_sub(COMPARED_BYTES));
    let mut apart = Vec::new();
    encoder.append(&mut apart, &text[from..cut], false)?;
    encoder.append(&mut apart, &text[cut..], false)?;
    let mut together = Vec::new();
    encoder.append(&mut together, &text[from..], false)?;
    Ok(if apart == together { cut } else { 0 })
}
