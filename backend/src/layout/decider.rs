//! Decider: one prompt for each question, or for each level of a score, read at its last token.
//!
//! ```text
//! Context:
//! {STATE}
//!
//! Question: {INSTRUCTIONS}
//! Options:
//! (A) {OPTION}
//! (B) {OPTION}
//! Answer: (
//! ```
//!
//! The chat form puts all but the last line in one user turn. Its makers tokenize the pieces apart.

use std::borrow::Cow;
use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use gavel_protocol::{Content, Criteria, Error, Question, Request};
use indexmap::IndexMap;
use regex::Regex;
use serde::Deserialize;
use serde_json::Value;

use super::python::text_or_json;
use super::temperature::{self, Rule};
use super::template::ChatTemplate;
use super::tokenizer::{Label, Tokenizer, label_ids};
use super::{Format, Layout, Loaded, Plan, PromptError, Surface, orderings};
use crate::{folder::Folder, row::Row};

pub const PLAIN: Format = Format {
    name: "decider",
    recognises: |folder, _| Ok(folder.has(CONFIG)),
    load: |folder, tokenizer| load(folder, tokenizer, false),
};

pub const CHAT: Format = Format {
    name: "decider-chat",
    recognises: |folder, _| Config::read(folder)?.is_chat(),
    load: |folder, tokenizer| load(folder, tokenizer, true),
};

pub const CONFIG: &str = "decider_config.json";
pub const NEUTRAL_QUESTION: &str = "Which answer fits the context?";
const CUE: &str = "Answer: (";
/// With more options than this, each label is put in as a token of its own.
const NARROW: usize = 10;
/// Arrays of this many items have their positions written in.
const INDEXED_FROM: usize = 8;

struct Decider {
    labels: Vec<Label>,
    isolated_levels: bool,
    /// The chat form's tokens before the context, and after the options.
    chat: Option<(Vec<u32>, Vec<u32>)>,
}

impl Layout for Decider {
    fn count_rows(&self, request: &Request) -> usize {
        let rows = |question| self.levels(question).map_or(orderings::count(request, question), <[_]>::len);
        request.questions.iter().map(rows).sum()
    }

    fn write(&self, tokenizer: &Tokenizer, request: &Request, plan: &mut Plan) -> Result<(), PromptError> {
        let mut context = self.chat.as_ref().map_or(Vec::new(), |(head, _)| head.clone());
        context.extend(tokenizer.text(&format!("Context:\n{}", text_or_json(&indexed(&request.state))))?);
        let row = |question: &str, options: &[String]| {
            let tokens = [&context[..], &self.ask(tokenizer, question, options)?].concat();
            Ok::<_, Error>(Row::read_at_end(
                Default::default(),
                tokens,
                label_ids(&self.labels, options.len()),
            ))
        };
        for shown in orderings::waves(request).flatten().filter(|shown| shown.is_read) {
            let question = instructions(&shown.question);
            let Some(levels) = self.levels(&shown.question) else {
                plan.add(row(&question, &options(&shown.question.criteria))?, [shown.options()])?;
                continue;
            };
            for level in levels.iter().map(text_or_json) {
                let level = without_number(&level);
                let question = format!("{question}\nProposed answer: {level}\nDoes the proposed answer fit?");
                plan.add(row(&question, &["no".into(), "yes".into()])?, [shown.level()])?;
            }
        }
        Ok(())
    }
}

impl Decider {
    /// The levels of a score that is read level by level.
    fn levels<'a>(&self, question: &'a Question) -> Option<&'a [Content]> {
        match &question.criteria {
            Criteria::Score(levels) if self.isolated_levels => Some(levels),
            _ => None,
        }
    }

    /// The tokens after the context.
    fn ask(&self, tokenizer: &Tokenizer, question: &str, options: &[String]) -> Result<Vec<u32>, Error> {
        let heading = format!("\n\nQuestion: {question}\nOptions:");
        let labelled = self.labels.iter().zip(options);
        let lines = || labelled.clone().map(|(label, option)| format!("\n({}) {option}", label.name));
        if self.chat.is_none() && options.len() <= NARROW {
            return tokenizer.text(&format!("{heading}{}\n{CUE}", String::from_iter(lines())));
        }
        let mut tokens = tokenizer.text(&heading)?;
        if options.len() <= NARROW {
            tokens.extend(tokenizer.text(&String::from_iter(lines()))?);
        } else {
            let opening = tokenizer.text("\n(")?;
            for (label, option) in labelled {
                tokens.extend(opening.iter().chain([&label.id]));
                tokens.extend(tokenizer.text(&format!(") {option}"))?);
            }
        }
        match &self.chat {
            Some((_, tail)) => tokens.extend(tail),
            None => tokens.extend(tokenizer.text(&format!("\n{CUE}"))?),
        }
        Ok(tokens)
    }
}

pub fn instructions(question: &Question) -> Cow<'_, str> {
    question
        .instructions
        .as_ref()
        .filter(|text| !text.is_blank())
        .map_or(NEUTRAL_QUESTION.into(), text_or_json)
}

pub fn options(criteria: &Criteria) -> Vec<String> {
    let described = |name: &str, description: Option<&Content>| match description {
        Some(description) if !description.is_blank() => format!("{name}: {}", text_or_json(description)),
        _ => name.to_owned(),
    };
    match criteria {
        Criteria::Choice(options) => options.iter().map(|(name, text)| described(name, Some(text))).collect(),
        Criteria::Noul { no, yes } => vec![described("no", no.as_ref()), described("yes", yes.as_ref())],
        Criteria::Score(levels) => levels
            .iter()
            .enumerate()
            .map(|(index, level)| format!("{index}: {}", text_or_json(level)))
            .collect(),
    }
}

fn without_number(level: &str) -> Cow<'_, str> {
    static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"^[\s\x1c-\x1f]*-?\d+[\s\x1c-\x1f]*:[\s\x1c-\x1f]*").expect("a valid pattern")
    });
    NUMBER.replace(level, "")
}

fn indexed(value: &Content) -> Content {
    let with_index = |(index, item): (usize, &Content)| {
        let mut entries = IndexMap::from([("_index".to_owned(), index.into())]);
        match indexed(item) {
            Content::Object(own) => entries.extend(own),
            other => entries.extend([("value".to_owned(), other)]),
        }
        Content::Object(entries)
    };
    match value {
        Content::Array(items) if items.len() < INDEXED_FROM => {
            Content::Array(items.iter().map(indexed).collect())
        }
        Content::Array(items) => Content::Array(items.iter().enumerate().map(with_index).collect()),
        Content::Object(entries) => {
            Content::Object(entries.iter().map(|(k, v)| (k.clone(), indexed(v))).collect())
        }
        other => other.clone(),
    }
}

fn load(folder: &Folder, tokenizer: &Tokenizer, chat: bool) -> Result<Loaded> {
    let config = Config::read(folder)?;
    ensure!(!config.flag("schema_first")?, "{CONFIG}: `schema_first` prompts are not supported");
    // These modes change nothing on this route, in Decider's own server either.
    for mode in ["neutralize_none", "schema_first_trained", "images"] {
        config.flag(mode)?;
    }
    let labels = tokenizer.labels("", "")?;
    ensure!(
        labels.get(NARROW - 1).is_some_and(|label| label.name == "J"),
        "its tokenizer does not have one token for each of the labels A to J"
    );
    let is_date = Regex::new(r"^[0-9]{4}-[0-9]{2}-[0-9]{2}$")?;
    let release_date =
        config.0["release_date"].as_str().filter(|date| is_date.is_match(date)).map(String::from);
    let surface = Surface { max_options: labels.len(), release_date, ..Surface::default() };
    let chat = chat.then(|| chat_frame(folder, tokenizer, &labels)).transpose()?;
    let layout = Decider { labels, isolated_levels: config.flag("isolated_levels")?, chat };
    Ok(Loaded { layout: Box::new(layout), temperature: config.temperature()?, surface })
}

fn chat_frame(folder: &Folder, tokenizer: &Tokenizer, labels: &[Label]) -> Result<(Vec<u32>, Vec<u32>)> {
    let (head, tail) = ChatTemplate::load(folder)?.around_user_turn()?;
    ensure!(
        tokenizer.labels(CUE, "")?.starts_with(&labels[..NARROW]),
        "its tokenizer does not keep the labels as single tokens after `{CUE}`"
    );
    let ending = [tokenizer.markup(&tail)?, tokenizer.text(CUE)?].concat();
    ensure!(ending == tokenizer.markup(&(tail + CUE))?, "the end of its chat template merges with `{CUE}`");
    Ok((tokenizer.markup(&head)?, ending))
}

/// Null where the checkpoint has no such file, which leaves every setting at its default.
struct Config(Value);

impl Config {
    fn read(folder: &Folder) -> Result<Self> {
        let settings: Option<serde_json::Map<_, _>> = folder.optional_json(CONFIG)?;
        Ok(Self(settings.map_or(Value::Null, Value::Object)))
    }

    fn get(&self, name: &str) -> Option<&Value> {
        self.0.get(name).filter(|value| !value.is_null())
    }

    fn flag(&self, name: &str) -> Result<bool> {
        let Some(value) = self.0.get(name) else { return Ok(false) };
        value.as_bool().with_context(|| format!("{CONFIG}: `{name}` must be true or false, not {value}"))
    }

    fn is_chat(&self) -> Result<bool> {
        match (self.get("layout"), self.flag("chat_template")?) {
            (None, chat) => Ok(chat),
            (Some(layout), _) if layout == "chat" => Ok(true),
            (Some(layout), false) if layout == "plain" => Ok(false),
            (Some(layout), true) if layout == "plain" => {
                bail!("{CONFIG}: `layout` is \"plain\" but `chat_template` is true; remove one of them")
            }
            (Some(layout), _) => {
                bail!("{CONFIG}: `layout` is {layout}; only \"plain\" and \"chat\" are supported")
            }
        }
    }

    fn temperature(&self) -> Result<Rule> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct ByOptions {
            a: f64,
            b: f64,
            min: Option<f64>,
        }
        let named = |name| format!("{CONFIG}: `{name}`");
        let otherwise = match self.0.get("temperature") {
            // Early checkpoints wrote the number as a string.
            Some(Value::String(text)) => {
                temperature::positive(text.trim().parse().unwrap_or(f64::NAN), &named("temperature"))?
            }
            Some(value) => temperature::from_json(value, &named("temperature"))?,
            None => 1.0,
        };
        let by_type = self
            .get("temperature_by_type")
            .map(|map| temperature::by_type(map, &named("temperature_by_type")));
        let by_type = by_type.transpose()?.unwrap_or_default();
        let Some(by_options) = self.get("temperature_by_options") else {
            return Ok(Rule::PerType { by_type, otherwise });
        };
        let name = named("temperature_by_options");
        ensure!(by_type.is_empty(), "{name} and `temperature_by_type` are both set; remove one of them");
        let ByOptions { a, b, min } =
            ByOptions::deserialize(by_options).with_context(|| format!("{name} is not valid"))?;
        Ok(Rule::ByOptions {
            a,
            b,
            min: temperature::positive(min.unwrap_or(0.05), &format!("{name}: `min`"))?,
        })
    }
}
