//! The text that an embedding model reads for a state or an option.
//!
//! These models were trained on prose, and every token counts towards a vector. So JSON is written without its
//! brackets and quotes. Fitted heads depend on this spelling.

use std::borrow::Cow;

use gavel_protocol::{Content, Style};

/// A string is itself. Anything else has a line for each of its values, with the keys that lead to it.
pub fn of_content(content: &Content) -> Cow<'_, str> {
    if let Content::String(text) = content {
        return text.into();
    }
    let mut text = String::new();
    write_lines(content, &mut text);
    text.pop();
    text.into()
}

/// An option is its description, or else its name with `_` as a space.
pub fn of_option<'a>(name: &'a str, description: &'a Content) -> Cow<'a, str> {
    let described = of_content(description);
    if described.trim().is_empty() { name.replace('_', " ").into() } else { described }
}

fn write_lines(content: &Content, text: &mut String) {
    match content {
        Content::Null => {}
        Content::Array(items) => items.iter().for_each(|item| write_lines(item, text)),
        Content::Object(entries) => {
            for (key, value) in entries {
                text.extend([key, ": "]);
                write_lines(value, text);
                if !text.ends_with('\n') {
                    text.push('\n');
                }
            }
        }
        Content::String(line) => text.extend([line, "\n"]),
        Content::Bool(_) | Content::Number(_) => text.extend([&content.to_json(Style::Compact), "\n"]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_is_written_as_lines_without_its_punctuation() {
        let json = r#"{"subject": "A \"gift\"\n", "order": {"id": 7, "paid": true}, "tags": ["a", "b"], "note": null}"#;
        let content = Content::parse(json.as_bytes()).unwrap();
        assert_eq!(
            of_content(&content),
            "subject: A \"gift\"\n\norder: id: 7\npaid: true\ntags: a\nb\nnote: "
        );
    }

    #[test]
    fn an_option_without_a_description_is_its_name() {
        assert_eq!(of_option("lost_card", &Content::Null), "lost card");
        assert_eq!(of_option("lost_card", &" ".into()), "lost card");
        assert_eq!(of_option("lost_card", &"It_is gone".into()), "It_is gone");
    }
}
