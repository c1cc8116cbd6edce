//! Clef: one causal prompt for the whole request, in which a head finds each question and each option.
//!
//! ```text
//! system     {SYSTEM}
//! user       STATE:
//!            {STATE}
//!
//!            SCHEMA FIELDS:
//!
//!            FIELD 1
//!            ID: {NAME}
//!            TYPE: {TYPE}
//!            INSTRUCTION: {INSTRUCTIONS}
//!            ALLOWED OPTIONS:
//!            OPTION 1: {"description":{TEXT},"option_id":{ID}}
//!            END FIELD
//! assistant  JOINT SCHEMA DECISIONS:
//! ```
//!
//! It follows `encode_record` in Cloudflare's joint_schema_model.py, which tokenizes each piece apart.

use std::borrow::Cow;
use std::ops::Range;

use anyhow::Result;
use gavel_protocol::{Content, Criteria, Error, Question, Request, Route, Style};

use super::readout::Meaning;
use super::temperature::Rule;
use super::tokenizer::{Encoder, Tokenizer};
use super::{Files, Format, HeadKind, Layout, Loaded, PromptError, RowSink, Surface};
use crate::row::{Field, Form, Row};

pub const FORMAT: Format = Format { name: "clef", recognises: |files, _| Ok(files.folder.has(CONFIG)), load };
pub const CONFIG: &str = "joint_head_config.json";
pub const WEIGHTS: &str = "joint_head.safetensors";

const DEFAULT_MAX_TOKENS: usize = 16_384;
const OPENING: &str = "<|im_start|>system\nRead the complete state and schema. Decide every field jointly. Each \
    answer must be exactly one of that field's allowed options.<|im_end|>\n<|im_start|>user\nSTATE:\n";
const CLOSING: &str = "\n<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\nJOINT SCHEMA DECISIONS:";
const YES: &str = "The proposition is true or the answer is yes.";
const NO: &str = "The proposition is false or the answer is no.";

struct Clef {
    opening: Vec<u32>,
    closing: Vec<u32>,
}

/// A prompt that is being written.
struct Prompt<'a, 't> {
    encoder: &'a mut Encoder<'t>,
    tokens: Vec<u32>,
}

impl Layout for Clef {
    fn check(&self, request: &Request) -> Result<(), Error> {
        let is_unnamed =
            |question: &Question| question.id.is_empty() && question.filled_instructions().is_none();
        match request.questions.iter().position(is_unnamed).filter(|_| request.route == Route::SystemOne) {
            Some(index) => Err(Error::invalid(format!(
                "{}: this model needs a question's instructions or its name; give either",
                request.field_of(index)
            ))),
            None => Ok(()),
        }
    }

    /// Options are sorted by name, so every order of them gives the same prompt.
    fn count_rows(&self, _: Option<usize>, questions: &[&Question]) -> usize {
        usize::from(!questions.is_empty())
    }

    fn write(&self, encoder: &mut Encoder, request: &Request, sink: &mut RowSink) -> Result<(), PromptError> {
        let mut prompt = Prompt { encoder, tokens: self.opening.clone() };
        prompt.add(&show(&request.state))?;
        let state_end = prompt.add("\n\nSCHEMA FIELDS:\n")?.start;
        let mut fields = Vec::new();
        let mut meanings = Vec::new();
        for (index, question) in request.questions.iter().enumerate() {
            // The other routes do not show names to the model.
            let name = if request.route == Route::SystemOne {
                question.id.clone()
            } else {
                format!("q{}", index + 1)
            };
            let (order, options): (Vec<_>, Vec<_>) = options(&question.criteria).into_iter().unzip();
            fields.push(prompt.add_field(index + 1, &name, question, &options)?);
            meanings.push(Meaning::Options { question: index, order });
        }
        let mut suffix = prompt.tokens.split_off(state_end);
        suffix.extend(&self.closing);
        sink.add(
            Row::with_form(prompt.tokens.into(), suffix, Form { fields, sees_every_token: true }),
            meanings,
        )
    }
}

impl Prompt<'_, '_> {
    /// Appends the text's tokens, and gives their positions.
    fn add(&mut self, text: &str) -> Result<Range<usize>, PromptError> {
        let start = self.tokens.len();
        self.encoder.append_text(&mut self.tokens, text)?;
        Ok(start..self.tokens.len())
    }

    fn add_field(
        &mut self,
        number: usize,
        name: &str,
        question: &Question,
        options: &[String],
    ) -> Result<Field, PromptError> {
        let kind = question.criteria.question_type();
        self.add(&format!("\nFIELD {number}\nID: {name}\nTYPE: {}\nINSTRUCTION: ", kind.name()))?;
        let question = self.add(&question.filled_instructions().map_or(name.into(), show))?;
        self.add("\nALLOWED OPTIONS:\n")?;
        let mut spans = Vec::new();
        for (number, option) in (1..).zip(options) {
            self.add(&format!("OPTION {number}: "))?;
            spans.push(self.add(option)?);
            self.add("\n")?;
        }
        self.add("END FIELD\n")?;
        Ok(Field { kind, question, options: spans })
    }
}

/// Gives each option's index in the request and its text, in the order that the prompt shows them.
fn options(criteria: &Criteria) -> Vec<(usize, String)> {
    let option = |id: &str, description: &Content| {
        let id = Content::from(id).to_json(Style::Compact);
        match description {
            Content::Null => format!(r#"{{"option_id":{id}}}"#),
            _ => format!(r#"{{"description":{},"option_id":{id}}}"#, sorted_json(description)),
        }
    };
    match criteria {
        Criteria::Choice(options) => {
            let mut sorted: Vec<_> = options.iter().enumerate().collect();
            sorted.sort_by_key(|(_, (name, _))| name);
            sorted
                .into_iter()
                .map(|(index, (name, description))| (index, option(name, description)))
                .collect()
        }
        Criteria::Score(levels) => levels
            .iter()
            .enumerate()
            .map(|(index, level)| (index, option(&index.to_string(), level)))
            .collect(),
        Criteria::Noul { no, yes } => vec![
            (1, option("true", yes.as_ref().unwrap_or(&YES.into()))),
            (0, option("false", no.as_ref().unwrap_or(&NO.into()))),
        ],
    }
}

fn show(value: &Content) -> Cow<'_, str> {
    match value {
        Content::String(text) => text.into(),
        _ => sorted_json(value).into(),
    }
}

/// Writes compact JSON, with the keys of every object in the order of their code points.
fn sorted_json(value: &Content) -> String {
    let mut json = String::new();
    write_sorted(&mut json, value);
    json
}

fn write_sorted(json: &mut String, value: &Content) {
    match value {
        Content::Array(items) => {
            json.push('[');
            for (index, item) in items.iter().enumerate() {
                json.extend((index > 0).then_some(','));
                write_sorted(json, item);
            }
            json.push(']');
        }
        Content::Object(entries) => {
            let mut sorted: Vec<_> = entries.iter().collect();
            sorted.sort_unstable_by_key(|(key, _)| *key);
            json.push('{');
            for (index, (key, entry)) in sorted.into_iter().enumerate() {
                json.extend((index > 0).then_some(','));
                json.push_str(&Content::from(key.as_str()).to_json(Style::Compact));
                json.push(':');
                write_sorted(json, entry);
            }
            json.push('}');
        }
        scalar => json.push_str(&scalar.to_json(Style::Compact)),
    }
}

fn load(_: &Files, tokenizer: &mut Tokenizer) -> Result<Loaded> {
    tokenizer.require_markers(&["<|im_start|>", "<|im_end|>"])?;
    tokenizer.normalize_as_qwen_does()?;
    let mut encoder = Encoder::unlimited(tokenizer);
    let layout = Clef { opening: encoder.markup(OPENING)?, closing: encoder.markup(CLOSING)? };
    let surface = Surface {
        depends_on_siblings: true,
        default_max_tokens: Some(DEFAULT_MAX_TOKENS),
        head: HeadKind::Clef,
        ..Surface::default()
    };
    Ok(Loaded { layout: Box::new(layout), temperature: Rule::fixed(1.0), surface })
}
