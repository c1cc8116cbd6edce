//! The bearer keys and their names. Only digests of the keys are kept, which makes every comparison the same
//! length.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};

use gavel_protocol::{KeyLine, key_lines};
use sha2::{Digest, Sha256};
use subtle::{ConditionallySelectable, ConstantTimeEq};

/// The digest of a key. What the backend keeps for one owner is never used for another.
pub(crate) type Owner = [u8; 32];

/// The name of every caller of a server that has no key.
const ANONYMOUS: &str = "anonymous";
/// The name of a key that was given none.
const UNNAMED: &str = "unnamed";
const MAX_NAME_CHARS: usize = 64;

pub(crate) struct Keys {
    from_variable: Option<Key>,
    file: Option<PathBuf>,
    accepted: RwLock<Vec<Key>>,
}

/// Who sent a request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Caller {
    pub owner: Owner,
    /// Short and on one line, so it is fit for a log or a label.
    pub name: Arc<str>,
}

#[derive(Clone)]
struct Key {
    caller: Caller,
    /// The digest of the key's whole line, name and all, which is accepted in the key's place.
    line: [u8; 32],
}

impl Keys {
    pub fn load(variable: Option<String>, file: Option<PathBuf>) -> Result<Self, String> {
        // Compose and Kubernetes pass an unset variable as an empty one.
        let variable = variable.as_deref().map(str::trim).filter(|key| !key.is_empty());
        let from_variable = variable.map(|key| Key::new(key, key, UNNAMED));
        let keys = Self { from_variable, file, accepted: RwLock::default() };
        keys.reload()?;
        Ok(keys)
    }

    /// On an error the old keys stay, so a botched rotation neither opens nor locks the server.
    pub fn reload(&self) -> Result<(), String> {
        let mut keys = match &self.file {
            Some(file) => read_file(file, self.from_variable.as_ref())?,
            None => Vec::new(),
        };
        // The first match wins, so a key that is also in the file has its name from there.
        keys.extend(self.from_variable.clone());
        *self.accepted.write().unwrap_or_else(PoisonError::into_inner) = keys;
        Ok(())
    }

    pub fn are_required(&self) -> bool {
        self.from_variable.is_some() || self.has_file()
    }

    pub fn count(&self) -> usize {
        self.accepted.read().unwrap_or_else(PoisonError::into_inner).len()
    }

    pub fn has_file(&self) -> bool {
        self.file.is_some()
    }

    /// The caller with this `Authorization` header, if it may pass.
    pub fn identify(&self, header: Option<&[u8]>) -> Option<Caller> {
        if !self.are_required() {
            return Some(Caller { owner: Owner::default(), name: ANONYMOUS.into() });
        }
        let (scheme, offered) = header?.split_at_checked("bearer ".len())?;
        if !scheme.eq_ignore_ascii_case(b"bearer ") {
            return None;
        }
        let offered = digest(offered.trim_ascii());
        let keys = self.accepted.read().unwrap_or_else(PoisonError::into_inner);
        // Every key is compared, so the time taken does not tell which one matched.
        let mut found = u64::MAX;
        for (index, key) in keys.iter().enumerate().rev() {
            let matches = key.caller.owner.ct_eq(&offered) | key.line.ct_eq(&offered);
            found.conditional_assign(&(index as u64), matches);
        }
        Some(keys.get(usize::try_from(found).ok()?)?.caller.clone())
    }
}

impl Key {
    fn new(line: &str, key: &str, name: &str) -> Self {
        Self { caller: Caller { owner: digest(key), name: name.into() }, line: digest(line) }
    }
}

fn read_file(file: &Path, from_variable: Option<&Key>) -> Result<Vec<Key>, String> {
    let shown = file.display();
    let text = std::fs::read_to_string(file)
        .map_err(|error| format!("cannot read --api-key-file {shown}: {error}"))?;
    let lines: Vec<_> = key_lines(&text).collect();
    if lines.is_empty() {
        return Err(format!("--api-key-file {shown} holds no key; write one key a line"));
    }
    let mut secrets: HashSet<_> = lines.iter().map(|line| digest(line.key)).collect();
    secrets.extend(from_variable.map(|key| key.caller.owner));

    let mut keys = Vec::new();
    for KeyLine { number, whole, key, mut name, .. } in lines {
        if quotes_a_key(name, &secrets) {
            tracing::warn!(line = number, "a name in --api-key-file holds a key, so the name is not used");
            name = "";
        }
        keys.push(Key::new(whole, key, &showable(name)));
    }
    Ok(keys)
}

/// A name such as `replaces OLD-KEY` would put that key in the log.
fn quotes_a_key(name: &str, secrets: &HashSet<Owner>) -> bool {
    let mut words = name.split(|c: char| c.is_whitespace() || "()[]<>\"'`,;:".contains(c));
    words.any(|word| secrets.contains(&digest(word)) || secrets.contains(&digest(word.trim_end_matches('.'))))
}

fn showable(name: &str) -> String {
    let name = name.replace(char::is_control, " ");
    let words: Vec<_> = name.split_whitespace().collect();
    if words.is_empty() {
        return UNNAMED.into();
    }
    words.join(" ").chars().take(MAX_NAME_CHARS).collect()
}

fn digest(key: impl AsRef<[u8]>) -> [u8; 32] {
    Sha256::digest(key).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn callers<const N: usize>(file: &str, offered: [&str; N]) -> [Option<Caller>; N] {
        let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        std::fs::write(&path, file).unwrap();
        let keys = Keys::load(Some("from-variable".into()), Some(path.to_path_buf())).unwrap();
        offered.map(|key| keys.identify(Some(format!("Bearer {key}").as_bytes())))
    }

    fn name_on(line: &str) -> String {
        let [caller] = callers(&format!("old-key\n{line}"), ["k1"]);
        caller.unwrap().name.to_string()
    }

    #[test]
    fn a_key_and_its_whole_line_are_one_owner_and_keys_that_share_a_name_are_not() {
        let [key, line, other, name] =
            callers("k1 # support\nk2\t#support", ["k1", "k1 # support", "k2", "support"]);
        assert_eq!(key, line);
        assert_eq!(name, None);
        let [key, other] = [key, other].map(Option::unwrap);
        assert_eq!(key.name, other.name);
        assert_ne!(key.owner, other.owner);
    }

    #[test]
    fn a_mark_inside_a_key_is_part_of_it() {
        let [whole, part] = callers("k#1 # team #2", ["k#1", "k"]);
        assert_eq!(&*whole.unwrap().name, "team #2");
        assert_eq!(part, None);
    }

    #[test]
    fn a_name_is_short_on_one_line_and_free_of_keys() {
        assert_eq!(name_on("k1 #  fraud\t\u{1b}\rteam"), "fraud team");
        assert_eq!(name_on(&format!("k1 # {}", "é".repeat(1000))), "é".repeat(MAX_NAME_CHARS));
        for line in ["k1", "k1 #", "k1 # k1", "k1 # (was old-key)", "k1 # replaces from-variable."] {
            assert_eq!(name_on(line), UNNAMED, "{line}");
        }
    }
}
