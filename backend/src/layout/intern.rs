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
//!
//! The prompt follows `compile_row` in intern_decision_mlx's _ref.py.

use std::borrow::Cow;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use gavel_protocol::{Content, Criteria, Error, Question, Request, Route, Style};

use super::orderings::{self, ShownQuestion};
use super::python::{pystr, trim_end};
use super::temperature::{Rule, Temperature};
use super::tokenizer::{Encoder, Tokenizer};
use super::{Files, Format, Layout, Loaded, PromptError, RowSink, Surface};
use crate::row::{Read, Row};

pub const FORMAT: Format =
    Format { name: "intern", recognises: |_, tokenizer| Ok(tokenizer.marker(MARKER).is_some()), load };

/// The makers' script. It is never run, but it is the only file that holds the checkpoint's temperature.
pub const SCRIPT: &str = "inference.py";
const MARKER: &str = "<decision>";
/// The most questions in one prompt. The routes that allow more put them in *packs* of this many.
const MAX_QUESTIONS: usize = 16;
const DEFAULT_MAX_TOKENS: usize = 8192;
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
        // Qwen's chat template drops an assistant's text up to `</think>`. The names stand in that text, so
        // no checkpoint was trained on a name that holds it. The other routes do not show names to the model.
        if request.route == Route::SystemOne
            && let Some(index) =
                request.questions.iter().position(|question| question.id.contains("</think>"))
        {
            return Err(Error::invalid(format!(
                "{}: this model reads question names, and cannot read `</think>` in one; rename it",
                request.field_of(index)
            )));
        }
        Ok(())
    }

    fn count_rows(&self, orderings: Option<usize>, questions: &[&Question]) -> usize {
        let packs = questions.chunks(MAX_QUESTIONS);
        packs.map(|pack| orderings::count_waves(orderings, pack.iter().copied())).sum()
    }

    fn write(&self, encoder: &mut Encoder, request: &Request, sink: &mut RowSink) -> Result<(), PromptError> {
        let tokenizer = encoder.tokenizer();
        // Qwen's patterns always end a word at this last line break, so the rest can be tokenized apart.
        let opening = format!(
            "<|im_start|>system\n{SYSTEM}<|im_end|>\n<|im_start|>user\n\
             Return one answer for every field using the supplied answer symbols.\n\n## State\n{}\n",
            tokenizer.quote(&request.state.to_json(Style::Indent(2)))
        );
        let prefix: Arc<[u32]> = encoder.markup(&opening)?.into();
        for wave in orderings::waves(request.orderings, &request.questions) {
            for pack in wave.chunks(MAX_QUESTIONS).filter(|pack| pack.iter().any(|shown| shown.is_read)) {
                let suffix = encoder.markup(&ending(tokenizer, request.route, pack))?;
                let markers = (0..suffix.len()).filter(|&at| suffix[at] == self.marker);
                let mut reads = Vec::new();
                let mut meanings = Vec::new();
                for (shown, marker_at) in pack.iter().zip(markers) {
                    if shown.is_read {
                        let labels = self.symbols[..shown.question.criteria.option_count()].to_vec();
                        // The token before the marker predicts the symbol that would stand in its place.
                        reads.push(Read::labels(prefix.len() + marker_at - 1, labels));
                        meanings.push(shown.options());
                    }
                }
                sink.add(Row { prefix: prefix.clone(), suffix, reads, ..Row::default() }, meanings)?;
            }
        }
        Ok(())
    }
}

/// Writes the markup after the state: the schema, and the answer's skeleton.
fn ending(tokenizer: &Tokenizer, route: Route, pack: &[ShownQuestion]) -> String {
    let mut schema = String::new();
    let mut fields = Vec::new();
    for (number, shown) in (1..).zip(pack) {
        let question = shown.question;
        let name = if route == Route::SystemOne { question.id.clone() } else { format!("q{number}") };
        schema += &format!("\n{name}: {}", question.instructions.as_ref().map(pystr).unwrap_or_default());
        for (symbol, (key, description)) in SYMBOLS.chars().zip(options(shown)) {
            schema += &format!("\n    {symbol} = {key}: {description}");
        }
        let name = tokenizer.quote(&Content::String(name).to_json(Style::Line));
        fields.push(format!("    {name}: \"{MARKER}\""));
    }
    // The schema ends the user's turn, which Qwen's chat template trims.
    format!(
        "## Decision schema{}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n{{\n{}\n}}<|im_end|>\n",
        tokenizer.quote(trim_end(&schema)),
        fields.join(",\n")
    )
}

/// Gives each option's key and description. As in `_options` in _ref.py, a null description reads `None`.
fn options<'a>(shown: &ShownQuestion<'a>) -> Vec<(String, Cow<'a, str>)> {
    match &shown.question.criteria {
        Criteria::Choice(options) => {
            shown.in_order(options).map(|(key, description)| (key.clone(), pystr(description))).collect()
        }
        Criteria::Score(levels) => {
            levels.iter().enumerate().map(|(index, level)| (index.to_string(), pystr(level))).collect()
        }
        Criteria::Noul { no, yes } => vec![
            ("no".into(), no.as_ref().map_or(NO.into(), pystr)),
            ("yes".into(), yes.as_ref().map_or(YES.into(), pystr)),
        ],
    }
}

fn load(files: &Files, tokenizer: &mut Tokenizer) -> Result<Loaded> {
    // The makers' server uses `AutoTokenizer` of transformers 5.14.1, which takes the class that the checkpoint names.
    tokenizer.split_as_its_class_does()?;
    tokenizer.require_markers(&["<|im_start|>", "<|im_end|>", "<think>", "</think>"])?;
    let marker =
        tokenizer.marker(MARKER).with_context(|| format!("its tokenizer has no `{MARKER}` token"))?;
    ensure!(
        (marker as usize) < files.vocabulary,
        "`{MARKER}` is token {marker}, outside the embedding table of {} tokens",
        files.vocabulary
    );
    let mut encoder = Encoder::unlimited(tokenizer);
    let mut symbols = Vec::new();
    for symbol in SYMBOLS.chars() {
        match encoder.text(&symbol.to_string())?[..] {
            [id] => symbols.push(id),
            _ => bail!("its tokenizer does not have one token for the symbol {symbol}"),
        }
    }
    let surface = Surface {
        max_questions: MAX_QUESTIONS,
        max_options: SYMBOLS.len(),
        depends_on_siblings: true,
        default_max_tokens: Some(DEFAULT_MAX_TOKENS),
        ..Surface::default()
    };
    let temperature = Rule::fixed(default_temperature(&files.folder.text(SCRIPT)?)?.get());
    Ok(Loaded { layout: Box::new(Intern { marker, symbols }), temperature, surface })
}

/// Reads the number that the script last assigns to `DEFAULT_TEMPERATURE`.
fn default_temperature(script: &str) -> Result<Temperature> {
    let mut value: Option<f64> = None;
    for line in script.lines() {
        let Some(after_name) = line.strip_prefix("DEFAULT_TEMPERATURE") else { continue };
        let Some((annotation, assigned)) = after_name.split_once('=') else { continue };
        // Anything but a type annotation before the `=` makes it another name.
        if annotation.trim().is_empty() || annotation.trim().starts_with(':') {
            let without_comment = assigned.split_once('#').map_or(assigned, |(code, _)| code);
            value = without_comment.trim().parse().ok();
        }
    }
    let value = value.with_context(|| format!("{SCRIPT} has no line `DEFAULT_TEMPERATURE = NUMBER`"))?;
    Temperature::try_from(value).with_context(|| format!("{SCRIPT}: DEFAULT_TEMPERATURE is not valid"))
}
