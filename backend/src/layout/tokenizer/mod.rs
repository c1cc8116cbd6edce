//! A checkpoint's tokenizer, which tells a layout's markers from users' text.
//!
//! A *marker* is the spelling of a control token, such as `<|im_end|>`. *Markup* is text in which markers
//! count, and a *stretch* is the text between two of them. [`Encoder::text`] never gives a control token.
//! [`Encoder::markup`] gives one for each marker, so users' text must pass through [`Tokenizer::quote`]
//! before it joins markup. Nothing is added, padded or cut, whatever `tokenizer.json` asks for.

mod ascii_bert;
mod ascii_byte_level;
mod cost;
mod encoder;
mod file;
mod labels;
mod markup;
mod model;
mod pipeline;
mod words;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde_json::Value;
use tokenizers::{Encoding, PostProcessor, PostProcessorWrapper, Token};

use crate::folder::Folder;
pub use encoder::Encoder;
pub use file::{ADDED_TOKENS, CONFIG, Config, FILE};
pub use labels::{Label, label_ids};
use markup::Markers;
pub use markup::{Element, GUARD, RESERVED, SLOT, unquote};
use pipeline::Pipeline;

/// Indentation can make a small request megabytes long, and tokenizing that would take seconds. So a stretch
/// is refused uncounted if it is longer than this, and also too long for `--max-tokens` tokens of
/// `MAX_BYTES_PER_TOKEN`.
const LONG_TEXT_BYTES: usize = 1 << 20;
const MAX_BYTES_PER_TOKEN: usize = 28;

pub struct Tokenizer {
    markers: Markers,
    pipeline: Pipeline,
    post_processor: Value,
    /// Whether `tokenizer_config.json` names transformers' `Qwen2Tokenizer`.
    is_qwen2_class: bool,
    max_stretch_bytes: usize,
}

impl Tokenizer {
    pub fn load(folder: &Folder, config: &Config, max_tokens: Option<usize>) -> Result<Self> {
        let file: file::File = folder.json(FILE)?;
        let added = file::added_tokens(folder, config, file.added_tokens)?;
        let markers = Markers::new(added)?;
        let model = file.model.build(&markers)?;
        let pipeline = Pipeline::new(file.normalizer, file.pre_tokenizer, model, markers.blank_tokens())?;
        let class = config.tokenizer_class.as_deref().unwrap_or_default();
        let bytes_for_max_tokens = max_tokens.unwrap_or(0).saturating_mul(MAX_BYTES_PER_TOKEN);
        Ok(Self {
            markers,
            pipeline,
            post_processor: file.post_processor,
            is_qwen2_class: class.starts_with("Qwen2Tokenizer"),
            max_stretch_bytes: bytes_for_max_tokens.max(LONG_TEXT_BYTES),
        })
    }

    /// Splits words as transformers does for a checkpoint that names `Qwen2Tokenizer`: with that class's own
    /// pattern, which breaks words at combining marks, and not the one in `tokenizer.json`.
    pub fn split_as_its_class_does(&mut self) -> Result<()> {
        if self.is_qwen2_class {
            self.pipeline.split_as_qwen2()?;
        }
        Ok(())
    }

    /// Composes characters where `tokenizer.json` has no normalizer, as transformers' `Qwen3_5Tokenizer` does.
    pub fn normalize_as_qwen_does(&mut self) -> Result<()> {
        self.pipeline.normalize_by_default()
    }

    /// Lets text spell the added tokens that are not marked special, other than `controls`. It is for a vocabulary
    /// in which they are words, such as `|||EMAIL_ADDRESS|||`, and not markers, such as Qwen's `<think>`.
    pub fn read_unmarked_tokens_as_words(&mut self, controls: &[u32]) -> Result<()> {
        let words = self.markers.unmarked_tokens().filter(|(_, token)| !controls.contains(&token.id));
        self.pipeline.set_whole_tokens(words)
    }

    /// Gives the tokens that `tokenizer.json` puts before and after a single text, such as `[CLS]` and
    /// `[SEP]`.
    pub fn frame(&self) -> Result<(Vec<u32>, Vec<u32>)> {
        const TEXT: u32 = u32::MAX;
        let processor = Option::<PostProcessorWrapper>::deserialize(&self.post_processor);
        let processor = processor.with_context(|| format!("the `post_processor` of {FILE} is not valid"))?;
        let Some(processor) = processor else { return Ok(Default::default()) };
        let text = Encoding::from_tokens(vec![Token::new(TEXT, String::new(), (0, 0))], 0);
        let framed = processor.process(text, None, true).map_err(|error| anyhow!(error))?;
        let parts: Vec<_> = framed.get_ids().split(|&id| id == TEXT).collect();
        ensure!(
            parts.len() == 2 && framed.get_type_ids().iter().all(|&kind| kind == 0),
            "the `post_processor` of {FILE} must give a text once, with the token type 0"
        );
        Ok((parts[0].into(), parts[1].into()))
    }

    /// Gives the id of an added token.
    pub fn marker(&self, marker: &str) -> Option<u32> {
        self.markers.id(marker)
    }

    pub fn require_markers(&self, markers: &[&str]) -> Result<()> {
        for marker in markers {
            if self.marker(marker).is_none() {
                bail!("its tokenizer has no `{marker}` token");
            }
        }
        Ok(())
    }

    /// Splits markup at its markers. The first and last elements are text, which may be empty.
    pub fn elements<'a>(&'a self, markup: &'a str) -> impl Iterator<Item = Element<'a>> {
        self.markers.elements(markup)
    }

    /// Escapes `text` for use in markup. No marker can begin inside the result, whatever is joined to it.
    pub fn quote(&self, text: &str) -> String {
        self.markers.quote(text)
    }
}
