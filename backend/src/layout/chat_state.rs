//! A state that is a conversation. Its turns go to the chat template with every string quoted, so a
//! caller sets the turns and the template alone writes the markers between them.
//!
//! A turn's content is a string or a list of *content blocks*, such as `{"type": "text", "text": "Hello"}`.

use gavel_protocol::{Content, Error, excerpt};
use indexmap::IndexMap;
use minijinja::ErrorKind;

use super::python::pystr;
use super::template::ChatTemplate;
use super::tokenizer::{Element, Encoder, GUARD, Tokenizer};
use super::{PromptError, memory};

const ROLES: [&str; 6] = ["system", "developer", "user", "assistant", "model", "tool"];
/// Templates look for these in an assistant's turn, to leave its thoughts out.
const THOUGHT_MARKERS: [&str; 3] = ["</think>", "<|channel>", "<channel|>"];

/// A buffer that grows by doubling takes three times its text at its peak, and there may be two renderings.
const OUTPUT_COPIES: u64 = 6;

pub struct Conversation<'a> {
    pub tokenizer: &'a Tokenizer,
    pub template: &'a ChatTemplate,
}

impl Conversation<'_> {
    /// Quotes the turns of `state`, lets `arrange` add to them, and runs the template. It gives `None` if the
    /// template refuses them. The arranged turns must hold the state at most `repeats` times.
    pub fn render(
        &self,
        encoder: &Encoder,
        state: &[Content],
        repeats: u64,
        arrange: impl Fn(Vec<Content>) -> Vec<Content>,
    ) -> Result<Option<String>, PromptError> {
        let Some(room) = encoder.room().checked_sub(repeats * memory::template_bytes(state)) else {
            return Err(PromptError::NeedsMemory);
        };
        let render = |bare_markers: &[&str]| {
            let turns = state.iter().map(|turn| self.quote_turn(turn, bare_markers)).collect();
            self.run_template(&arrange(turns), room / OUTPUT_COPIES)
        };
        let Some(safe) = render(&[])? else { return Ok(None) };
        // The template may see the markers of thoughts, as long as none of them reaches the prompt.
        if state.iter().any(|turn| self.has_thoughts(turn))
            && let Some(without_thoughts) = render(&THOUGHT_MARKERS)?
            && self.markers(&without_thoughts).eq(self.markers(&safe))
        {
            return Ok(Some(without_thoughts));
        }
        Ok(Some(safe))
    }

    fn run_template(&self, turns: &[Content], max_bytes: u64) -> Result<Option<String>, PromptError> {
        match self.template.render(turns, max_bytes) {
            Ok(markup) => Ok(Some(markup)),
            Err(error) if error.kind() == ErrorKind::OutOfFuel => Err(PromptError::Refused(Error::too_long(
                "state: has too many turns or tool calls for this model's chat template; send fewer",
            ))),
            Err(error) if error.kind() == ErrorKind::WriteFailure => Err(PromptError::NeedsMemory),
            Err(_) => Ok(None),
        }
    }

    fn has_thoughts(&self, turn: &Content) -> bool {
        is_assistants(turn) && self.quote_turn(turn, &THOUGHT_MARKERS) != self.quote_turn(turn, &[])
    }

    fn markers<'a>(&'a self, markup: &'a str) -> impl Iterator<Item = u32> {
        self.tokenizer.elements(markup).filter_map(|element| match element {
            Element::Marker(id) => Some(id),
            Element::Text(_) => None,
        })
    }

    /// Quotes every string of a turn, except for `bare_markers` in an assistant's.
    fn quote_turn(&self, turn: &Content, bare_markers: &[&str]) -> Content {
        let bare_markers = if is_assistants(turn) { bare_markers } else { &[] };
        let mut turn = map_strings(turn, &|text| {
            let mut quoted = self.tokenizer.quote(text);
            for marker in bare_markers {
                quoted = quoted.replace(&self.tokenizer.quote(marker), marker);
            }
            quoted
        });
        if let Content::Object(fields) = &mut turn {
            // Some templates spell a marker from the role, as in `<|{{ role }}|>`.
            if let Some(Content::String(role)) = fields.get_mut("role")
                && !ROLES.contains(&role.as_str())
            {
                role.insert(0, GUARD);
            }
            // As in llm2jev's `state_messages`, every turn has a content, and a block keeps only its text.
            if let Content::Array(blocks) = fields.entry("content".into()).or_insert(Content::Null) {
                for block in blocks {
                    *block = text_block(text_of(block).unwrap_or_default());
                }
            }
        }
        turn
    }
}

/// Gives the turns of a state that is a chat: a list of objects with a role, alone or under `messages`. This
/// follows `state_messages` in llm2jev's prompt.py.
pub fn messages(state: &Content) -> Option<&[Content]> {
    let list = match state {
        Content::Object(entries) if entries.len() == 1 => entries.get("messages")?,
        _ => state,
    };
    let Content::Array(turns) = list else { return None };
    let is_chat = !turns.is_empty() && turns.iter().all(|turn| field(turn, "role").is_some());
    if is_chat { Some(turns) } else { None }
}

/// Refuses any content block that is not text.
pub fn check(turns: &[Content]) -> Result<(), Error> {
    for (index, turn) in turns.iter().enumerate() {
        let Some(Content::Array(blocks)) = field(turn, "content") else { continue };
        if let Some(block) = blocks.iter().find(|block| text_of(block).is_none()) {
            let kind = field(block, "type").map_or("none".into(), |kind| excerpt(&pystr(kind)));
            return Err(Error::invalid(format!(
                "state: turn {index} has a part of type `{kind}`; this server reads text, \
                 so each part must be {{\"type\": \"text\", \"text\": \"...\"}}"
            )));
        }
    }
    Ok(())
}

pub fn role(turn: &Content) -> Option<&str> {
    string(turn, "role")
}

/// Puts `text` before a quoted turn's content.
pub fn prepend(turn: &mut Content, text: &str) {
    if let Content::Object(fields) = turn {
        let mut content = Content::from(text);
        append(&mut content, "", &fields["content"]);
        fields["content"] = content;
    }
}

/// Joins each run of quoted user turns, and of system turns, with blank lines.
pub fn merge_neighbours(turns: Vec<Content>) -> Vec<Content> {
    let mut merged: Vec<Content> = Vec::new();
    for turn in turns {
        if let Some(last) = merged.last_mut()
            && role(last) == role(&turn)
            && matches!(role(&turn), Some("user" | "system"))
            && let Content::Object(last) = last
            && let Some(content) = field(&turn, "content")
        {
            append(&mut last["content"], "\n\n", content);
        } else {
            merged.push(turn);
        }
    }
    merged
}

/// Adds `gap` and `more` to a turn's content, which becomes a list of blocks if either is one.
fn append(content: &mut Content, gap: &str, more: &Content) {
    match (&mut *content, more) {
        (Content::Array(blocks), Content::Array(more_blocks)) => {
            if !gap.is_empty() {
                blocks.push(text_block(gap));
            }
            blocks.extend_from_slice(more_blocks);
        }
        (Content::Array(blocks), _) => blocks.push(text_block(&format!("{gap}{}", pystr(more)))),
        (_, Content::Array(_)) => {
            *content = Content::Array(vec![text_block(&pystr(content))]);
            append(content, gap, more);
        }
        (Content::String(text), _) => text.extend([gap, &pystr(more)]),
        _ => *content = Content::String(format!("{}{gap}{}", pystr(content), pystr(more))),
    }
}

fn is_assistants(turn: &Content) -> bool {
    matches!(role(turn), Some("assistant" | "model"))
}

fn text_block(text: &str) -> Content {
    Content::Object(IndexMap::from([("type".into(), "text".into()), ("text".into(), text.into())]))
}

fn text_of(block: &Content) -> Option<&str> {
    string(block, "text").filter(|_| string(block, "type") == Some("text"))
}

fn field<'a>(object: &'a Content, name: &str) -> Option<&'a Content> {
    if let Content::Object(fields) = object { fields.get(name) } else { None }
}

fn string<'a>(object: &'a Content, name: &str) -> Option<&'a str> {
    if let Content::String(text) = field(object, name)? { Some(text) } else { None }
}

fn map_strings(value: &Content, map: &dyn Fn(&str) -> String) -> Content {
    match value {
        Content::String(text) => Content::String(map(text)),
        Content::Array(items) => Content::Array(items.iter().map(|item| map_strings(item, map)).collect()),
        Content::Object(entries) => {
            Content::Object(entries.iter().map(|(key, value)| (map(key), map_strings(value, map))).collect())
        }
        other => other.clone(),
    }
}
