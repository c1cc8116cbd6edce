//! Laya: one bidirectional prompt for each question, with each option scored at the mask token before it.
//!
//! ```text
//! [CLS]{TYPE} question: {INSTRUCTIONS}[SEP][MASK] {OPTION}[MASK] {OPTION}[SEP]{STATE}[SEP]
//! ```
//!
//! It follows `build_sequence` in laya's common.py, but refuses whatever that would cut.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use gavel_protocol::{Content, Criteria, Error, QuestionType, Request, excerpt};
use serde::Deserialize;
use serde_json::Value;

use super::orderings::{self, ShownQuestion};
use super::python::{text_or_json, trim};
use super::temperature::{BUCKETS, Rule};
use super::tokenizer::{Encoder, Tokenizer};
use super::{
    AddRow, BareLayout, Files, Format, HeadKind, Layout, Loaded, PromptError, RowSink, Surface, settings,
    template,
};
use crate::row::{Field, Form, Read, Row};
use crate::tree::Usage;

pub const FORMAT: Format = Format { name: "laya", recognises: |files, _| Ok(files.folder.has(CONFIG)), load };
pub const CONFIG: &str = "rl_agent_config.json";

const NO: &str = "no, the statement does not hold";
const YES: &str = "yes, the statement holds";
/// The most tokens of an option after its mask.
const OPTION_TOKENS: usize = 48;
/// What the options are meant to leave of `head_max_len` for the instructions.
const INSTRUCTIONS_SHARE: usize = 16;
/// However many options there are, each may have this many tokens with its mask.
const MIN_OPTION_TOKENS: usize = 4;
const MIN_INSTRUCTIONS_TOKENS: usize = 8;

#[derive(Deserialize)]
#[serde(default)]
struct Config {
    max_len: usize,
    head_max_len: usize,
    /// The temperatures of a choice, a score and a noul.
    temperature: [Value; 3],
    temperature_by_options: Option<BTreeMap<String, Value>>,
    option_layout: Option<String>,
}

struct Laya {
    cls: u32,
    sep: u32,
    mask: u32,
    mask_text: String,
    /// The tokens that a question's instructions and options share.
    question_budget: usize,
}

impl Layout for Laya {
    fn check(&self, request: &Request) -> Result<(), Error> {
        let is_blank = |instructions: &Content| match instructions {
            Content::Null => true,
            Content::String(text) => trim(text).is_empty(),
            Content::Array(items) => items.is_empty(),
            Content::Object(entries) => entries.is_empty(),
            Content::Bool(_) | Content::Number(_) => false,
        };
        match request
            .questions
            .iter()
            .position(|question| question.instructions.as_ref().is_none_or(is_blank))
        {
            Some(index) => Err(Error::invalid(format!(
                "{}.instructions: this model needs them; say what is asked",
                request.field_of(index)
            ))),
            None => Ok(()),
        }
    }

    fn write(&self, encoder: &mut Encoder, request: &Request, sink: &mut RowSink) -> Result<(), PromptError> {
        let state = self.tokens(encoder, &text_or_json(&request.state))?;
        for shown in orderings::waves(request.orderings, &request.questions).flatten() {
            if sink.wants(&shown) {
                let row = self.row(encoder, &state, &shown, &request.field_of(shown.index))?;
                sink.add(row, vec![shown.options()])?;
            }
        }
        Ok(())
    }

    fn bare(&self) -> Option<&dyn BareLayout> {
        Some(self)
    }
}

/// `[CLS]question: {INSTRUCTIONS}[SEP]{STATE}[SEP]`, read at its first token.
impl BareLayout for Laya {
    fn write_bare(
        &self,
        encoder: &mut Encoder,
        state: &Content,
        instructions: &[Option<&Content>],
        add: AddRow,
    ) -> Result<(), PromptError> {
        let state = self.tokens(encoder, &text_or_json(state))?;
        for instructions in instructions {
            let asked = self.tokens(
                encoder,
                &format!("question: {}", instructions.map(text_or_json).unwrap_or_default()),
            )?;
            let suffix = [&[self.cls], &asked[..], &[self.sep], &state, &[self.sep]].concat();
            let reads = vec![Read::labels(0, Vec::new())];
            add(Row { block_ends: vec![suffix.len()], suffix, reads, ..Row::default() })?;
        }
        Ok(())
    }
}

impl Laya {
    /// Builds one question's row. `place` is the question's path in the request's body, for error messages.
    fn row(
        &self,
        encoder: &mut Encoder,
        state: &[u32],
        shown: &ShownQuestion,
        place: &str,
    ) -> Result<Row, PromptError> {
        let kind = shown.question.criteria.question_type();
        let instructions = shown.question.instructions.as_ref().map(text_or_json).unwrap_or_default();
        let mut tokens = vec![self.cls];
        self.append(encoder, &mut tokens, &format!("{} question: {instructions}", kind.name()))?;
        let question = 1..tokens.len();
        tokens.push(self.sep);
        let mut masks = Vec::new();
        let mut lengths = Vec::new();
        for (name, text) in options(shown) {
            let mask = tokens.len();
            tokens.push(self.mask);
            self.append(encoder, &mut tokens, &format!(" {name}{text}"))?;
            masks.push(mask..mask + 1);
            lengths.push((name, tokens.len() - mask));
        }
        tokens.push(self.sep);

        let room = encoder.max_tokens().saturating_sub(tokens.len() + 1);
        let excess = self.question_excess(place, question.len(), &lengths).or_else(|| {
            (state.len() > room).then(|| {
                format!(
                    "state: has {} tokens, and the maximum context length of {} leaves {room} beside {place}; \
                     shorten the state or the question, or raise --max-tokens",
                    state.len(),
                    encoder.max_tokens()
                )
            })
        });
        tokens.extend(state.iter().chain([&self.sep]));
        let form = Form { fields: vec![Field { kind, question, options: masks }], sees_every_token: true };
        Ok(Row {
            block_ends: vec![tokens.len()],
            excess: excess.as_deref().map(Error::too_many_tokens),
            ..Row::with_form([].into(), tokens, form)
        })
    }

    /// Gives the refusal for a question that laya's `build_head` would truncate. Each option comes as its
    /// name, and its length with its mask.
    fn question_excess(
        &self,
        place: &str,
        instructions: usize,
        options: &[(String, usize)],
    ) -> Option<String> {
        let budget = self.question_budget;
        let total: usize = options.iter().map(|(_, length)| length).sum();
        let share = (budget.saturating_sub(INSTRUCTIONS_SHARE) / options.len()).max(MIN_OPTION_TOKENS);
        let longer_than = |most: usize| options.iter().find(|(_, length)| *length > most);
        if let Some((name, length)) = longer_than(OPTION_TOKENS + 1) {
            return Some(format!(
                "{place}.criteria: `{}` has {} tokens, and this model reads {OPTION_TOKENS} of an option; shorten it",
                excerpt(name),
                length - 1
            ));
        }
        if total + INSTRUCTIONS_SHARE > budget && longer_than(share).is_some() {
            return Some(format!(
                "{place}.criteria: the options have {total} tokens together, and this model reads {}; shorten them \
                 or use fewer",
                budget.saturating_sub(INSTRUCTIONS_SHARE)
            ));
        }
        let room = budget.saturating_sub(total).max(MIN_INSTRUCTIONS_TOKENS);
        (instructions > room).then(|| {
            format!(
                "{place}.instructions: they have {instructions} tokens, and this model reads {room} beside these \
                 options; shorten them or the options"
            )
        })
    }

    fn tokens(&self, encoder: &mut Encoder, text: &str) -> Result<Vec<u32>, PromptError> {
        let mut tokens = Vec::new();
        self.append(encoder, &mut tokens, text)?;
        Ok(tokens)
    }

    fn append(&self, encoder: &mut Encoder, tokens: &mut Vec<u32>, text: &str) -> Result<(), PromptError> {
        encoder.append_text(tokens, &text.replace(&self.mask_text, " "))
    }
}

/// Gives each option's name, and the text that follows the name.
fn options(shown: &ShownQuestion) -> Vec<(String, String)> {
    let after_name = |text: &Content| format!(": {}", text_or_json(text));
    match &shown.question.criteria {
        Criteria::Choice(options) => {
            let text = |text: &Content| if text.is_blank() { String::new() } else { after_name(text) };
            shown.in_order(options).map(|(name, description)| (name.clone(), text(description))).collect()
        }
        Criteria::Score(levels) => levels
            .iter()
            .enumerate()
            .map(|(index, level)| (format!("level {index}"), after_name(level)))
            .collect(),
        Criteria::Noul { no, yes } => {
            let side = |name: &str, text: &Option<Content>, default: &str| {
                (
                    name.into(),
                    after_name(text.as_ref().filter(|text| !text.is_blank()).unwrap_or(&default.into())),
                )
            };
            vec![side("false", no, NO), side("true", yes, YES)]
        }
    }
}

fn load(files: &Files, tokenizer: &mut Tokenizer) -> Result<Loaded> {
    let config: Config = settings::read(files.folder, CONFIG)?;
    ensure!(
        config.option_layout.as_deref().is_none_or(|layout| layout == "sequential"),
        "{CONFIG}: only the `option_layout` `sequential` is supported"
    );
    let named = template::special_tokens(&files.tokenizer_folder, &files.tokenizer_config)?;
    let marker = |name: &str| {
        let text = named.get(name).with_context(|| format!("its tokenizer_config.json names no `{name}`"))?;
        tokenizer.marker(text).with_context(|| format!("its tokenizer has no `{text}` token"))
    };
    let [cls, sep, mask] = [marker("cls_token")?, marker("sep_token")?, marker("mask_token")?];
    tokenizer.read_unmarked_tokens_as_words(&[cls, sep, mask])?;
    let mask_text = named["mask_token"].clone();
    let surface = Surface {
        default_max_tokens: Some(config.max_len),
        // Its rows have no prefix, so each counts in full.
        usage: Usage::PrefixOnce,
        head: HeadKind::Laya,
        bidirectional: true,
        ..Surface::default()
    };
    let layout = Laya { cls, sep, mask, mask_text, question_budget: config.head_max_len };
    Ok(Loaded { layout: Box::new(layout), temperature: config.temperature_rule(), surface })
}

impl Config {
    fn temperature_rule(&self) -> Rule {
        let of_bucket = |name: String| self.temperature_by_options.as_ref()?.get(&name);
        let kinds = [QuestionType::Choice, QuestionType::Score, QuestionType::Noul];
        let by_type = kinds.into_iter().zip(&self.temperature).map(|(kind, own)| {
            (
                kind,
                BUCKETS.map(|(bucket, _)| {
                    clamped(of_bucket(format!("{}:{bucket}", kind.name())).unwrap_or(own))
                }),
            )
        });
        Rule::ByBuckets(by_type.collect())
    }
}

/// This follows `clamp_temperature` in laya's common.py.
fn clamped(temperature: &Value) -> f64 {
    let number = temperature.as_f64().or_else(|| temperature.as_str()?.trim().parse().ok());
    number.filter(|number| number.is_finite()).map_or(1.0, |number| number.clamp(0.5, 5.0))
}

impl Default for Config {
    fn default() -> Self {
        Self {
            max_len: 512,
            head_max_len: 192,
            temperature: [1; 3].map(Value::from),
            temperature_by_options: None,
            option_layout: None,
        }
    }
}
