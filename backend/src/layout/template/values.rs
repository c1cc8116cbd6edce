//! Conversions between a caller's JSON, the template engine's values, and text as Python prints it.

use gavel_protocol::Content;
use minijinja::Value;
use minijinja::value::ValueKind;

use crate::layout::python::pystr;
use crate::layout::tokenizer::RESERVED;

/// Gives what Jinja2 prints for `{{ value }}`.
pub fn to_text(value: &Value) -> String {
    match value.as_str() {
        Some(text) => text.into(),
        None if value.is_undefined() => String::new(),
        None => restore_reserved(&pystr(&to_content(value))),
    }
}

/// Python's `repr` writes the characters that quote users' text as `\ufdd0` and so on. This puts them back,
/// since the text is unquoted later.
fn restore_reserved(repr: &str) -> String {
    const ESCAPED_BACKSLASH: &str = r"\\";
    let escapes = RESERVED.map(|reserved| (format!("\\u{:04x}", u32::from(reserved)), reserved.to_string()));
    let mut restored = String::with_capacity(repr.len());
    // After an escaped backslash, `ufdd0` is ordinary text.
    for (index, between) in repr.split(ESCAPED_BACKSLASH).enumerate() {
        if index > 0 {
            restored += ESCAPED_BACKSLASH;
        }
        let mut between = between.to_owned();
        for (escape, reserved) in &escapes {
            between = between.replace(escape, reserved);
        }
        restored += &between;
    }
    restored
}

pub fn to_value(content: &Content) -> Value {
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

pub fn to_content(value: &Value) -> Content {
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
