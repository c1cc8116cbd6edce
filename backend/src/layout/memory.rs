//! Upper bounds on the memory that a request takes before it is tokenized, known before any is taken.
//!
//! Every figure counts malloc's own overhead, and the moment at which a growing buffer has both its old and
//! its new storage. tests/prompt_memory checks them against a counting allocator.

use gavel_protocol::{Content, Criteria, Request};

/// The limits on writing one request's prompts.
#[derive(Clone, Copy, Debug)]
pub struct Allowance {
    /// The most memory to use at once. `u64::MAX` allows any amount.
    pub bytes: u64,
    /// The longest prompt that the caller will accept.
    pub max_tokens: usize,
    /// Whether a text that is clearly too long is refused at once, before all its tokens are counted.
    pub stops_early: bool,
}

impl Allowance {
    pub const UNLIMITED: Self = Self::new(u64::MAX, usize::MAX);

    pub const fn new(bytes: u64, max_tokens: usize) -> Self {
        Self { bytes, max_tokens, stops_early: false }
    }
}

/// The memory for a layout's fixed text, and for the scratch space of regular expressions and the template
/// engine.
const FIXED_BYTES: u64 = 256 << 10;
/// How many copies of a text exist while it is rendered, quoted, joined to a prompt and unquoted.
const TEXT_COPIES: u64 = 10;
/// The longest spelling of a character, which is Python's `\U0001f600`.
const ESCAPED_CHARACTER: u64 = 10;
/// The longest spelling of a character of the Basic Multilingual Plane, which is `\u0378`.
const ESCAPED_BASIC_CHARACTER: u64 = 6;
/// The most punctuation around a value, which is Decider's `{"_index": 12345, "value": …}, `.
const VALUE_PUNCTUATION: u64 = 32;
/// Spaces for each level of nesting, in the layouts that indent.
const INDENT: u64 = 2;
/// One copy of a value as [`Content`] or as the template engine holds it, apart from its text.
const VALUE_BYTES: u64 = 200;
/// What an object's table adds to that.
const OBJECT_BYTES: u64 = 400;

/// How large some JSON is.
#[derive(Default)]
struct Size {
    /// Bytes of its longest spelling in any layout.
    text: u64,
    /// Bytes of one copy of its values, apart from their text.
    structure: u64,
}

/// Bounds the memory that any layout takes to turn `request` into text, apart from running a chat template.
pub fn rendering_bytes(request: &Request) -> u64 {
    let mut size = Size::default();
    size.add_value(&request.state, 0);
    for question in &request.questions {
        size.add_text(&question.id, 0);
        // An absent value is spelled as a default, so it is counted like a null.
        size.add_value(question.instructions.as_ref().unwrap_or(&Content::Null), 0);
        match &question.criteria {
            Criteria::Choice(options) => {
                for (name, description) in options {
                    size.add_text(name, 0);
                    size.add_value(description, 0);
                }
            }
            Criteria::Noul { no, yes } => {
                size.add_value(no.as_ref().unwrap_or(&Content::Null), 0);
                size.add_value(yes.as_ref().unwrap_or(&Content::Null), 0);
            }
            Criteria::Score(levels) => {
                for level in levels {
                    size.add_value(level, 0);
                }
            }
        }
    }
    FIXED_BYTES + TEXT_COPIES * size.text
}

/// Bounds the memory that any layout takes to write the text of bare prompts.
pub fn bare_rendering_bytes(state: &Content, instructions: &[Option<&Content>]) -> u64 {
    let mut size = Size::default();
    size.add_value(state, 0);
    for instructions in instructions {
        size.add_value(instructions.unwrap_or(&Content::Null), 0);
    }
    FIXED_BYTES + TEXT_COPIES * size.text
}

/// Bounds the memory that a chat template takes to render `turns` once, apart from its output.
pub fn template_bytes(turns: &[Content]) -> u64 {
    // The turns are held quoted, then as the engine's values, and a third time while `tojson` prints them.
    const STRUCTURE_COPIES: u64 = 3;
    let mut size = Size::default();
    for turn in turns {
        size.add_value(turn, 0);
    }
    TEXT_COPIES * size.text + STRUCTURE_COPIES * size.structure
}

/// Bounds the memory that parsing this JSON as a `Request` takes, from one scan of the text.
pub fn parsing_bytes(request_json: &str) -> u64 {
    // The path to the value being read, which is kept for error messages.
    const PATH_BYTES: u64 = 16 << 10;
    // Text is copied raw, then unescaped in a buffer that grows, then copied to its place.
    const COPIES: u64 = 6;
    // A slot in a list that grows by doubling, and the smallest allocation for its text.
    const ITEM_BYTES: u64 = 256;
    // A list or an object starts with room for four items.
    const CONTAINER_BYTES: u64 = 352;
    // An object's key, with its hash and its place in the table.
    const KEY_BYTES: u64 = 192;

    let mut total = PATH_BYTES + COPIES * request_json.len() as u64;
    let mut in_string = false;
    let mut bytes = request_json.bytes().peekable();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => {
                // An escaped quote does not end its string.
                bytes.next();
            }
            _ if in_string => {}
            b',' => total += ITEM_BYTES,
            b':' => total += KEY_BYTES,
            b'[' | b'{' if !matches!(bytes.peek(), Some(b']' | b'}')) => total += CONTAINER_BYTES,
            _ => {}
        }
    }
    total
}

impl Size {
    fn add_value(&mut self, value: &Content, depth: u64) {
        self.text += VALUE_PUNCTUATION + INDENT * depth;
        self.structure += VALUE_BYTES;
        match value {
            Content::Null | Content::Bool(_) => {}
            Content::Number(number) => self.text += number.as_str().len() as u64,
            Content::String(text) => self.add_text(text, depth),
            Content::Array(items) => {
                // The closing bracket has an indented line of its own.
                self.text += INDENT * depth;
                for item in items {
                    self.add_value(item, depth + 1);
                }
            }
            Content::Object(entries) => {
                self.text += INDENT * depth;
                self.structure += OBJECT_BYTES;
                for (key, entry) in entries {
                    self.add_text(key, depth);
                    self.add_value(entry, depth + 1);
                }
            }
        }
    }

    fn add_text(&mut self, text: &str, depth: u64) {
        for character in text.chars() {
            let is_plain = character == ' ' || character.is_alphanumeric();
            self.text += match character.len_utf8() {
                length @ (1 | 2) if is_plain => length as u64,
                // Python escapes a letter that is newer than its Unicode tables.
                3 if is_plain => ESCAPED_BASIC_CHARACTER,
                // KnowLine indents each line of a nested string.
                _ if super::python::is_line_break(character) => ESCAPED_CHARACTER + INDENT * depth,
                _ => ESCAPED_CHARACTER,
            };
        }
    }
}
