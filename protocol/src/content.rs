//! A caller's JSON value, kept as a prompt needs it and written as Python's `json.dumps` writes it.
//!
//! `serde_json::Value` will not do: it rounds large integers and prints floats another way.

use std::borrow::Cow;
use std::fmt::{self, Write};

use indexmap::IndexMap;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use serde_json::value::RawValue;

use crate::{Error, reader::Reader};

#[derive(Clone, Debug, PartialEq)]
pub enum Content {
    Null,
    Bool(bool),
    Number(Number),
    String(String),
    Array(Vec<Content>),
    Object(IndexMap<String, Content>),
}

/// A finite number in Python's spelling, which tells an integer of any size from a double.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Number(Box<str>);

/// The separators of `json.dumps`.
#[derive(Clone, Copy, Debug)]
pub enum Style {
    Compact,
    Line,
    Indent(usize),
}

impl Content {
    /// Reads one JSON value under the rules for a request body.
    pub fn parse(json: &[u8]) -> Result<Self, Error> {
        let mut reader = Reader::new(json, usize::MAX);
        let content = reader.value()?;
        reader.finish()?;
        Ok(content)
    }

    pub fn to_json(&self, style: Style) -> String {
        let mut json = String::new();
        self.write(&mut json, style, 0);
        json
    }

    /// Whether this is null or `""`, the two ways to say nothing.
    pub fn is_blank(&self) -> bool {
        matches!(self, Self::Null) || matches!(self, Self::String(text) if text.is_empty())
    }

    pub(crate) fn kind(&self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Bool(_) => "a boolean",
            Self::Number(_) => "a number",
            Self::String(_) => "a string",
            Self::Array(_) => "an array",
            Self::Object(_) => "an object",
        }
    }

    fn write(&self, json: &mut String, style: Style, depth: usize) {
        match self {
            Self::Null => json.push_str("null"),
            Self::Bool(value) => json.push_str(if *value { "true" } else { "false" }),
            Self::Number(number) => json.push_str(&number.0),
            Self::String(text) => write_string(json, text),
            Self::Array(items) => {
                write_items(json, style, depth, ['[', ']'], items.iter().map(|v| (None, v)))
            }
            Self::Object(entries) => {
                write_items(json, style, depth, ['{', '}'], entries.iter().map(|(k, v)| (Some(k), v)));
            }
        }
    }
}

fn write_items<'a>(
    json: &mut String,
    style: Style,
    depth: usize,
    [open, close]: [char; 2],
    items: impl Iterator<Item = (Option<&'a String>, &'a Content)>,
) {
    let break_line = |json: &mut String, depth: usize| {
        if let Style::Indent(width) = style {
            json.push('\n');
            json.extend(std::iter::repeat_n(' ', width * depth));
        }
    };
    json.push(open);
    let mut empty = true;
    for (key, value) in items {
        if !empty {
            json.push_str(if matches!(style, Style::Line) { ", " } else { "," });
        }
        empty = false;
        break_line(json, depth + 1);
        if let Some(key) = key {
            write_string(json, key);
            json.push_str(if matches!(style, Style::Compact) { ":" } else { ": " });
        }
        value.write(json, style, depth + 1);
    }
    if !empty {
        break_line(json, depth);
    }
    json.push(close);
}

fn write_string(json: &mut String, text: &str) {
    // serde_json escapes exactly what Python does with `ensure_ascii=False`.
    let _ = write!(json, "{}", serde_json::Value::from(text));
}

/// The code points of `text` as a JSON string, quotes included.
pub(crate) fn quoted_length(text: &str) -> usize {
    let length = |c| match c {
        '"' | '\\' | '\n' | '\r' | '\t' | '\u{8}' | '\u{c}' => 2,
        '\0'..='\u{1f}' => 6,
        _ => 1,
    };
    2 + text.chars().map(length).sum::<usize>()
}

impl Number {
    /// Takes a valid JSON number; `None` if a double cannot hold it.
    pub(crate) fn from_literal(literal: &str) -> Option<Self> {
        if !literal.contains(['.', 'e', 'E']) {
            return Some(Self(if literal == "-0" { "0" } else { literal }.into()));
        }
        let value: f64 = literal.parse().ok().filter(|value: &f64| value.is_finite())?;
        // Like Python's, this formatter breaks a tie between two shortest spellings towards the even digit.
        let shortest = serde_json::Number::from_f64(value.abs())?.to_string();
        let (mantissa, exponent) = shortest.split_once('e').unwrap_or((&shortest, "0"));
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let padded = format!("{whole}{fraction}");
        let leading_zeros = padded.len() - padded.trim_start_matches('0').len();
        let exponent = exponent.parse::<i32>().ok()? + whole.len() as i32 - leading_zeros as i32 - 1;
        let sign = if value.is_sign_negative() { "-" } else { "" };
        Some(Self(format!("{sign}{}", spell_double(padded.trim_matches('0'), exponent)).into()))
    }

    pub fn is_zero(&self) -> bool {
        matches!(&*self.0, "0" | "0.0" | "-0.0")
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// Spells `d.ddd × 10^exponent` as Python's `repr` does.
fn spell_double(digits: &str, exponent: i32) -> String {
    let whole = exponent.unsigned_abs() as usize + 1;
    match exponent {
        _ if digits.is_empty() => "0.0".into(),
        -4..0 => format!("0.{}{digits}", "0".repeat(whole - 2)),
        0..16 if digits.len() <= whole => format!("{digits:0<whole$}.0"),
        0..16 => format!("{}.{}", &digits[..whole], &digits[whole..]),
        _ if digits.len() == 1 => format!("{digits}e{exponent:+03}"),
        _ => format!("{}.{}e{exponent:+03}", &digits[..1], &digits[1..]),
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl From<&str> for Content {
    fn from(text: &str) -> Self {
        Self::String(text.into())
    }
}

impl From<usize> for Content {
    fn from(number: usize) -> Self {
        Self::Number(Number(number.to_string().into()))
    }
}

impl Serialize for Content {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::String(text) => serializer.serialize_str(text),
            _ => RawValue::from_string(self.to_json(Style::Compact))
                .map_err(ser::Error::custom)?
                .serialize(serializer),
        }
    }
}

/// Content as a request's fields take it: other values may only lie inside.
impl JsonSchema for Content {
    fn schema_name() -> Cow<'static, str> {
        "Content".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "description": "Text or structure. Key order, and whether a number is an integer, reach the model.",
            "type": ["string", "object", "array"],
        })
    }
}

impl<'de> Deserialize<'de> for Content {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Some(json) = Option::<Box<RawValue>>::deserialize(deserializer)? else { return Ok(Self::Null) };
        Self::parse(json.get().as_bytes()).map_err(de::Error::custom)
    }
}
