//! Tokenizing for one request, within its allowance.

use gavel_protocol::Error;

use super::cost::{self, Fit};
use super::words::WordCache;
use super::{Element, Tokenizer, unquote};
use crate::layout::{Allowance, PromptError};

/// A layout holds a few lists of tokens at once, such as a prefix and a growing suffix. Together they take at
/// most this many bytes for each token of the longest.
const LIST_BYTES_PER_TOKEN: u64 = 40;

pub struct Encoder<'a> {
    tokenizer: &'a Tokenizer,
    cache: WordCache,
    /// The bytes of the allowance that have not been set aside.
    unclaimed: u64,
    max_tokens: usize,
    stops_early: bool,
    /// The most tokens that any list has had.
    longest_list: usize,
}

impl<'a> Encoder<'a> {
    pub fn new(tokenizer: &'a Tokenizer, allowance: &Allowance) -> Self {
        Self {
            tokenizer,
            cache: WordCache::default(),
            unclaimed: allowance.bytes.saturating_sub(WordCache::MAX_BYTES),
            max_tokens: allowance.max_tokens,
            stops_early: allowance.stops_early,
            longest_list: 0,
        }
    }

    /// Makes an encoder with no limits, for a layout's own text.
    pub fn unlimited(tokenizer: &'a Tokenizer) -> Self {
        Self::new(tokenizer, &Allowance::UNLIMITED)
    }

    pub fn tokenizer(&self) -> &'a Tokenizer {
        self.tokenizer
    }

    pub fn max_tokens(&self) -> usize {
        self.max_tokens
    }

    /// Gives the bytes that the next step may use, provided that it frees them again.
    pub fn room(&self) -> u64 {
        self.unclaimed.saturating_sub(LIST_BYTES_PER_TOKEN * self.longest_list as u64)
    }

    /// Reserves memory until the request's prompts are written.
    pub fn set_aside(&mut self, bytes: u64) -> Result<(), PromptError> {
        if bytes > self.room() {
            return Err(PromptError::NeedsMemory);
        }
        self.unclaimed -= bytes;
        Ok(())
    }

    /// Tokenizes `text` on its own.
    pub fn text(&mut self, text: &str) -> Result<Vec<u32>, PromptError> {
        let mut tokens = Vec::new();
        self.append_text(&mut tokens, text)?;
        Ok(tokens)
    }

    /// Appends the tokens that `text` has on its own.
    pub fn append_text(&mut self, tokens: &mut Vec<u32>, text: &str) -> Result<(), PromptError> {
        self.append(tokens, text, true)
    }

    /// Appends the tokens of a stretch. Some tokenizers put a space before one that opens a prompt.
    pub fn append(
        &mut self,
        tokens: &mut Vec<u32>,
        text: &str,
        opens_prompt: bool,
    ) -> Result<(), PromptError> {
        self.admit(text, tokens.len())?;
        self.tokenizer
            .pipeline
            .run(text, opens_prompt, &mut self.cache, &mut |token| tokens.push(token.id))?;
        self.longest_list = self.longest_list.max(tokens.len());
        Ok(())
    }

    /// Appends the tokens of `text`, and gives the index in `tokens` of the first that ends past byte
    /// `boundary` of `text`.
    pub fn append_text_with_boundary(
        &mut self,
        tokens: &mut Vec<u32>,
        text: &str,
        boundary: usize,
    ) -> Result<usize, PromptError> {
        self.admit(text, tokens.len())?;
        let mut first_past = None;
        self.tokenizer.pipeline.run(text, true, &mut self.cache, &mut |token| {
            if first_past.is_none() && token.end > boundary {
                first_past = Some(tokens.len());
            }
            tokens.push(token.id);
        })?;
        self.longest_list = self.longest_list.max(tokens.len());
        Ok(first_past.unwrap_or(tokens.len()))
    }

    /// Tokenizes markup that opens a prompt.
    pub fn markup(&mut self, markup: &str) -> Result<Vec<u32>, PromptError> {
        self.markup_at(markup, true)
    }

    /// Tokenizes markup that follows other tokens.
    pub fn later_markup(&mut self, markup: &str) -> Result<Vec<u32>, PromptError> {
        self.markup_at(markup, false)
    }

    fn markup_at(&mut self, markup: &str, is_first: bool) -> Result<Vec<u32>, PromptError> {
        let mut tokens = Vec::new();
        for element in self.tokenizer.elements(markup) {
            match element {
                Element::Marker(id) => tokens.push(id),
                Element::Text(text) => {
                    let opens_prompt = is_first && tokens.is_empty();
                    self.append(&mut tokens, &unquote(text), opens_prompt)?;
                }
            }
        }
        Ok(tokens)
    }

    /// Fails if `text` is too long to follow `tokens_before` tokens, or if tokenizing it would take too much
    /// memory.
    fn admit(&mut self, text: &str, tokens_before: usize) -> Result<(), PromptError> {
        if text.len() > self.tokenizer.max_stretch_bytes {
            return Err(PromptError::Refused(Error::too_many_tokens(&format!(
                "a prompt of this request has {} bytes or more as the model reads it, far past the maximum \
                 context length; shorten the state or nest it less deeply, or raise --max-tokens",
                text.len()
            ))));
        }
        let tokens_left = self.max_tokens.saturating_sub(tokens_before);
        let room = self.room();
        let pipeline = &self.tokenizer.pipeline;
        let fit = if self.stops_early && cost::clearly_exceeds(pipeline, &mut self.cache, text, tokens_left)?
        {
            Fit::TooLong
        } else {
            cost::check(pipeline, &mut self.cache, text, room, tokens_left)?
        };
        match fit {
            Fit::Fits => Ok(()),
            Fit::NeedsMemory if tokens_before <= self.max_tokens => Err(PromptError::NeedsMemory),
            Fit::NeedsMemory | Fit::TooLong => Err(PromptError::Refused(Error::too_many_tokens(&format!(
                "a prompt of this request has more tokens than the maximum context length of {}; \
                 shorten the state or the question, or raise --max-tokens",
                self.max_tokens
            )))),
        }
    }
}
