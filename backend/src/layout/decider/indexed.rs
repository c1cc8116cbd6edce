//! A state as Decider reads it: one line of JSON, with each item of a long array told its position.
//!
//! This follows `render_state` and `annotate_indices` in Decider's systemone.py.

use gavel_protocol::{Content, Style};

/// Arrays of at least this many items have their positions written in.
const INDEXED_FROM: usize = 8;
const INDEX_KEY: &str = "_index";

pub fn write_state(text: &mut String, state: &Content) {
    match state {
        Content::String(state) => text.push_str(state),
        _ => write_value(text, state),
    }
}

fn write_value(json: &mut String, value: &Content) {
    match value {
        Content::Array(items) => {
            json.push('[');
            for (index, item) in items.iter().enumerate() {
                if index > 0 {
                    json.push_str(", ");
                }
                if items.len() < INDEXED_FROM {
                    write_value(json, item);
                } else {
                    write_indexed_item(json, index, item);
                }
            }
            json.push(']');
        }
        Content::Object(entries) => {
            json.push('{');
            for (index, (key, entry)) in entries.iter().enumerate() {
                if index > 0 {
                    json.push_str(", ");
                }
                write_entry(json, key, entry);
            }
            json.push('}');
        }
        _ => json.push_str(&value.to_json(Style::Line)),
    }
}

/// An object gains the index as its first entry, and any other item is wrapped in such an object.
fn write_indexed_item(json: &mut String, index: usize, item: &Content) {
    let position = Content::from(index);
    json.push('{');
    if let Content::Object(entries) = item {
        // In Python's `{"_index": i, **item}`, an item's own `_index` replaces the position and stays first.
        write_entry(json, INDEX_KEY, entries.get(INDEX_KEY).unwrap_or(&position));
        for (key, entry) in entries {
            if key != INDEX_KEY {
                json.push_str(", ");
                write_entry(json, key, entry);
            }
        }
    } else {
        write_entry(json, INDEX_KEY, &position);
        json.push_str(", ");
        write_entry(json, "value", item);
    }
    json.push('}');
}

fn write_entry(json: &mut String, key: &str, entry: &Content) {
    json.push_str(&Content::from(key).to_json(Style::Line));
    json.push_str(": ");
    write_value(json, entry);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_items_own_index_replaces_its_position_and_comes_first() {
        let state = Content::parse(br#"[{"a": [1], "_index": "mine"}, {}, 2, 3, 4, 5, 6, "x"]"#).unwrap();
        let mut text = String::new();
        write_state(&mut text, &state);
        assert!(text.starts_with(r#"[{"_index": "mine", "a": [1]}, {"_index": 1}, "#), "{text}");
        assert!(text.ends_with(r#", {"_index": 7, "value": "x"}]"#), "{text}");
    }
}
