//! Layouts: a request becomes the rows (prompts) that a checkpoint was trained to read, and their logits
//! become distributions. Input is never cut, and users' text never becomes a control token.
//!
//! A new layout is a module that defines a [`Format`], and its line in [`FORMATS`].

mod chat_state;
mod d3;
mod decider;
mod error;
mod files;
mod instruct;
mod intern;
mod knowline;
mod landmarks;
mod memory;
mod orderings;
mod python;
mod readout;
mod settings;
mod sink;
mod slotted;
mod temperature;
mod template;
mod tokenizer;

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use gavel_protocol::{Error, MAX_OPTIONS, MAX_QUESTIONS, QuestionType, Request, Route};

use crate::{folder::Folder, row::Row};
pub use error::PromptError;
pub use files::FILES;
use files::Files;
use landmarks::FixedText;
pub use memory::{Allowance, parsing_bytes};
pub use readout::{Readout, average};
use sink::RowSink;
use temperature::{Rule, Temperatures};
use tokenizer::{Encoder, Tokenizer};

/// The first that recognises a checkpoint reads it.
const FORMATS: &[Format] =
    &[decider::CHAT, decider::PLAIN, d3::FORMAT, intern::FORMAT, knowline::FORMAT, instruct::FORMAT];

/// What the operator may set.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The layout to use in place of the one that recognises the checkpoint.
    pub layout: Option<String>,
    /// Replaces the checkpoint's temperature for these types.
    pub temperatures: BTreeMap<QuestionType, f64>,
    pub max_tokens: Option<usize>,
}

/// Writes requests as one checkpoint's prompts. Any number of threads may use it at once.
pub struct Prompter {
    tokenizer: Tokenizer,
    layout: Box<dyn Layout>,
    temperatures: Temperatures,
    surface: Surface,
    fixed_text: FixedText,
}

/// What a layout can express, and what it needs of the model.
#[derive(Clone, Debug, PartialEq)]
pub struct Surface {
    pub layout: &'static str,
    pub max_questions: usize,
    pub max_options: usize,
    /// Whether an answer can change with the other questions of its request.
    pub depends_on_siblings: bool,
    /// By question type: a number, or the rule where it varies.
    pub temperatures: serde_json::Value,
    /// A length that no prompt may pass, whatever `--max-tokens` says.
    pub token_ceiling: Option<usize>,
    /// Replaces the default of `--max-tokens`.
    pub default_max_tokens: Option<usize>,
    /// The file of a head that labels index, in place of the language model's own.
    pub readout_head: Option<&'static str>,
    pub round_readout_to_bf16: bool,
    /// Whether rows have `block_ends`.
    pub bidirectional: bool,
    /// YYYY-MM-DD.
    pub release_date: Option<String>,
}

/// A layout by name, before it has met a checkpoint.
struct Format {
    name: &'static str,
    recognises: fn(&Files, &Tokenizer) -> Result<bool>,
    load: fn(&Files, &mut Tokenizer) -> Result<Loaded>,
}

struct Loaded {
    layout: Box<dyn Layout>,
    temperature: Rule,
    /// [`Prompter::load`] fills in the layout's name and temperatures.
    surface: Surface,
}

trait Layout: Send + Sync {
    /// Refuses what the layout cannot express, beyond the limits of its surface.
    fn check(&self, _request: &Request) -> Result<(), Error> {
        Ok(())
    }

    /// How many rows `write` adds.
    fn count_rows(&self, request: &Request) -> usize {
        request.questions.iter().map(|question| orderings::count(request.orderings, question)).sum()
    }

    /// Adds the rows of a request that `check` has passed. The memory for spelling the request out as text is
    /// already set aside, and `encoder` holds what is left.
    fn write(&self, encoder: &mut Encoder, request: &Request, sink: &mut RowSink) -> Result<(), PromptError>;
}

impl Prompter {
    /// `vocabulary` is the number of tokens in the model's embedding table.
    pub fn load(folder: &Folder, options: &Options, vocabulary: usize) -> Result<Self> {
        let named = options.layout.as_deref().map(named_format).transpose()?;
        let files = Files::open(folder, vocabulary)?;
        let mut tokenizer = Tokenizer::load(folder, &files.tokenizer_config, options.max_tokens)?;
        let format = match named {
            Some(format) => format,
            None => recognised_format(&files, &tokenizer)?,
        };
        let Loaded { layout, temperature, surface } = (format.load)(&files, &mut tokenizer)
            .with_context(|| format!("this checkpoint cannot be read in the `{}` layout", format.name))?;
        let temperatures = Temperatures::new(temperature, &options.temperatures)?;
        let surface = Surface { layout: format.name, temperatures: temperatures.describe(), ..surface };
        let mut prompter =
            Self { tokenizer, layout, temperatures, surface, fixed_text: FixedText::default() };
        prompter.fixed_text = FixedText::of(&prompter);
        Ok(prompter)
    }

    pub fn surface(&self) -> &Surface {
        &self.surface
    }

    /// How many rows `write` would give, without building any.
    pub fn count_rows(&self, request: &Request) -> Result<usize, Error> {
        self.check(request)?;
        Ok(self.layout.count_rows(request))
    }

    /// Hands each row to `sink` as soon as it is built, and stops at the sink's first error.
    ///
    /// It gives up before it would use more memory than `allowance`, not counting the rows that it has handed
    /// over. The sink must still refuse a row that is too long: only text that is too costly to count exactly
    /// is refused here.
    pub fn write(
        &self,
        request: &Request,
        allowance: &Allowance,
        sink: &mut dyn FnMut(Row) -> Result<(), PromptError>,
    ) -> Result<Readout, PromptError> {
        let mut encoder = Encoder::new(&self.tokenizer, allowance);
        encoder.set_aside(memory::spelling_bytes(request) + Readout::building_bytes(request))?;
        self.check(request)?;
        let mut pass_on = |row| sink(self.fixed_text.mark(row));
        let mut sink = RowSink::new(request, &self.temperatures, &mut pass_on);
        self.layout.write(&mut encoder, request, &mut sink)?;
        Ok(sink.finish())
    }

    fn check(&self, request: &Request) -> Result<(), Error> {
        let Surface { layout, max_questions, max_options, .. } = self.surface;
        let count = request.questions.len();
        if request.route == Route::SystemOne && count > max_questions {
            return Err(Error::invalid(format!(
                "questions: has {count}; the `{layout}` layout reads at most {max_questions}, in one prompt"
            )));
        }
        for (index, question) in request.questions.iter().enumerate() {
            let count = question.criteria.option_count();
            if count > max_options {
                return Err(Error::invalid(format!(
                    "{}.criteria: has {count}; this model reads at most {max_options} options per choice",
                    request.field_of(index)
                )));
            }
        }
        self.layout.check(request)
    }
}

fn named_format(name: &str) -> Result<&'static Format> {
    FORMATS.iter().find(|format| format.name == name).with_context(|| {
        let names: Vec<_> = FORMATS.iter().map(|format| format.name).collect();
        format!("--layout: there is no layout `{name}`; choose from {}", names.join(", "))
    })
}

fn recognised_format(files: &Files, tokenizer: &Tokenizer) -> Result<&'static Format> {
    for format in FORMATS {
        if (format.recognises)(files, tokenizer)? {
            return Ok(format);
        }
    }
    anyhow::bail!(
        "this is not a decision checkpoint and it has no chat template; \
         use an instruction-tuned model, or read it as plain text with `--layout decider`"
    )
}

impl Default for Surface {
    /// Causal prompts of one question each, with the API's own limits.
    fn default() -> Self {
        Self {
            layout: "",
            max_questions: MAX_QUESTIONS,
            max_options: MAX_OPTIONS,
            depends_on_siblings: false,
            temperatures: serde_json::Value::Null,
            token_ceiling: None,
            default_max_tokens: None,
            readout_head: None,
            round_readout_to_bf16: false,
            bidirectional: false,
            release_date: None,
        }
    }
}
