//! The one error that travels on the link and over HTTP.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A refusal or failure. The message is for the caller: it names the field and what to change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub code: Code,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    Unauthorized,
    CrossOrigin,
    NotFound,
    ModelNotFound,
    MethodNotAllowed,
    BodyTimeout,
    BodyTooLarge,
    UnsupportedMediaType,
    InvalidRequest,
    TooLong,
    NotFitted,
    Quarantined,
    Internal,
    EngineUnavailable,
    Overloaded,
    DeadlineExceeded,
}

impl Error {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Code::InvalidRequest, message)
    }

    pub fn too_long(message: impl Into<String>) -> Self {
        Self::new(Code::TooLong, message)
    }

    /// A refusal of too many tokens. Clients look for the word that ends it.
    pub fn too_many_tokens(message: &str) -> Self {
        Self::too_long(format!("{message} (max_tokens_exceeded)"))
    }

    pub fn internal(message: impl Into<String>) -> Self {
        Self::new(Code::Internal, message)
    }
}

impl Code {
    pub fn http_status(self) -> u16 {
        match self {
            Self::Unauthorized => 401,
            Self::CrossOrigin => 403,
            Self::NotFound | Self::ModelNotFound => 404,
            Self::MethodNotAllowed => 405,
            Self::BodyTimeout => 408,
            Self::BodyTooLarge => 413,
            Self::UnsupportedMediaType => 415,
            Self::InvalidRequest | Self::TooLong | Self::NotFitted | Self::Quarantined => 422,
            Self::Internal => 500,
            Self::EngineUnavailable | Self::Overloaded | Self::DeadlineExceeded => 503,
        }
    }
}

/// A caller's text as it may appear in a message: short, on one line, without control characters.
pub fn excerpt(text: &str) -> String {
    const MAX_CHARS: usize = 64;
    // Every key of a request comes through here, in case there is an error inside it.
    if text.len() <= MAX_CHARS && text.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        return text.into();
    }
    let mut shown = String::with_capacity(text.len().min(MAX_CHARS));
    for (count, c) in text.chars().enumerate() {
        match c {
            _ if count == MAX_CHARS => return shown + "…",
            c if c.is_control() => shown.extend(c.escape_default()),
            c => shown.push(c),
        }
    }
    shown
}

/// Quotes the first few of some names for a message, and counts the rest.
pub(crate) fn listed(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    const MAX_SHOWN: usize = 8;
    let mut names = names.into_iter();
    let shown: Vec<_> =
        names.by_ref().take(MAX_SHOWN).map(|name| format!("`{}`", excerpt(name.as_ref()))).collect();
    match names.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
