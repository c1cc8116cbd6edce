//! The `embedding` layout: each text is read by itself, and becomes the vector that sentence-transformers gives.
//!
//! ```text
//! [CLS]{PROMPT}{TEXT}[SEP]
//! ```
//!
//! sentence-transformers cuts a text at the model's window. Here it is read in as many windows as it needs.

mod modules;
pub mod text;

use anyhow::{Result, ensure};
use gavel_protocol::QuestionType;

pub use gavel_protocol::fitted::EMBEDDING_LAYOUT as LAYOUT;
pub use modules::{Dense, FILES, MODULES, Modules, Pool};

use super::settings::Lenient;
use super::temperature::{Rule, Temperatures};
use super::tokenizer::{Encoder, Tokenizer};
use super::{Allowance, Files, HeadKind, Options, PromptError, Surface};
use crate::row::{Read, Row, Target};

/// A text is held joined to the prompt, and again in lower case, which can be half as long again.
const TEXT_COPIES: u64 = 4;

/// Turns texts into rows, and what the model makes of those into vectors. Any number of threads may use it at once.
pub struct Embedder {
    pub modules: Modules,
    /// The most tokens in a row.
    pub window: usize,
    /// What a choice's logits are divided by.
    pub temperature: f64,
    surface: Surface,
    tokenizer: Tokenizer,
    /// The control tokens on either side of a window.
    opening: Vec<u32>,
    closing: Vec<u32>,
    /// How many of a row's first tokens the pooling leaves out.
    unpooled: usize,
}

/// One text, as the model reads it.
pub struct Windows {
    pub rows: Vec<Row>,
    /// For each row, how many of the text's own tokens it has.
    pub weights: Vec<usize>,
}

impl Embedder {
    /// `hidden` is the width of the model's states, and `context` the most positions that it has.
    pub fn load(files: &Files, options: &Options, hidden: usize, context: usize) -> Result<Self> {
        let modules = Modules::read(files.folder, hidden)?;
        let config = &files.tokenizer_config;
        let mut tokenizer = Tokenizer::load(&files.tokenizer_folder, config, options.max_tokens)?;
        let (opening, closing) = tokenizer.frame()?;
        tokenizer.read_unmarked_tokens_as_words(&[&opening[..], &closing].concat())?;

        let of_tokenizer =
            config.model_max_length.as_ref().and_then(Lenient::valid).map(|&most| most as usize);
        let window = modules.window.or(of_tokenizer).map_or(context, |window| window.min(context));
        let prompt_tokens =
            Encoder::unlimited(&tokenizer).text(&in_model_case(&modules, &modules.prompt))?.len();
        let fixed_tokens = opening.len() + prompt_tokens + closing.len();
        ensure!(fixed_tokens < window, "its window of {window} tokens leaves no room for a text");
        ensure!(
            fixed_tokens > 0,
            "its tokenizer puts no token around a text, so an empty one could not be read"
        );

        let rule = Rule::PerType { by_type: Default::default(), otherwise: 1.0 };
        let temperatures = Temperatures::new(rule, &options.temperatures)?;
        let surface = Surface {
            layout: LAYOUT,
            temperatures: temperatures.describe(),
            head: HeadKind::Pooled,
            bidirectional: true,
            reads_instructions: false,
            ..Surface::default()
        };
        let skips_prompt = !modules.pools_prompt && !modules.prompt.is_empty();
        Ok(Self {
            temperature: temperatures.of(QuestionType::Choice, 2, 1),
            unpooled: if skips_prompt { opening.len() + prompt_tokens } else { 0 },
            modules,
            window,
            surface,
            tokenizer,
            opening,
            closing,
        })
    }

    pub fn surface(&self) -> &Surface {
        &self.surface
    }

    /// Cuts a text into rows, each with the prompt. Only a text that is too costly to count is refused for its length.
    pub fn windows(&self, text: &str, allowance: &Allowance) -> Result<Windows, PromptError> {
        let mut encoder = Encoder::new(&self.tokenizer, allowance);
        let prompt = in_model_case(&self.modules, &self.modules.prompt);
        encoder.set_aside(TEXT_COPIES * (prompt.len() + text.len()) as u64)?;
        // They are tokenized together, since the prompt's last space may belong to the text's first token.
        let whole = prompt.clone() + &in_model_case(&self.modules, text);
        let mut tokens = Vec::new();
        let prompt_tokens = encoder.append_text_with_boundary(&mut tokens, &whole, prompt.len())?;
        let (prompt, own) = tokens.split_at(if prompt.is_empty() { 0 } else { prompt_tokens });

        let room = self.window.saturating_sub(self.opening.len() + prompt.len() + self.closing.len()).max(1);
        let mut parts: Vec<_> = own.chunks(room).collect();
        if parts.is_empty() {
            parts.push(&[]);
        }
        Ok(Windows {
            weights: parts.iter().map(|part| part.len().max(1)).collect(),
            rows: parts
                .iter()
                .map(|part| self.row([&self.opening, prompt, part, &self.closing].concat()))
                .collect(),
        })
    }

    /// Gives a text's vector, from the results of its rows and their weights.
    pub fn vector(&self, mut results: Vec<Vec<f32>>, weights: &[usize]) -> Vec<f32> {
        let finish = |vector: &mut Vec<f32>| {
            if self.modules.normalizes {
                normalize(vector);
            }
        };
        results.iter_mut().for_each(finish);
        let mut vector = if results.len() == 1 {
            results.swap_remove(0)
        } else {
            let mut mean = weighted_mean(&results, weights);
            finish(&mut mean);
            mean
        };
        vector.truncate(self.modules.width);
        vector
    }

    fn row(&self, tokens: Vec<u32>) -> Row {
        let last = tokens.len() - 1;
        let first = self.unpooled.min(last);
        // If only the first token is pooled, the last layer need finish no other.
        let position = if self.modules.pooling == [Pool::Cls] { first } else { last };
        let reads = vec![Read { position, target: Target::Pooled { first } }];
        Row { block_ends: vec![tokens.len()], suffix: tokens, reads, ..Row::default() }
    }
}

impl Windows {
    pub fn token_count(&self) -> usize {
        self.rows.iter().map(Row::token_count).sum()
    }
}

fn weighted_mean(vectors: &[Vec<f32>], weights: &[usize]) -> Vec<f32> {
    let total = weights.iter().sum::<usize>() as f64;
    let mut mean = vec![0.0; vectors[0].len()];
    for (vector, &weight) in vectors.iter().zip(weights) {
        for (sum, &value) in mean.iter_mut().zip(vector) {
            *sum += f64::from(value) * weight as f64 / total;
        }
    }
    mean.into_iter().map(|value| value as f32).collect()
}

/// Gives a vector a length of 1, as `torch.nn.functional.normalize` does.
pub fn normalize(vector: &mut [f32]) {
    const SHORTEST: f32 = 1e-12;
    let length = dot(vector, vector).sqrt().max(SHORTEST);
    for value in vector {
        *value /= length;
    }
}

/// Gives the dot product. It keeps several sums so that it vectorises. Their order is fixed, so every machine
/// gives the same bits.
pub fn dot(left: &[f32], right: &[f32]) -> f32 {
    const SUMS: usize = 16;
    let ((left, left_rest), (right, right_rest)) = (left.as_chunks::<SUMS>(), right.as_chunks::<SUMS>());
    let mut sums = [0.0; SUMS];
    for (left, right) in left.iter().zip(right) {
        for (sum, (left, right)) in sums.iter_mut().zip(left.iter().zip(right)) {
            *sum += left * right;
        }
    }
    sums.into_iter().chain(left_rest.iter().zip(right_rest).map(|(left, right)| left * right)).sum()
}

/// Lowercases a text if the model asks for that. It goes a character at a time, as the tokenizers crate does.
fn in_model_case(modules: &Modules, text: &str) -> String {
    if modules.lowercases { text.chars().flat_map(char::to_lowercase).collect() } else { text.into() }
}
