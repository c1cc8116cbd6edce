//! A state that is a conversation. Its turns go to the chat template with every string quoted, so a
//! caller sets the turns and the template alone writes the markers between them.

use gavel_protocol::{Content, Error, excerpt};
use indexmap::IndexMap;
use minijinja::ErrorKind;

use super::python::pystr;
use super::template::ChatTemplate;
use super::tokenizer::{GUARD, Piece, Tokenizer};

const ROLES: [&str; 6] = ["system", "developer", "user", "assistant", "model", "tool"];
/// Templates look for these in an assistant's turn, to leave its thoughts out.
const THOUGHT_MARKERS: [&str; 3] = ["</think>", "<|channel>", "<channel|>"];

pub struct Conversation<'a> {
    pub tokenizer: &'a Tokenizer,
    pub template: &'a ChatTemplate,
}

impl Conversation<'_> {
    /// The markup of the turns that `arrange` makes of the quoted `state`, unless the template refuses them.
    pub fn render(
        &self,
        state: &[Content],
        arrange: impl Fn(Vec<Content>) -> Vec<Content>,
    ) -> Result<Option<String>, Error> {
        let render = |turns| match self.template.render(&arrange(turns)) {
            Err(error) if error.kind() == ErrorKind::OutOfFuel => Err(Error::too_long(
                "state: has too many turns or tool calls for this model's chat template; send fewer",
            )),
            markup => Ok(markup.ok()),
        };
        let quoted = |bare: &[&str]| state.iter().map(|turn| self.quote_turn(turn, bare)).collect::<Vec<_>>();
        let (all_quoted, thoughts_bare) = (quoted(&[]), quoted(&THOUGHT_MARKERS));
        let has_thoughts = all_quoted != thoughts_bare;
        match render(all_quoted)? {
            // The template may see these markers as long as none of them reaches the prompt.
            Some(safe) if has_thoughts => Ok(render(thoughts_bare)?
                .filter(|markup| self.markers(markup) == self.markers(&safe))
                .or(Some(safe))),
            markup => Ok(markup),
        }
    }

    fn markers(&self, markup: &str) -> Vec<u32> {
        let marker = |piece| if let Piece::Marker(id) = piece { Some(id) } else { None };
        self.tokenizer.pieces(markup).into_iter().filter_map(marker).collect()
    }

    fn quote_turn(&self, turn: &Content, thought_markers: &[&str]) -> Content {
        let bare = if matches!(role(turn), Some("assistant" | "model")) { thought_markers } else { &[] };
        let mut turn = map_strings(turn, &|text| {
            let unquote = |text: String, marker: &&str| text.replace(&self.tokenizer.quote(marker), marker);
            bare.iter().fold(self.tokenizer.quote(text), unquote)
        });
        if let Content::Object(fields) = &mut turn {
            // Some templates spell a marker from the role.
            if let Some(Content::String(role)) = fields.get_mut("role")
                && !ROLES.contains(&role.as_str())
            {
                role.insert(0, GUARD);
            }
            if let Content::Array(parts) = fields.entry("content".into()).or_insert(Content::Null) {
                parts.iter_mut().for_each(|part| *part = text_part(text_of(part).unwrap_or_default()));
            }
        }
        turn
    }
}

/// The turns of a state that is a chat: a list of objects with a role, alone or under `messages`.
pub fn messages(state: &Content) -> Option<&[Content]> {
    let list = match state {
        Content::Object(entries) if entries.len() == 1 => entries.get("messages")?,
        _ => state,
    };
    let Content::Array(turns) = list else { return None };
    (!turns.is_empty() && turns.iter().all(|turn| field(turn, "role").is_some())).then_some(turns)
}

pub fn check(turns: &[Content]) -> Result<(), Error> {
    for (index, turn) in turns.iter().enumerate() {
        let Some(Content::Array(parts)) = field(turn, "content") else { continue };
        if let Some(part) = parts.iter().find(|part| text_of(part).is_none()) {
            let kind = field(part, "type").map_or("none".into(), |kind| excerpt(&pystr(kind)));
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

/// Puts `text` before a turn's content.
pub fn prepend(turn: &mut Content, text: &str) {
    if let Content::Object(fields) = turn {
        fields["content"] = join(&text.into(), "", &fields["content"]);
    }
}

/// Joins each run of user turns, and of system turns, with blank lines.
pub fn merge_neighbours(turns: impl IntoIterator<Item = Content>) -> Vec<Content> {
    let mut merged: Vec<Content> = Vec::new();
    for turn in turns {
        let continues =
            |last: &&mut Content| role(last) == role(&turn) && matches!(role(&turn), Some("user" | "system"));
        match (merged.last_mut().filter(continues), field(&turn, "content")) {
            (Some(Content::Object(last)), Some(content)) => {
                last["content"] = join(&last["content"], "\n\n", content)
            }
            _ => merged.push(turn),
        }
    }
    merged
}

/// Two contents as one, which is a list of parts if either is.
fn join(first: &Content, gap: &str, second: &Content) -> Content {
    let parts = |lead: &str, content: &Content| match content {
        Content::Array(parts) if lead.is_empty() => parts.clone(),
        Content::Array(parts) => [&[text_part(lead)], &parts[..]].concat(),
        _ => vec![text_part(&format!("{lead}{}", pystr(content)))],
    };
    match (first, second) {
        (Content::Array(_), _) | (_, Content::Array(_)) => {
            Content::Array([parts("", first), parts(gap, second)].concat())
        }
        _ => Content::String(format!("{}{gap}{}", pystr(first), pystr(second))),
    }
}

fn text_part(text: &str) -> Content {
    Content::Object(IndexMap::from([("type".into(), "text".into()), ("text".into(), text.into())]))
}

fn text_of(part: &Content) -> Option<&str> {
    string(part, "text").filter(|_| string(part, "type") == Some("text"))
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
