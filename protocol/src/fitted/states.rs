//! The forms of the states that a head learned from. On any other form its answers are poor, and no less sure.

use std::borrow::Cow;
use std::collections::BTreeSet;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use crate::{Content, listed};

/// Objects with more sets of keys than this use their keys as data, so the keys are not recorded.
const MAX_KEY_LISTS: usize = 256;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StateForms {
    text: bool,
    array: bool,
    /// The keys of the objects, in each order that was seen.
    objects: BTreeSet<Vec<String>>,
    any_object: bool,
}

/// Gives the string of an object that holds just one string, and any other state as it is.
pub fn plain(state: &Content) -> &Content {
    match state {
        Content::Object(entries) if entries.len() == 1 && matches!(entries[0], Content::String(_)) => {
            &entries[0]
        }
        _ => state,
    }
}

impl StateForms {
    /// Records the form of one more state.
    pub fn include(&mut self, state: &Content) {
        match plain(state) {
            Content::Object(_) if self.any_object => {}
            Content::Object(entries) => {
                self.objects.insert(entries.keys().cloned().collect());
                if self.objects.len() > MAX_KEY_LISTS {
                    self.objects.clear();
                    self.any_object = true;
                }
            }
            Content::Array(_) => self.array = true,
            _ => self.text = true,
        }
    }

    /// Gives a state as the head learned to read it, or `None` if it has another form.
    pub fn arrange<'a>(&self, state: &'a Content) -> Option<Cow<'a, Content>> {
        let state = plain(state);
        let is_known = match state {
            Content::Object(entries) => {
                if let Some(reordered) = self.in_learned_order(entries) {
                    return Some(Cow::Owned(reordered));
                }
                self.any_object || self.knows_keys(entries)
            }
            Content::Array(_) => self.array,
            _ => self.text,
        };
        is_known.then_some(Cow::Borrowed(state))
    }

    /// Whether [`Self::arrange`] may copy a state.
    pub fn reorders_keys(&self) -> bool {
        !self.objects.is_empty()
    }

    /// Names the forms, for a message.
    pub fn describe(&self) -> String {
        let mut forms = Vec::new();
        if self.text {
            forms.push("plain text".to_owned());
        }
        if self.array {
            forms.push("an array".into());
        }
        if self.any_object {
            forms.push("an object".into());
        }
        if !self.objects.is_empty() {
            let keys: indexmap::IndexSet<_> = self.objects.iter().flatten().collect();
            forms.push(format!("an object with the keys {}", listed(keys)));
        }
        forms.join(" or ")
    }

    /// The order of keys reaches the prompt, and many JSON libraries sort them. This undoes that.
    fn in_learned_order(&self, entries: &IndexMap<String, Content>) -> Option<Content> {
        if self.objects.iter().any(|keys| keys.iter().eq(entries.keys())) {
            return None;
        }
        let has_the_same_keys = |keys: &&Vec<String>| {
            keys.len() == entries.len() && keys.iter().all(|key| entries.contains_key(key))
        };
        let keys = self.objects.iter().find(has_the_same_keys)?;
        Some(Content::Object(keys.iter().map(|key| (key.clone(), entries[key].clone())).collect()))
    }

    /// A key that every learned object had is required, and one that only some had is optional.
    fn knows_keys(&self, entries: &IndexMap<String, Content>) -> bool {
        let Some(first) = self.objects.first() else { return false };
        let is_required = |key: &&String| self.objects.iter().all(|keys| keys.contains(key));
        let is_known = |key: &String| self.objects.iter().any(|keys| keys.contains(key));
        first.iter().filter(is_required).all(|key| entries.contains_key(key)) && entries.keys().all(is_known)
    }
}

/// Names the form of one state, for a message.
pub(super) fn describe(state: &Content) -> String {
    match state {
        Content::Object(entries) if entries.is_empty() => "an empty object".into(),
        Content::Object(entries) => format!("an object with the keys {}", listed(entries.keys())),
        Content::Array(_) => "an array".into(),
        _ => "plain text".into(),
    }
}
