//! Finding the markers in markup, and quoting users' text so that it holds none.
//!
//! Quoting uses three Unicode noncharacters, which no tokenizer has in a marker.

use std::borrow::Cow;
use std::collections::HashMap;

use anyhow::{Context, Result};
use regex::Regex;

use super::file::AddedToken;

/// Keeps what surrounds it from being read as a marker, and is then dropped.
pub const GUARD: char = '\u{fdd0}';
/// Stands for text that is filled in later.
pub const SLOT: char = '\u{fdd1}';
/// Escapes a reserved character in a user's own text. The digit after it is the character's index in
/// [`RESERVED`].
const ESCAPE: char = '\u{fdd2}';
pub const RESERVED: [char; 3] = [GUARD, SLOT, ESCAPE];

/// What markup is made of.
pub enum Element<'a> {
    Marker(u32),
    /// The text between two markers, still quoted.
    Text(&'a str),
}

pub struct Markers {
    /// Every added token, by its spelling. Not all of them are markers.
    added: HashMap<String, AddedToken>,
    pattern: Regex,
    first_characters: Vec<char>,
}

impl Markers {
    pub fn new(added: HashMap<String, AddedToken>) -> Result<Self> {
        let markers: Vec<&str> = added.keys().map(String::as_str).filter(|text| is_marker(text)).collect();
        let mut first_characters: Vec<char> = markers.iter().filter_map(|text| text.chars().next()).collect();
        first_characters.sort_unstable();
        first_characters.dedup();
        let pattern = any_of(markers)?;
        Ok(Self { added, pattern, first_characters })
    }

    pub fn id(&self, spelling: &str) -> Option<u32> {
        self.added.get(spelling).map(|token| token.id)
    }

    /// Gives the added tokens that are only white space. They are ordinary text.
    pub fn blank_tokens(&self) -> HashMap<String, u32> {
        let blanks = self.added.iter().filter(|(text, _)| text.trim().is_empty());
        blanks.map(|(text, token)| (text.clone(), token.id)).collect()
    }

    /// Gives the added tokens that are not marked special.
    pub fn unmarked_tokens(&self) -> impl Iterator<Item = (&String, &AddedToken)> {
        self.added.iter().filter(|(_, token)| !token.special)
    }

    pub fn join_into_control_token(&self, left: &str, right: &str) -> bool {
        left.starts_with(&self.first_characters[..]) && self.is_control_token(&format!("{left}{right}"))
    }

    pub fn is_control_token(&self, spelling: &str) -> bool {
        self.added.get(spelling).is_some_and(|token| token.special)
    }

    /// Gives `markup` from its last marker on, or all of it if it has none.
    pub fn last_marker_onwards<'a>(&self, markup: &'a str) -> &'a str {
        match self.pattern.find_iter(markup).last() {
            Some(found) => &markup[found.start()..],
            None => markup,
        }
    }

    /// Splits markup at its markers. A marker swallows the white space beside it if it has `lstrip` or
    /// `rstrip`, as in the tokenizers crate.
    pub fn elements<'a>(&'a self, markup: &'a str) -> impl Iterator<Item = Element<'a>> {
        let mut unread = Some(markup);
        let mut next_marker = None;
        std::iter::from_fn(move || {
            if let Some(id) = next_marker.take() {
                return Some(Element::Marker(id));
            }
            let markup = unread.take()?;
            let Some(found) = self.pattern.find(markup) else {
                return Some(Element::Text(markup));
            };
            let token = &self.added[found.as_str()];
            let before = &markup[..found.start()];
            let after = &markup[found.end()..];
            next_marker = Some(token.id);
            unread = Some(if token.rstrip { after.trim_start() } else { after });
            Some(Element::Text(if token.lstrip { before.trim_end() } else { before }))
        })
    }

    pub fn quote(&self, text: &str) -> String {
        let mut quoted = String::with_capacity(text.len());
        for c in text.chars() {
            match RESERVED.iter().position(|&reserved| reserved == c) {
                Some(index) => quoted.extend([ESCAPE, char::from(b'0' + index as u8)]),
                None if self.first_characters.contains(&c) => quoted.extend([c, GUARD]),
                None => quoted.push(c),
            }
        }
        quoted
    }
}

/// Undoes [`Markers::quote`].
pub fn unquote(quoted: &str) -> Cow<'_, str> {
    if !quoted.contains([GUARD, ESCAPE]) {
        return quoted.into();
    }
    let mut chars = quoted.chars().filter(|&c| c != GUARD);
    let mut text = String::with_capacity(quoted.len());
    while let Some(c) = chars.next() {
        if c != ESCAPE {
            text.push(c);
        } else if let Some(index) = chars.next().and_then(|digit| digit.to_digit(10))
            && let Some(&reserved) = RESERVED.get(index as usize)
        {
            text.push(reserved);
        }
    }
    text.into()
}

/// Builds a pattern that finds the longest of `texts` at the first place that has one.
pub fn any_of(mut texts: Vec<&str>) -> Result<Regex> {
    const MATCHES_NOTHING: &str = r"[^\s\S]";
    texts.sort_unstable_by_key(|text| std::cmp::Reverse(text.len()));
    let pattern = texts.into_iter().map(regex::escape).collect::<Vec<_>>().join("|");
    Regex::new(if pattern.is_empty() { MATCHES_NOTHING } else { &pattern })
        .context("tokenizer.json has too many added tokens")
}

/// An added word or single symbol only extends the vocabulary, so it is not a marker.
fn is_marker(added_token: &str) -> bool {
    added_token.chars().count() > 1
        && added_token.starts_with(|c: char| !c.is_alphanumeric() && !c.is_whitespace())
}
