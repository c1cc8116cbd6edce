//! OpenAI's `input` as a state. A conversation takes the form that chat templates expect.

use super::type_of;
use crate::fields::{Fields, TEXT_ONLY, content, wrong_kind};
use crate::{Content, Error, Style, excerpt};

const ROLES: [&str; 4] = ["user", "assistant", "system", "developer"];

/// Text is itself, and so is the content of a lone user's message.
pub(super) fn state(input: Content) -> Result<Content, Error> {
    let items = match input {
        Content::String(_) => return Ok(input),
        Content::Array(items) => items,
        other => return Err(wrong_kind("input", "a string or an array of messages", &other)),
    };
    let mut turns = Vec::new();
    for (index, item) in items.into_iter().enumerate() {
        turns.push(turn(&format!("input[{index}]"), item)?);
    }
    if let [Turn { role, content, .. }] = &mut turns[..]
        && role == "user"
    {
        return Ok(std::mem::replace(content, Content::Null));
    }
    Ok(Content::Array(turns.into_iter().map(Turn::into_content).collect()))
}

/// A string, or a list of parts. One part of JSON stays JSON, and several parts become lines of text.
pub(super) fn parts(path: &str, value: Content) -> Result<Content, Error> {
    let items = match value {
        Content::String(_) => return Ok(value),
        Content::Array(items) => items,
        other => return Err(wrong_kind(path, "a string or an array of parts", &other)),
    };
    let read = items.into_iter().enumerate().map(|(index, item)| part(&format!("{path}[{index}]"), item));
    let mut parts = read.collect::<Result<Vec<_>, _>>()?;
    if parts.len() == 1 {
        return Ok(parts.remove(0));
    }
    Ok(Content::String(parts.into_iter().map(text).collect::<Vec<_>>().join("\n")))
}

struct Turn {
    role: String,
    content: Content,
    /// A tool's call, or the call that it answers.
    tool: Option<(&'static str, Content)>,
}

impl Turn {
    fn into_content(self) -> Content {
        let said = [("role", Content::String(self.role)), ("content", Content::String(text(self.content)))];
        object(said.into_iter().chain(self.tool))
    }
}

fn turn(path: &str, item: Content) -> Result<Turn, Error> {
    match type_of(&item).unwrap_or("message") {
        "message" => message(Fields::from_object(path, item, &["type", "role", "content", "phase"])?),
        "function_call" => tool_call(path, item, "arguments"),
        "custom_tool_call" => tool_call(path, item, "input"),
        "function_call_output" | "custom_tool_call_output" => {
            let mut fields = Fields::from_object(path, item, &["type", "call_id", "output", "id", "status"])?;
            let content = parts(&fields.path("output"), fields.required("output")?)?;
            let call = Content::String(fields.string("call_id")?);
            Ok(Turn { role: "tool".into(), content, tool: Some(("tool_call_id", call)) })
        }
        other => Err(Error::invalid(format!(
            "{path}.type: `{}` is not a message, a tool's call or a tool's output",
            excerpt(other)
        ))),
    }
}

fn message(mut fields: Fields) -> Result<Turn, Error> {
    let role = fields.string("role")?;
    if !ROLES.contains(&role.as_str()) {
        let problem = format!("`{}` is not one of {}", excerpt(&role), ROLES.join(", "));
        return Err(Error::invalid(format!("{}: {problem}", fields.path("role"))));
    }
    Ok(Turn { role, content: parts(&fields.path("content"), fields.required("content")?)?, tool: None })
}

/// `given` is the field that holds what the tool was given.
fn tool_call(path: &str, item: Content, given: &str) -> Result<Turn, Error> {
    let known = ["type", "call_id", "name", given, "id", "namespace", "status"];
    let mut fields = Fields::from_object(path, item, &known)?;
    let mut string = |name| fields.string(name).map(Content::String);
    let function = object([("name", string("name")?), ("arguments", string(given)?)]);
    let call = object([("id", string("call_id")?), ("type", "function".into()), ("function", function)]);
    Ok(Turn {
        role: "assistant".into(),
        content: "".into(),
        tool: Some(("tool_calls", Content::Array(vec![call]))),
    })
}

fn part(path: &str, item: Content) -> Result<Content, Error> {
    let field = match type_of(&item) {
        Some("input_text" | "output_text") => "text",
        Some("refusal") => "refusal",
        Some("input_json") => "data",
        Some("input_image") => return Err(Error::invalid(format!("{path}: {TEXT_ONLY}"))),
        _ => {
            return Err(Error::invalid(format!(
                "{path}: must be a part of the type `input_text` or `input_json`"
            )));
        }
    };
    let mut fields = Fields::from_object(path, item, &["type", field, "prompt_cache_breakpoint"])?;
    if field == "data" {
        return content(&fields.path(field), fields.required(field)?);
    }
    fields.string(field).map(Content::String)
}

fn text(part: Content) -> String {
    if let Content::String(text) = part { text } else { part.to_json(Style::Line) }
}

fn object<'a>(fields: impl IntoIterator<Item = (&'a str, Content)>) -> Content {
    Content::Object(fields.into_iter().map(|(name, value)| (name.to_owned(), value)).collect())
}
