//! A checkpoint's chat template, run as transformers runs it, with thinking off and the date fixed.
//!
//! Turns go in as markup and markup comes out: see [`super::tokenizer`].

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow};
use gavel_protocol::{Content, Style};
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value};
use regex::Regex;
use serde_json::Value as Json;

use super::python::{self, pystr};
use super::tokenizer::{RESERVED, SLOT};
use crate::folder::Folder;

const NAME: &str = "chat template";
/// About a second's work. Gemma's template takes time quadratic in turns and in tool calls, and nothing
/// else runs meanwhile.
const MAX_STEPS: u64 = 30_000_000;

pub struct ChatTemplate(Environment<'static>);

impl ChatTemplate {
    pub fn exists(folder: &Folder) -> Result<bool> {
        Ok(source(folder)?.is_some())
    }

    pub fn load(folder: &Folder) -> Result<Self> {
        let source = source(folder)?.context("it has no chat template")?;
        let mut environment = like_jinja2();
        for file in ["special_tokens_map.json", "tokenizer_config.json"] {
            for (name, token) in folder.optional_json::<BTreeMap<String, Json>>(file)?.unwrap_or_default() {
                if let Some(text) =
                    token.as_str().or(token["content"].as_str()).filter(|_| name.ends_with("_token"))
                {
                    environment.add_global(name, text);
                }
            }
        }
        // These blocks only mark what a trainer learns from.
        let marks = Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")?;
        let source = marks.replace_all(&source, "${1}with${2}").into_owned();
        environment
            .add_template_owned(NAME, source)
            .map_err(|error| anyhow!("its chat template is not valid: {error}"))?;
        Ok(Self(environment))
    }

    /// The turns and the generation prompt, or why the template refuses them.
    pub fn render(&self, turns: &[Content]) -> Result<String, Error> {
        let messages: Value = turns.iter().map(to_value).collect();
        let context = minijinja::context! {
            messages, add_generation_prompt => true, enable_thinking => false, tools => (), documents => (),
        };
        self.0.get_template(NAME)?.render(context)
    }

    /// The markup before and after the content of a lone user turn, up to where the answer starts.
    pub fn around_user_turn(&self) -> Result<(String, String)> {
        let text = self.render(&[turn("user", SLOT.to_string())]);
        let text = text.map_err(|error| anyhow!("its chat template fails on one user turn: {error}"))?;
        let once = text.split_once(SLOT).filter(|(_, tail)| !tail.contains(SLOT));
        let (head, tail) = once.context("its chat template does not show a user turn exactly once")?;
        // A template without the switch leaves its thinking block open.
        let closing = match tail {
            _ if tail.ends_with("<think>\n") || tail.ends_with("<think>") => "</think>\n\n",
            _ if tail.ends_with("<|channel>thought\n") => "<channel|>",
            _ => "",
        };
        Ok((head.into(), format!("{tail}{closing}")))
    }
}

pub fn turn(role: &str, content: String) -> Content {
    Content::Object([("role".into(), role.into()), ("content".into(), Content::String(content))].into())
}

fn source(folder: &Folder) -> Result<Option<String>> {
    if let Some(source) = folder.optional_text("chat_template.jinja")? {
        return Ok(Some(source));
    }
    for file in ["tokenizer_config.json", "chat_template.json"] {
        let config: Json = folder.optional_json(file)?.unwrap_or_default();
        let named = config["chat_template"].as_array().into_iter().flatten();
        let default =
            named.filter(|entry| entry["name"] == "default").find_map(|entry| entry["template"].as_str());
        if let Some(source) = config["chat_template"].as_str().or(default) {
            return Ok(Some(source.into()));
        }
    }
    Ok(None)
}

fn like_jinja2() -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_debug(false);
    environment.set_fuel(Some(MAX_STEPS));
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    environment.set_unknown_method_callback(method);
    environment.set_formatter(|out, _, value| Ok(out.write_str(&to_text(value))?));
    environment.add_filter("string", |value: &Value| to_text(value));
    environment.add_filter("trim", |value: &Value, chars: Option<&str>| {
        let is_trimmed = |c| chars.map_or(python::is_space(c), |chars| chars.contains(c));
        to_text(value).trim_matches(is_trimmed).to_owned()
    });
    environment.add_filter("tojson", to_json);
    let is_collection = |value: &Value| {
        matches!(value.kind(), ValueKind::String | ValueKind::Seq | ValueKind::Map | ValueKind::Iterable)
            || value.is_undefined()
    };
    environment.add_test("sequence", is_collection);
    environment.add_test("iterable", is_collection);
    environment.add_function("raise_exception", |message: String| {
        Err::<(), _>(Error::new(ErrorKind::InvalidOperation, message))
    });
    environment.add_function("strftime_now", fixed_date);
    environment
}

fn method(state: &State, value: &Value, name: &str, args: &[Value]) -> Result<Value, Error> {
    match (value.as_str(), name, args) {
        (Some(text), "strip", []) => Ok(python::trim(text).into()),
        (Some(text), "lstrip", []) => Ok(text.trim_start_matches(python::is_space).into()),
        (Some(text), "rstrip", []) => Ok(python::trim_end(text).into()),
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, name, args),
    }
}

/// The day that Llama 3's templates fall back to. With the real one, answers would change overnight.
fn fixed_date(format: &str) -> String {
    let fields = [
        ("%Y", "2024"),
        ("%y", "24"),
        ("%m", "07"),
        ("%B", "July"),
        ("%b", "Jul"),
        ("%d", "26"),
        ("%-d", "26"),
        ("%A", "Friday"),
        ("%a", "Fri"),
        ("%H", "00"),
        ("%M", "00"),
        ("%S", "00"),
    ];
    fields.iter().fold(format.into(), |date, (field, value)| date.replace(field, value))
}

fn to_text(value: &Value) -> String {
    match value.as_str() {
        Some(text) => text.into(),
        None if value.is_undefined() => String::new(),
        // A repr escapes the characters that quote users' text, which must stay as they are.
        None => RESERVED.iter().fold(pystr(&to_content(value)).into_owned(), |text, &reserved| {
            let escaped = format!("\\u{:04x}", u32::from(reserved));
            let between_backslashes =
                text.split(r"\\").map(|part| part.replace(&escaped, &reserved.to_string()));
            between_backslashes.collect::<Vec<_>>().join(r"\\")
        }),
    }
}

fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let separators = options.get::<Option<Vec<String>>>("separators")?;
    let style = match options.get::<Option<usize>>("indent")? {
        Some(width) => Style::Indent(width),
        None if separators.is_some_and(|separators| separators == [",", ":"]) => Style::Compact,
        None => Style::Line,
    };
    for unsupported in ["ensure_ascii", "sort_keys"] {
        if options.get::<Option<bool>>(unsupported)? == Some(true) {
            return Err(Error::new(ErrorKind::InvalidOperation, format!("tojson has no `{unsupported}`")));
        }
    }
    Ok(to_content(value).to_json(style))
}

fn to_value(content: &Content) -> Value {
    match content {
        Content::Null => Value::from(()),
        Content::Bool(value) => Value::from(*value),
        Content::Number(number) => match number.as_str() {
            double if double.contains(['.', 'e']) => {
                double.parse::<f64>().map_or(Value::from(double), Value::from)
            }
            integer => integer.parse::<i128>().map_or(Value::from(integer), Value::from),
        },
        Content::String(text) => Value::from(text.as_str()),
        Content::Array(items) => items.iter().map(to_value).collect(),
        Content::Object(entries) => {
            entries.iter().map(|(key, value)| (key.as_str(), to_value(value))).collect()
        }
    }
}

fn to_content(value: &Value) -> Content {
    let items = || value.try_iter().into_iter().flatten();
    match value.kind() {
        ValueKind::Undefined | ValueKind::None => Content::Null,
        ValueKind::Bool => Content::Bool(value.is_true()),
        ValueKind::Number => {
            let literal = serde_json::to_vec(value).unwrap_or_default();
            Content::parse(&literal).unwrap_or(Content::Null)
        }
        ValueKind::Seq | ValueKind::Iterable => {
            Content::Array(items().map(|item| to_content(&item)).collect())
        }
        ValueKind::Map => {
            let entry = |key: Value| (key.to_string(), to_content(&value.get_item(&key).unwrap_or_default()));
            Content::Object(items().map(entry).collect())
        }
        _ => Content::String(value.to_string()),
    }
}
