//! A value as indented lines. This follows `render_value` in llm2jev's prompt.py.

use gavel_protocol::Content;

use crate::layout::python::{pystr, splitlines, trim};

const INDENT: &str = "  ";

pub fn flat(value: &Content) -> String {
    let mut text = String::new();
    write_value(&mut text, value, 0);
    text
}

fn write_value(text: &mut String, value: &Content, depth: usize) {
    match value {
        Content::String(string) if depth > 0 && !string.is_empty() => {
            for (index, line) in splitlines(string).enumerate() {
                start_line(text, index, depth);
                text.push_str(line);
            }
        }
        Content::Object(entries) => {
            for (index, (key, entry)) in entries.iter().enumerate() {
                start_line(text, index, depth);
                write_entry(text, key, entry, depth);
            }
        }
        Content::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                start_line(text, index, depth);
                write_item(text, item, depth);
            }
        }
        _ => {
            start_line(text, 0, depth);
            text.push_str(&pystr(value));
        }
    }
}

/// Starts line `index` of a value. Line breaks go between its lines, and none before the first.
fn start_line(text: &mut String, index: usize, depth: usize) {
    if index > 0 {
        text.push('\n');
    }
    text.extend(std::iter::repeat_n(INDENT, depth));
}

fn write_entry(text: &mut String, key: &str, entry: &Content, depth: usize) {
    let goes_below_key = match entry {
        Content::Array(_) | Content::Object(_) => true,
        Content::String(string) => string.contains('\n'),
        _ => false,
    };
    if goes_below_key {
        text.extend([key, ":\n"]);
        write_value(text, entry, depth + 1);
    } else {
        text.extend([key, ": ", &pystr(entry)]);
    }
}

/// An item of several lines goes below its dash, and any other beside it.
fn write_item(text: &mut String, item: &Content, depth: usize) {
    let dash_at = text.len();
    text.push_str("-\n");
    let body_at = text.len();
    write_value(text, item, depth + 1);
    if !text[body_at..].contains('\n') {
        let body = text.split_off(body_at);
        text.truncate(dash_at);
        text.extend(["- ", trim(&body)]);
    }
}
