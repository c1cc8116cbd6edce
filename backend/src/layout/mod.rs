//! Layouts: a request becomes the rows that a checkpoint was trained to read, and their logits become
//! distributions. Input is never cut, and users' text never becomes a control token.
//!
//! A new layout is a file that defines a [`Format`], and its line in [`FORMATS`].

mod chat_state;
mod d3;
mod decider;
mod frame;
mod instruct;
mod intern;
mod knowline;
mod orderings;
mod python;
mod readout;
mod temperature;
mod template;
mod tokenizer;

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use gavel_protocol::{Error, MAX_OPTIONS, MAX_QUESTIONS, QuestionType, Request, Route};

use crate::{folder::Folder, row::Row};
use readout::Plan;
pub use readout::{Readout, average};
use temperature::{Rule, Temperatures};
use tokenizer::Tokenizer;

/// The first that recognises a checkpoint reads it.
const FORMATS: &[Format] =
    &[decider::CHAT, decider::PLAIN, d3::FORMAT, intern::FORMAT, knowline::FORMAT, instruct::FORMAT];

/// Every small file that a layout or a tokenizer reads, or is recognised by.
pub const FILES: &[&str] = &[
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    d3::CONFIG,
    decider::CONFIG,
    intern::SCRIPT,
    knowline::SCRIPT,
    knowline::TEMPERATURES,
];

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub layout: Option<String>,
    pub temperatures: BTreeMap<QuestionType, f64>,
    pub max_tokens: Option<usize>,
}

pub struct Allowance {
    pub bytes: u64,
    pub max_tokens: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum PromptError {
    #[error(transparent)]
    Refused(#[from] Error),
    #[error("writing the request's prompts would take more memory than is allowed")]
    NeedsMemory,
}

/// An upper bound on the heap that parsing this JSON of a `Request` takes and keeps.
pub fn parsing_bytes(request_json: &str) -> u64 {
    let structure = request_json.bytes().filter(|byte| b"[{,:".contains(byte)).count() as u64;
    8192 + 6 * request_json.len() as u64 + 320 * structure
}

/// One checkpoint's tokenizer, layout and temperatures.
pub struct Prompter {
    tokenizer: Tokenizer,
    layout: Box<dyn Layout>,
    temperatures: Temperatures,
    surface: Surface,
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
    /// The file whose rows labels index, in place of the language model's head.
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
    recognises: fn(&Folder, &Tokenizer) -> Result<bool>,
    load: fn(&Folder, &mut Tokenizer) -> Result<Loaded>,
}

struct Loaded {
    layout: Box<dyn Layout>,
    temperature: Rule,
    /// The reader fills in the layout's name and temperatures.
    surface: Surface,
}

trait Layout: Send + Sync {
    /// Refuses what the layout cannot express, beyond the limits of its surface.
    fn check(&self, _request: &Request) -> Result<(), Error> {
        Ok(())
    }

    /// How many rows `write` adds.
    fn count_rows(&self, request: &Request) -> usize {
        request.questions.iter().map(|question| orderings::count(request, question)).sum()
    }

    fn write(&self, tokenizer: &Tokenizer, request: &Request, plan: &mut Plan) -> Result<(), PromptError>;
}

impl Prompter {
    pub fn load(folder: &Folder, settings: &Options, _vocabulary: usize) -> Result<Self> {
        let named = settings.layout.as_deref().map(named_format).transpose()?;
        let mut tokenizer = Tokenizer::load(folder, settings.max_tokens)?;
        let format = named.map_or_else(|| recognised_format(folder, &tokenizer), Ok)?;
        let Loaded { layout, temperature, surface } = (format.load)(folder, &mut tokenizer)
            .with_context(|| format!("this checkpoint cannot be read in the `{}` layout", format.name))?;
        let temperatures = Temperatures::new(temperature, &settings.temperatures)?;
        let surface = Surface { layout: format.name, temperatures: temperatures.describe(), ..surface };
        Ok(Self { tokenizer, layout, temperatures, surface })
    }

    pub fn surface(&self) -> &Surface {
        &self.surface
    }

    /// How many rows `plan` would give, without building any.
    pub fn count_rows(&self, request: &Request) -> Result<usize, Error> {
        self.check(request)?;
        Ok(self.layout.count_rows(request))
    }

    /// Hands each row to `sink` as soon as it is built, and stops at the sink's first error.
    pub fn write(
        &self,
        request: &Request,
        _allowance: &Allowance,
        sink: &mut dyn FnMut(Row) -> Result<(), PromptError>,
    ) -> Result<Readout, PromptError> {
        self.check(request)?;
        let mut plan = Plan::new(request, &self.temperatures, sink);
        self.layout.write(&self.tokenizer, request, &mut plan)?;
        Ok(plan.finish())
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

fn recognised_format(folder: &Folder, tokenizer: &Tokenizer) -> Result<&'static Format> {
    for format in FORMATS {
        if (format.recognises)(folder, tokenizer)? {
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
