//! A layout turns a request into the prompts that a checkpoint was trained on, and turns their logits into
//! probabilities. Input is never truncated, and users' text never becomes a control token.
//!
//! A new layout is a module that defines a [`Format`], and its line in [`FORMATS`]. An [`embedding`] model reads no
//! prompts of that kind, and has a [`Reader`] of its own.

mod chat_state;
mod clef;
mod d3;
mod decider;
pub mod embedding;
mod error;
mod files;
mod instruct;
mod intern;
mod kev;
mod knowline;
mod landmarks;
mod laya;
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

use anyhow::{Context, Result, bail};
use gavel_protocol::{Content, Error, MAX_OPTIONS, MOST_QUESTIONS, Question, QuestionType, Request, Route};

use crate::row::Row;
use crate::tree::Usage;
pub use clef::{CONFIG as CLEF_CONFIG, WEIGHTS as CLEF_WEIGHTS};
pub use d3::READOUT;
use embedding::Embedder;
pub use error::PromptError;
pub use files::{FILES, Files};
use landmarks::FixedText;
pub use laya::CONFIG as LAYA_CONFIG;
pub use memory::{Allowance, parsing_bytes};
pub use readout::{Meaning, Readout, average};
use sink::RowSink;
use temperature::{Rule, Temperatures};
pub use tokenizer::FILE as TOKENIZER_FILE;
use tokenizer::{Encoder, Tokenizer};

/// These are tried in order, and the first that recognises a checkpoint is used.
const FORMATS: &[Format] = &[
    laya::FORMAT,
    clef::FORMAT,
    decider::CHAT,
    decider::PLAIN,
    d3::FORMAT,
    intern::FORMAT,
    knowline::FORMAT,
    kev::FORMAT,
    instruct::FORMAT,
];

/// The layout of a chat model that no family claims.
pub const GENERAL: &str = instruct::FORMAT.name;

/// What the operator may set.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The layout to use in place of the one that recognises the checkpoint.
    pub layout: Option<String>,
    /// Replaces the checkpoint's temperature for these types.
    pub temperatures: BTreeMap<QuestionType, f64>,
    pub max_tokens: Option<usize>,
}

/// Turns requests into one checkpoint's rows.
pub enum Reader {
    Prompts(Box<Prompter>),
    Texts(Box<Embedder>),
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
    /// Which form of the layout's prompts is written, where a folder's name can decide that. It is often empty.
    pub variant: &'static str,
    pub max_questions: usize,
    pub max_options: usize,
    /// Whether an answer can change with the other questions of its request.
    pub depends_on_siblings: bool,
    /// Whether the model is shown a question's instructions.
    pub reads_instructions: bool,
    /// The temperature of each question type: a number, or a rule if it varies.
    pub temperatures: serde_json::Value,
    /// A length that no prompt may pass, whatever `--max-tokens` says.
    pub token_ceiling: Option<usize>,
    /// Replaces the default of `--max-tokens`.
    pub default_max_tokens: Option<usize>,
    pub usage: Usage,
    pub head: HeadKind,
    pub round_readout_to_bf16: bool,
    /// Whether rows have `block_ends`.
    pub bidirectional: bool,
    /// YYYY-MM-DD.
    pub release_date: Option<String>,
}

/// The head that turns the hidden states of a layout's rows into logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeadKind {
    /// The language model's own head, whose labels are tokens.
    Language,
    /// A matrix in this file, whose labels are its rows.
    Readout(&'static str),
    /// These three score forms.
    Laya,
    Kev,
    Clef,
    /// It gives a vector for each row, and no logits.
    Pooled,
}

/// How to recognise a layout's checkpoints, and how to load it for one.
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
    /// Refuses a request that the layout cannot express for a reason that [`Surface`] has no limit for.
    fn check(&self, _request: &Request) -> Result<(), Error> {
        Ok(())
    }

    /// Counts the rows that `write` adds for these of a request's questions.
    fn count_rows(&self, orderings: Option<usize>, questions: &[&Question]) -> usize {
        questions.iter().map(|question| orderings::count(orderings, question)).sum()
    }

    /// Adds the rows of a request that has passed `check`. The memory for rendering the request as text is
    /// already reserved, and `encoder` tracks what is left.
    fn write(&self, encoder: &mut Encoder, request: &Request, sink: &mut RowSink) -> Result<(), PromptError>;

    /// Gives the writer of bare prompts. A layout that puts several questions in one prompt has none.
    fn bare(&self) -> Option<&dyn BareLayout> {
        None
    }
}

/// Writes *bare* prompts, which hold a state and one question's instructions, and no options. Fitted heads read
/// their last hidden state, so the text of these prompts is part of the format of a fitted file.
trait BareLayout {
    /// Gives `add` one row for each of `instructions`, with one read that has no labels.
    fn write_bare(
        &self,
        encoder: &mut Encoder,
        state: &Content,
        instructions: &[Option<&Content>],
        add: AddRow,
    ) -> Result<(), PromptError>;
}

type AddRow<'a> = &'a mut dyn FnMut(Row) -> Result<(), PromptError>;

impl Reader {
    pub fn surface(&self) -> &Surface {
        match self {
            Self::Prompts(prompter) => prompter.surface(),
            Self::Texts(embedder) => embedder.surface(),
        }
    }

    pub fn prompter(&self) -> Option<&Prompter> {
        if let Self::Prompts(prompter) = self { Some(prompter) } else { None }
    }

    pub fn embedder(&self) -> Option<&Embedder> {
        if let Self::Texts(embedder) = self { Some(embedder) } else { None }
    }
}

impl Prompter {
    pub fn load(files: &Files, options: &Options) -> Result<Self> {
        let named = options.layout.as_deref().map(named_format).transpose()?;
        let mut tokenizer =
            Tokenizer::load(&files.tokenizer_folder, &files.tokenizer_config, options.max_tokens)?;
        let format = match named {
            Some(format) => format,
            None => recognised_format(files, &tokenizer)?,
        };
        let Loaded { layout, temperature, surface } = (format.load)(files, &mut tokenizer)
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

    pub fn has_bare_prompts(&self) -> bool {
        self.layout.bare().is_some()
    }

    /// Counts the rows that `write` would give, without building any.
    pub fn count_rows(&self, request: &Request, is_bare: &[bool]) -> Result<usize, Error> {
        self.check(request, is_bare)?;
        let (bare, usual) = split_questions(request, is_bare);
        Ok(bare.len() + self.layout.count_rows(request.orderings, &usual))
    }

    /// Hands each row to `sink` as soon as it is built, and stops at the sink's first error.
    ///
    /// It gives up before it would use more memory than `allowance`, not counting the rows that it has handed
    /// over. The sink must still refuse a row that is too long: only text that is too costly to count exactly
    /// is refused here.
    ///
    /// `is_bare` has a flag for each question, and may be empty if none is set. A flagged question is
    /// answered by a fitted head, so it gets no row here and no place in the readout.
    pub fn write(
        &self,
        request: &Request,
        is_bare: &[bool],
        allowance: &Allowance,
        sink: AddRow,
    ) -> Result<Readout, PromptError> {
        let mut encoder = Encoder::new(&self.tokenizer, allowance);
        encoder.set_aside(memory::rendering_bytes(request) + Readout::building_bytes(request))?;
        self.check(request, is_bare)?;
        let mut pass_on = |row| sink(self.fixed_text.mark(row));
        let mut sink = RowSink::new(request, is_bare, &self.temperatures, &mut pass_on);
        if !split_questions(request, is_bare).1.is_empty() {
            self.layout.write(&mut encoder, request, &mut sink)?;
        }
        Ok(sink.finish())
    }

    /// Hands `sink` a bare prompt for each of `instructions`, within the same limits as [`Self::write`].
    pub fn write_bare(
        &self,
        state: &Content,
        instructions: &[Option<&Content>],
        allowance: &Allowance,
        sink: AddRow,
    ) -> Result<(), PromptError> {
        let layout = self.layout.bare().expect("the caller has asked `has_bare_prompts`");
        let mut encoder = Encoder::new(&self.tokenizer, allowance);
        encoder.set_aside(memory::bare_rendering_bytes(state, instructions))?;
        layout.write_bare(&mut encoder, state, instructions, &mut |row| sink(self.fixed_text.mark(row)))
    }

    fn check(&self, request: &Request, is_bare: &[bool]) -> Result<(), Error> {
        let Surface { layout, max_questions, max_options, .. } = self.surface;
        let count = request.questions.len();
        if request.route == Route::SystemOne && count > max_questions {
            return Err(Error::invalid(format!(
                "questions: has {count}; the `{layout}` layout reads at most {max_questions}, in one prompt"
            )));
        }
        for (index, question) in request.questions.iter().enumerate() {
            let count = question.criteria.option_count();
            if count > max_options && is_bare.get(index) != Some(&true) {
                return Err(Error::invalid(format!(
                    "{}.criteria: has {count}; this model reads at most {max_options} options per choice",
                    request.field_of(index)
                )));
            }
        }
        self.layout.check(request)
    }
}

/// Separates the questions that get bare prompts from the others.
fn split_questions<'a>(request: &'a Request, is_bare: &[bool]) -> (Vec<&'a Question>, Vec<&'a Question>) {
    let mut is_bare = is_bare.iter();
    request.questions.iter().partition(|_| is_bare.next() == Some(&true))
}

fn named_format(name: &str) -> Result<&'static Format> {
    FORMATS.iter().find(|format| format.name == name).with_context(|| {
        let names: Vec<_> = FORMATS.iter().map(|format| format.name).chain([embedding::LAYOUT]).collect();
        format!("--layout: there is no layout `{name}`; choose from {}", names.join(", "))
    })
}

fn recognised_format(files: &Files, tokenizer: &Tokenizer) -> Result<&'static Format> {
    for format in FORMATS {
        if format.name == GENERAL
            && let Some(file) = files.decision_model_file()
        {
            bail!(
                "it has {file}, as a decision model does, but not the file that marks its family; copy or download \
                 the whole checkpoint, or name its layout with --layout"
            );
        }
        if (format.recognises)(files, tokenizer)? {
            return Ok(format);
        }
    }
    bail!(
        "this is not a decision checkpoint and it has no chat template; \
         use an instruction-tuned model, or read it as plain text with `--layout decider`"
    )
}

impl Default for Surface {
    /// Causal prompts of one question each, with the API's own limits.
    fn default() -> Self {
        Self {
            layout: "",
            variant: "",
            max_questions: MOST_QUESTIONS,
            max_options: MAX_OPTIONS,
            depends_on_siblings: false,
            reads_instructions: true,
            temperatures: serde_json::Value::Null,
            token_ceiling: None,
            default_max_tokens: None,
            usage: Usage::CommonStartOnce,
            head: HeadKind::Language,
            round_readout_to_bf16: false,
            bidirectional: false,
            release_date: None,
        }
    }
}
