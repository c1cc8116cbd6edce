//! The named fields of one JSON object in a request, with errors that say where they are.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

use indexmap::IndexMap;

use crate::content::quoted_length;
use crate::reader::Reader;
use crate::{Content, Error, MAX_ORDERINGS, excerpt, hints};

pub(crate) const TEXT_ONLY: &str = "this server reads text, not images; describe the image in `state`";

/// Fields that the size proxy leaves out. They are kept up to this many code points.
const SETTINGS: [&str; 2] = ["model", "orderings"];
const MAX_SETTING_LENGTH: usize = 4096;

pub(crate) struct Fields {
    path: String,
    values: IndexMap<String, Content>,
}

/// Reads one field of a body in a way of its own, outside the size proxy. Says whether it took this one.
pub(crate) type Streaming<'a> = &'a mut dyn FnMut(&mut Reader, &str) -> Result<bool, Error>;

impl Fields {
    /// Reads a body's top level, and gives its size proxy.
    pub fn from_body(body: &[u8], known: &[&str], max_proxy_tokens: usize) -> Result<(Self, usize), Error> {
        let (fields, code_points) =
            Self::from_streamed_body(body, known, max_proxy_tokens, &mut |_, _| Ok(false))?;
        Ok((fields, code_points / 4))
    }

    /// The same, giving the code points that the size proxy counts.
    pub fn from_streamed_body(
        body: &[u8],
        known: &[&str],
        max_proxy_tokens: usize,
        streaming: Streaming,
    ) -> Result<(Self, usize), Error> {
        let mut reader = Reader::new(body, max_proxy_tokens.saturating_add(1).saturating_mul(4));
        let mut values = IndexMap::new();
        // Only the names' hashes are kept, since the size proxy does not bound the names of ignored fields.
        let hasher = RandomState::new();
        let mut seen = HashSet::new();
        // The size proxy counts every request as if it named this model, whatever it does name.
        let mut overhead = r#"{"model":"jev-1.13.0"}"#.len();
        reader.fields(|reader, name| {
            if !seen.insert(hasher.hash_one(name)) {
                return Err(reader.duplicate());
            }
            if !is_wanted("", name, known)? {
                // The value is built and dropped, which is how a duplicate key inside it is found.
                reader.uncounted_value(max_proxy_tokens.saturating_mul(4))?;
                return Ok(());
            }
            if streaming(reader, name)? {
                return Ok(());
            }
            let value = if SETTINGS.contains(&name) {
                let too_long =
                    || Error::invalid(format!("{name}: over {MAX_SETTING_LENGTH} characters long"));
                reader.uncounted_value(MAX_SETTING_LENGTH)?.ok_or_else(too_long)?
            } else {
                overhead += quoted_length(name) + ",:".len();
                reader.value()?
            };
            values.insert(name.to_owned(), value);
            Ok(())
        })?;
        reader.finish()?;
        let code_points = overhead + reader.code_points();
        check_proxy(code_points / 4, max_proxy_tokens)?;
        Ok((Self { path: String::new(), values }, code_points))
    }

    pub fn from_object(path: &str, object: Content, known: &[&str]) -> Result<Self, Error> {
        let Content::Object(values) = object else {
            return Err(wrong_kind(path, "an object", &object));
        };
        let path = format!("{path}.");
        for name in values.keys() {
            is_wanted(&path, name, known)?;
        }
        Ok(Self { path, values })
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}{name}", self.path)
    }

    pub fn optional(&mut self, name: &str) -> Option<Content> {
        self.values.swap_remove(name)
    }

    pub fn required(&mut self, name: &str) -> Result<Content, Error> {
        self.optional(name)
            .ok_or_else(|| Error::invalid(format!("{}: this field is required", self.path(name))))
    }

    /// A required string, object or array.
    pub fn content(&mut self, name: &str) -> Result<Content, Error> {
        let value = self.required(name)?;
        content(&self.path(name), value)
    }

    pub fn array(&mut self, name: &str) -> Result<Vec<Content>, Error> {
        match self.required(name)? {
            Content::Array(items) => Ok(items),
            other => Err(wrong_kind(&self.path(name), "an array", &other)),
        }
    }

    /// Null counts as absent.
    pub fn optional_string(&mut self, name: &str) -> Result<Option<String>, Error> {
        match self.optional(name) {
            None | Some(Content::Null) => Ok(None),
            Some(Content::String(text)) => Ok(Some(text)),
            Some(other) => Err(wrong_kind(&self.path(name), "a string", &other)),
        }
    }

    pub fn string(&mut self, name: &str) -> Result<String, Error> {
        match self.required(name)? {
            Content::String(text) => Ok(text),
            other => Err(wrong_kind(&self.path(name), "a string", &other)),
        }
    }

    pub fn model(&mut self) -> Result<Option<String>, Error> {
        self.optional_string("model")
    }

    pub fn orderings(&mut self) -> Result<Option<usize>, Error> {
        let count = match self.optional("orderings") {
            None | Some(Content::Null) => return Ok(None),
            Some(Content::Number(number)) => number.as_str().trim_end_matches(".0").parse().ok(),
            Some(_) => None,
        };
        let refusal =
            || Error::invalid(format!("orderings: must be a whole number from 1 to {MAX_ORDERINGS}"));
        count.filter(|count| (1..=MAX_ORDERINGS).contains(count)).map(Some).ok_or_else(refusal)
    }
}

pub(crate) fn check_proxy(proxy_tokens: usize, limit: usize) -> Result<(), Error> {
    if proxy_tokens > limit {
        return Err(Error::too_many_tokens(&format!(
            "the request is about {proxy_tokens} tokens (its characters divided by 4), over the maximum context \
             length of {limit}; shorten it or raise --max-input-proxy-tokens"
        )));
    }
    Ok(())
}

/// Passes a string, an object or an array.
pub(crate) fn content(path: &str, value: Content) -> Result<Content, Error> {
    match value {
        Content::String(_) | Content::Array(_) | Content::Object(_) => Ok(value),
        _ => Err(wrong_kind(path, "a string, an object or an array", &value)),
    }
}

/// Passes a string, an object, an array or null. The path is written only for an error, since options are many.
pub(crate) fn content_or_null(path: impl FnOnce() -> String, value: Content) -> Result<Content, Error> {
    match value {
        Content::Bool(_) | Content::Number(_) => {
            Err(wrong_kind(&path(), "a string, an object, an array or null", &value))
        }
        _ => Ok(value),
    }
}

pub(crate) fn wrong_kind(path: &str, expected: &str, found: &Content) -> Error {
    Error::invalid(format!("{path}: must be {expected}, not {}", found.kind()))
}

/// True for a known field, false for an extension, and an error for any other.
fn is_wanted(path: &str, name: &str, known: &[&str]) -> Result<bool, Error> {
    match name {
        _ if known.contains(&name) => Ok(true),
        _ if name.starts_with("x_") => Ok(false),
        "images" | "assets" => Err(Error::invalid(format!("{path}{name}: {TEXT_ONLY}"))),
        _ => Err(Error::invalid(format!(
            "{path}{}: unknown field; {} (fields that begin `x_` are ignored)",
            excerpt(name),
            hints::about_field(name, known)
        ))),
    }
}
