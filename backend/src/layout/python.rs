//! Text as Python writes and cuts it. Checkpoints were trained on its output, so it is part of every prompt.

use std::borrow::Cow;
use std::sync::LazyLock;

use gavel_protocol::{Content, Style};
use regex::Regex;

/// `str(value)`.
pub fn pystr(value: &Content) -> Cow<'_, str> {
    match value {
        Content::String(text) => text.into(),
        _ => repr(value).into(),
    }
}

/// A string as it is, and anything else as one line of `json.dumps`.
pub fn text_or_json(value: &Content) -> Cow<'_, str> {
    match value {
        Content::String(text) => text.into(),
        _ => value.to_json(Style::Line).into(),
    }
}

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

pub fn trim(text: &str) -> &str {
    text.trim_matches(is_space)
}

pub fn trim_end(text: &str) -> &str {
    text.trim_end_matches(is_space)
}

pub fn splitlines(mut text: &str) -> Vec<&str> {
    let is_break = |c| matches!(c, '\n'..='\r' | '\u{1c}'..='\u{1e}' | '\u{85}' | '\u{2028}' | '\u{2029}');
    let mut lines = Vec::new();
    while !text.is_empty() {
        let (line, rest) = text.split_once(is_break).unwrap_or((text, ""));
        text = text[line.len()..].strip_prefix("\r\n").unwrap_or(rest);
        lines.push(line);
    }
    lines
}

fn repr(value: &Content) -> String {
    match value {
        Content::Null => "None".into(),
        Content::Bool(value) => if *value { "True" } else { "False" }.into(),
        Content::Number(number) => number.to_string(),
        Content::String(text) => repr_string(text),
        Content::Array(items) => format!("[{}]", items.iter().map(repr).collect::<Vec<_>>().join(", ")),
        Content::Object(entries) => {
            let entries = entries.iter().map(|(key, value)| format!("{}: {}", repr_string(key), repr(value)));
            format!("{{{}}}", entries.collect::<Vec<_>>().join(", "))
        }
    }
}

fn repr_string(text: &str) -> String {
    static UNPRINTABLE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"[\p{C}\p{Z}]").expect("a valid pattern"));
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let mut shown = String::from(quote);
    for c in text.chars() {
        match c {
            '\n' | '\r' | '\t' | '\\' => shown.extend(c.escape_default()),
            _ if c == quote => shown.extend(['\\', c]),
            ' '..='~' => shown.push(c),
            _ if !UNPRINTABLE.is_match(c.encode_utf8(&mut [0; 4])) => shown.push(c),
            ..='\u{ff}' => shown += &format!("\\x{:02x}", u32::from(c)),
            '\u{100}'..='\u{ffff}' => shown += &format!("\\u{:04x}", u32::from(c)),
            _ => shown += &format!("\\U{:08x}", u32::from(c)),
        }
    }
    shown.push(quote);
    shown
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
        assert_eq!(splitlines("a\r\nb\r\r\u{b}c\u{1f}d\u{2028}e\n"), ["a", "b", "", "", "c\u{1f}d", "e"]);
        assert_eq!(splitlines(""), [""; 0]);
        assert_eq!(trim("\u{1f}\u{a0} a\u{200b}\u{1c}\n"), "a\u{200b}");
    }
}
