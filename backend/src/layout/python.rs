//! Text as Python writes and cuts it. Checkpoints were trained on its output, so it is part of every prompt.

use std::borrow::Cow;
use std::sync::LazyLock;

use gavel_protocol::{Content, Style};
use regex::Regex;

/// `str(value)`.
pub fn pystr(value: &Content) -> Cow<'_, str> {
    match value {
        Content::String(text) => text.into(),
        _ => {
            let mut text = String::new();
            write_repr(&mut text, value);
            text.into()
        }
    }
}

/// A string as it is, and anything else as one line of `json.dumps`. This is `_txt` in Decider's
/// systemone.py.
pub fn text_or_json(value: &Content) -> Cow<'_, str> {
    match value {
        Content::String(text) => text.into(),
        _ => value.to_json(Style::Line).into(),
    }
}

/// `not value`.
pub fn is_falsy(value: &Content) -> bool {
    match value {
        Content::Null => true,
        Content::Bool(value) => !value,
        Content::Number(number) => number.is_zero(),
        Content::String(text) => text.is_empty(),
        Content::Array(items) => items.is_empty(),
        Content::Object(entries) => entries.is_empty(),
    }
}

/// `str.isspace`, which takes four separators that Rust does not.
pub fn is_space(c: char) -> bool {
    c.is_whitespace() || ('\u{1c}'..='\u{1f}').contains(&c)
}

/// `str.strip`.
pub fn trim(text: &str) -> &str {
    text.trim_matches(is_space)
}

/// `str.lstrip`.
pub fn trim_start(text: &str) -> &str {
    text.trim_start_matches(is_space)
}

/// `str.rstrip`.
pub fn trim_end(text: &str) -> &str {
    text.trim_end_matches(is_space)
}

/// Whether `str.splitlines` ends a line at this character.
pub fn is_line_break(c: char) -> bool {
    matches!(c, '\n'..='\r' | '\u{1c}'..='\u{1e}' | '\u{85}' | '\u{2028}' | '\u{2029}')
}

/// `str.splitlines`.
pub fn splitlines(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        if text.is_empty() {
            return None;
        }
        let (line, rest) = text.split_once(is_line_break).unwrap_or((text, ""));
        text = text[line.len()..].strip_prefix("\r\n").unwrap_or(rest);
        Some(line)
    })
}

/// `repr(value)`.
fn write_repr(shown: &mut String, value: &Content) {
    match value {
        Content::Null => shown.push_str("None"),
        Content::Bool(value) => shown.push_str(if *value { "True" } else { "False" }),
        Content::Number(number) => shown.push_str(number.as_str()),
        Content::String(text) => write_string_repr(shown, text),
        Content::Array(items) => {
            shown.push('[');
            for (index, item) in items.iter().enumerate() {
                if index > 0 {
                    shown.push_str(", ");
                }
                write_repr(shown, item);
            }
            shown.push(']');
        }
        Content::Object(entries) => {
            shown.push('{');
            for (index, (key, entry)) in entries.iter().enumerate() {
                if index > 0 {
                    shown.push_str(", ");
                }
                write_string_repr(shown, key);
                shown.push_str(": ");
                write_repr(shown, entry);
            }
            shown.push('}');
        }
    }
}

fn write_string_repr(shown: &mut String, text: &str) {
    static UNPRINTABLE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"[\p{C}\p{Z}]").expect("a valid pattern"));
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    shown.push(quote);
    for c in text.chars() {
        match c {
            '\n' | '\r' | '\t' | '\\' => shown.extend(c.escape_default()),
            _ if c == quote => shown.extend(['\\', c]),
            ' '..='~' => shown.push(c),
            _ if !UNPRINTABLE.is_match(c.encode_utf8(&mut [0; 4])) => shown.push(c),
            ..='\u{ff}' => *shown += &format!("\\x{:02x}", u32::from(c)),
            '\u{100}'..='\u{ffff}' => *shown += &format!("\\u{:04x}", u32::from(c)),
            _ => *shown += &format!("\\U{:08x}", u32::from(c)),
        }
    }
    shown.push(quote);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn containers_print_as_python_prints_them() {
        let json =
            r#"{"x": [1.50, true, null, "it's", "'\"", "\\\n\u007f\u00a0é\u200d\udb40\udc01😀"], "": {}}"#;
        assert_eq!(
            pystr(&Content::parse(json.as_bytes()).unwrap()),
            r#"{'x': [1.5, True, None, "it's", '\'"', '\\\n\x7f\xa0é\u200d\U000e0001😀'], '': {}}"#
        );
    }

    #[test]
    fn lines_break_and_trim_where_python_does() {
        let lines = Vec::from_iter(splitlines("a\r\nb\r\r\u{b}c\u{1f}d\u{2028}e\n"));
        assert_eq!(lines, ["a", "b", "", "", "c\u{1f}d", "e"]);
        assert_eq!(splitlines("").next(), None);
        assert_eq!(trim("\u{1f}\u{a0} a\u{200b}\u{1c}\n"), "a\u{200b}");
    }
}
