//! Intern-Decision: every question in one prompt, each read just before its `<decision>` marker.
//!
//! ```text
//! system     {SYSTEM}
//! user       Return one answer for every field using the supplied answer symbols.
//!
//!            ## State
//!            {STATE}
//!            ## Decision schema
//!            {NAME}: {INSTRUCTIONS}
//!                A = {KEY}: {DESCRIPTION}
//! assistant  {
//!                "{NAME}": "<decision>"
//!            }
//! ```

use std::borrow::Cow;

use anyhow::{Context, Result, ensure};
use gavel_protocol::{Content, Criteria, Error, Question, Request, Route, Style};
use serde_json::Value;

use super::orderings::{self, Shown};
use super::python::{pystr, trim_end};
use super::temperature::{self, Rule};
use super::tokenizer::Tokenizer;
use super::{Format, Layout, Loaded, Plan, PromptError, Surface};
use crate::folder::Folder;
use crate::row::{Read, Row};

pub const FORMAT: Format =
    Format { name: "intern", recognises: |_, tokenizer| Ok(tokenizer.marker(MARKER).is_some()), load };

/// Read as text, for its temperature.
pub const SCRIPT: &str = "inference.py";
const MARKER: &str = "<decision>";
const MAX_QUESTIONS: usize = 16;
const SYMBOLS: &str = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789";
const SYSTEM: &str = "You are a careful decision assistant. Use the state and decision schema in the user \
    message to make the requested decisions. For every field, choose exactly one answer symbol (e.g. A, B, \
    C, ...) from its listed options and return one valid JSON object mapping each field name to its chosen \
    symbol. Use the field names and symbols exactly as given. Do not include explanations, Markdown, or \
    extra text.";
const NO: &str = "The answer is no (negative, or disagree with the claim).";
const YES: &str = "The answer is yes (affirmative, or align with the claim).";

struct Intern {
    marker: u32,
    symbols: Vec<u32>,
}

impl Layout for Intern {
    fn check(&self, request: &Request) -> Result<(), Error> {
        // The makers' template cuts the answer's skeleton there, so no checkpoint has seen such a name.
        match request.questions.iter().position(|question| question.id.contains("</think>")) {
            Some(index) if request.route == Route::SystemOne => Err(Error::invalid(format!(
                "{}: this model reads question names, and cannot read `</think>` in one; rename it",
                request.field_of(index)
            ))),
            _ => Ok(()),
        }
    }

    fn count_rows(&self, request: &Request) -> usize {
        request.questions.chunks(MAX_QUESTIONS).map(|pack| orderings::count_waves(request, pack)).sum()
    }

    fn write(&self, tokenizer: &Tokenizer, request: &Request, plan: &mut Plan) -> Result<(), PromptError> {
        // Qwen's patterns always end a word at this last line break, so the rest can be tokenized apart.
        let opening = tokenizer.markup(&format!(
            "<|im_start|>system\n{SYSTEM}<|im_end|>\n<|im_start|>user\n\
             Return one answer for every field using the supplied answer symbols.\n\n## State\n{}\n",
            tokenizer.quote(&request.state.to_json(Style::Indent(2)))
        ))?;
        for wave in orderings::waves(request) {
            for pack in wave.chunks(MAX_QUESTIONS).filter(|pack| pack.iter().any(|shown| shown.is_read)) {
                let tokens =
                    [&opening[..], &tokenizer.markup(&ending(tokenizer, request.route, pack))?].concat();
                let markers = (opening.len()..tokens.len()).filter(|&at| tokens[at] == self.marker);
                let read = |(shown, at): (&Shown, usize)| {
                    let labels = self.symbols[..shown.question.criteria.option_count()].to_vec();
                    (Read { position: at - 1, labels }, shown.options())
                };
                let (reads, meanings): (_, Vec<_>) =
                    pack.iter().zip(markers).filter(|(shown, _)| shown.is_read).map(read).unzip();
                plan.add(
                    Row { prefix: Default::default(), suffix: tokens, reads, block_ends: Vec::new() },
                    meanings,
                )?;
            }
        }
        Ok(())
    }
}

/// The markup after the state: the schema, and the answer's skeleton.
fn ending(tokenizer: &Tokenizer, route: Route, pack: &[Shown]) -> String {
    let (mut schema, mut fields) = (String::new(), Vec::new());
    for (number, Shown { question, .. }) in (1..).zip(pack) {
        let name = if route == Route::SystemOne { question.id.clone() } else { format!("q{number}") };
        schema += &format!("\n{name}: {}", question.instructions.as_ref().map(pystr).unwrap_or_default());
        for (symbol, (key, description)) in SYMBOLS.chars().zip(options(question)) {
            schema += &format!("\n    {symbol} = {key}: {description}");
        }
        let name = tokenizer.quote(&Content::String(name).to_json(Style::Line));
        fields.push(format!("    {name}: \"{MARKER}\""));
    }
    format!(
        "## Decision schema{}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n{{\n{}\n}}<|im_end|>\n",
        tokenizer.quote(trim_end(&schema)),
        fields.join(",\n")
    )
}

fn options(question: &Question) -> Vec<(String, Cow<'_, str>)> {
    match &question.criteria {
        Criteria::Choice(options) => options.iter().map(|(key, text)| (key.clone(), pystr(text))).collect(),
        Criteria::Score(levels) => {
            levels.iter().enumerate().map(|(i, level)| (i.to_string(), pystr(level))).collect()
        }
        Criteria::Noul { no, yes } => vec![
            ("no".into(), no.as_ref().map_or(NO.into(), pystr)),
            ("yes".into(), yes.as_ref().map_or(YES.into(), pystr)),
        ],
    }
}

fn load(folder: &Folder, tokenizer: &mut Tokenizer) -> Result<Loaded> {
    tokenizer.split_as_its_class_does()?;
    tokenizer.require_markers(&["<|im_start|>", "<|im_end|>", "<think>", "</think>"])?;
    let marker =
        tokenizer.marker(MARKER).with_context(|| format!("its tokenizer has no `{MARKER}` token"))?;
    let config: Value = folder.json("config.json")?;
    let rows = config.get("text_config").unwrap_or(&config)["vocab_size"].as_u64().unwrap_or(u64::MAX);
    ensure!(
        u64::from(marker) < rows,
        "`{MARKER}` is token {marker}, outside the embedding table of {rows} rows"
    );
    let symbol = |symbol: char| match tokenizer.text(&symbol.to_string())?[..] {
        [id] => Ok(id),
        _ => anyhow::bail!("its tokenizer does not have one token for the symbol {symbol}"),
    };
    let layout = Intern { marker, symbols: SYMBOLS.chars().map(symbol).collect::<Result<_>>()? };
    let surface = Surface {
        max_questions: MAX_QUESTIONS,
        max_options: SYMBOLS.len(),
        depends_on_siblings: true,
        default_max_tokens: Some(8192),
        ..Surface::default()
    };
    Ok(Loaded { layout: Box::new(layout), temperature: default_temperature(folder)?, surface })
}

/// Only the makers' script holds it.
fn default_temperature(folder: &Folder) -> Result<Rule> {
    let script = folder.text(SCRIPT)?;
    let assignment =
        script.lines().filter_map(|line| line.strip_prefix("DEFAULT_TEMPERATURE")?.split_once('='));
    let mut own = assignment.filter(|(rest, _)| rest.trim().is_empty() || rest.trim().starts_with(':'));
    let value = own.next_back().and_then(|(_, value)| value.split('#').next()?.trim().parse().ok());
    let value = value.with_context(|| format!("{SCRIPT} has no line `DEFAULT_TEMPERATURE = NUMBER`"))?;
    temperature::positive(value, &format!("{SCRIPT}: DEFAULT_TEMPERATURE")).map(Rule::fixed)
}
