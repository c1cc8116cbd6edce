//! MiniJinja, set up to behave as the Jinja2 of `_cached_compile_jinja_template` in transformers'
//! chat_template_utils.py.

use gavel_protocol::Style;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value};
use regex::Regex;

use super::values::{to_content, to_text};
use crate::layout::python;

/// About a second's work. Gemma's template takes time quadratic in turns and in tool calls, so a long chat
/// could otherwise hold its thread for minutes.
const MAX_STEPS: u64 = 30_000_000;

/// What `strftime_now` gives for each field: the day that Llama 3's templates fall back to. With the real
/// date, answers would change overnight.
const FIXED_DATE: [(&str, &str); 12] = [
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

pub fn environment() -> Environment<'static> {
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
    // Jinja2 counts strings, mappings and undefined values as sequences, and none as not iterable.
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

/// Turns `{% generation %}` blocks into plain `{% with %}` blocks. They only mark what a trainer learns from:
/// see transformers' `AssistantTracker`.
pub fn without_generation_blocks(source: &str) -> String {
    let tags = Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})").expect("a valid pattern");
    tags.replace_all(source, "${1}with${2}").into_owned()
}

/// Python's methods of strings, lists and dicts. Stripping is done here because Python has more white space.
fn method(state: &State, value: &Value, name: &str, args: &[Value]) -> Result<Value, Error> {
    match (value.as_str(), name, args) {
        (Some(text), "strip", []) => Ok(python::trim(text).into()),
        (Some(text), "lstrip", []) => Ok(text.trim_start_matches(python::is_space).into()),
        (Some(text), "rstrip", []) => Ok(python::trim_end(text).into()),
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, name, args),
    }
}

fn fixed_date(format: &str) -> String {
    let mut date = format.to_owned();
    for (field, value) in FIXED_DATE {
        date = date.replace(field, value);
    }
    date
}

/// Transformers' own `tojson`, which unlike Jinja2's leaves HTML and non-ASCII characters as they are.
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
